"""What `Trainer` and its kin assume about a model and a batch when they are given no loss function."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.examples import IGNORED
from truestep.core.messages import say
from truestep.engine.tensors import count_rows
from truestep.tasks.language import predicts_next_token

LABEL_KEYS = ("labels", "label", "label_ids", "targets", "target", "y")


class Output(NamedTuple):
    logits: Tensor | None
    loss: Tensor | None  # None for a batch without labels.


def label_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in LABEL_KEYS if key in batch), None)


def _is_causal(model: nn.Module) -> bool:
    return any(predicts_next_token(getattr(model, "config", None), kind.__name__) for kind in type(model).__mro__)


class Supervised:
    """A dict batch gives the model's keyword arguments and the labels. A tuple is `(*inputs, labels)`."""

    def __init__(self, model: nn.Module) -> None:
        model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper and peft's both hide the signature.
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
        parameters = inspect.signature(model.forward).parameters.values()
        self.names = {parameter.name for parameter in parameters}
        self.label_name = next((parameter.name for parameter in parameters if parameter.name in LABEL_KEYS), None)
        # Hugging Face models take any keyword, and pass it on to layers that may not.
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters) and "input_ids" not in self.names
        self.required = sum(
            p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD and p.name != self.label_name for p in parameters
        )
        self.shifted = _is_causal(model)
        self._unused: set[str] = set()

    def labels(self, batch: Any) -> Tensor | None:
        if isinstance(batch, Mapping):
            labels = batch[key] if (key := label_key(batch)) else None
        else:
            labels = batch[-1] if isinstance(batch, list | tuple) and len(batch) > 1 else None
        if labels is not None and not isinstance(labels, Tensor):
            raise InputError(f"labels must be numbers, such as class indices; got {labels!r:.60}.")
        return labels

    def count(self, batch: Any) -> float:
        labels = self.labels(batch)
        if labels is None or labels.is_floating_point():
            return count_rows(batch)
        return ((labels[:, 1:] if self.shifted else labels) != IGNORED).sum().item()

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if (loss := self.run(model, batch).loss) is None:
            raise InputError("a batch has no labels. Put them last in a tuple, or under labels or label.")
        return loss

    def run(self, model: nn.Module, batch: Any) -> Output:
        labels = self.labels(batch)
        if isinstance(batch, Mapping):
            inputs: Sequence[Any] = [{key: value for key, value in batch.items() if key != label_key(batch)}]
        else:
            inputs = batch if isinstance(batch, list | tuple) else [batch]
            if not isinstance(inputs[0], Mapping) and len(inputs) <= self.required:
                labels = None  # The model needs all of them, so none is a label.
            inputs = inputs if labels is None else inputs[:-1]
        args, kwargs = self._arguments(inputs[0]) if isinstance(inputs[0], Mapping) else (inputs, {})
        if labels is not None and self.label_name:
            kwargs[self.label_name] = labels
        logits, loss = self.parse(model(*args, **kwargs))
        if logits is None and loss is None:
            raise InputError("the model's output must be a tensor, or have `logits` or `loss`. Else give a loss_fn.")
        if loss is None and labels is not None and logits is not None:
            loss = default_loss(logits[:, :-1], labels[:, 1:]) if self.shifted else default_loss(logits, labels)
        return Output(logits, loss)

    @staticmethod
    def parse(output: Any) -> Output:
        if isinstance(output, Mapping):
            return Output(output.get("logits"), output.get("loss"))
        if hasattr(output, "logits") or not isinstance(output, Tensor | tuple | list):
            return Output(getattr(output, "logits", None), getattr(output, "loss", None))
        tensors = [one for one in ([output] if isinstance(output, Tensor) else output[:2]) if isinstance(one, Tensor)]
        return Output(next((x for x in tensors if x.ndim), None), next((x for x in tensors if not x.ndim), None))

    def _arguments(self, inputs: Mapping[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
        taken = {key: one for key, one in inputs.items() if key in self.names or (self.takes_any and key in tensors)}
        if not taken and len(tensors) == 1:
            return list(tensors.values()), {}
        if unused := inputs.keys() - taken.keys() - self._unused:
            self._unused |= unused
            say(f"Not passed to the model, whose forward does not take them: {', '.join(sorted(unused))}.")
        return (), taken


def default_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Squared error for real-valued labels, binary cross-entropy for a 0 or 1 per output, else cross-entropy."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if logits.numel() == labels.numel():
        loss = F.mse_loss if labels.is_floating_point() else F.binary_cross_entropy_with_logits
        return loss(logits.reshape(labels.shape), labels.to(logits.dtype))
    if labels.is_floating_point():
        raise InputError(f"outputs of shape {tuple(logits.shape)} need labels that are class indices, or a loss_fn.")
    if logits.shape[:-1] == labels.shape:
        logits, labels = logits.flatten(0, -2), labels.flatten()
    return F.cross_entropy(logits, labels.long(), ignore_index=IGNORED)
