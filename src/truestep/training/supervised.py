"""What `Trainer` and its kin assume about a model and a batch when they are given no loss function."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate

from truestep.core.errors import InputError
from truestep.core.messages import say
from truestep.training.batches import count_rows, pad_alike

IGNORED = -100
_LABEL_KEYS = ("labels", "label", "label_ids", "targets", "target", "y")


class Output(NamedTuple):
    logits: Tensor | None
    loss: Tensor | None  # None for a batch without labels.


def label_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in _LABEL_KEYS if key in batch), None)


def predicts_next_token(model: nn.Module) -> bool:
    return any(kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) for kind in type(model).__mro__)


class Supervised:
    """A dict batch gives the model's keyword arguments and the labels. A tuple is `(*inputs, labels)`."""

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        self.names = {parameter.name for parameter in parameters}
        # Hugging Face models take any keyword, and pass it on to layers that may not.
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters) and "input_ids" not in self.names
        self.required = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        self.shifted = predicts_next_token(model)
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
            raise InputError(
                f"a batch has no labels. Put them last in a tuple, or under {' or '.join(_LABEL_KEYS[:2])}."
            )
        return loss

    def run(self, model: nn.Module, batch: Any) -> Output:
        labels = self.labels(batch)
        if isinstance(batch, Mapping):
            output = self._call(model, {key: value for key, value in batch.items() if key != label_key(batch)}, labels)
        else:
            inputs = batch if isinstance(batch, list | tuple) else [batch]
            if labels is not None and not isinstance(inputs[0], Mapping) and len(inputs) <= self.required:
                labels = None  # The model needs all of them, so none is a label.
            inputs = inputs if labels is None else inputs[:-1]
            output = self._call(model, inputs[0], labels) if isinstance(inputs[0], Mapping) else model(*inputs)
        logits, loss = self.parse(output)
        if logits is None and loss is None:
            raise InputError(
                "the model's output must be a tensor, or have `logits` or `loss`. Otherwise give a loss_fn."
            )
        return Output(
            logits, _loss(logits, labels) if loss is None and labels is not None and logits is not None else loss
        )

    @staticmethod
    def parse(output: Any) -> Output:
        if isinstance(output, Mapping):
            return Output(output.get("logits"), output.get("loss"))
        if hasattr(output, "logits") or not isinstance(output, Tensor | tuple | list):
            return Output(getattr(output, "logits", None), getattr(output, "loss", None))
        first, second = (output, None) if isinstance(output, Tensor) else (*output, None)[:2]
        return Output(second, first) if first.ndim == 0 else Output(first, None)

    def _call(self, model: nn.Module, inputs: Mapping[str, Any], labels: Tensor | None) -> Any:
        tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
        taken = {
            key: value for key, value in inputs.items() if key in self.names or (self.takes_any and key in tensors)
        }
        if not taken and len(tensors) == 1:
            return model(*tensors.values())
        if unused := inputs.keys() - taken.keys() - self._unused:
            self._unused |= unused
            say(f"Not passed to the model, whose forward does not take them: {', '.join(sorted(unused))}.")
        return model(**taken, **({"labels": labels} if labels is not None and "labels" in self.names else {}))


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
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


class PaddingCollate:
    """torch's default, except that dicts of token lists are padded, and a `text` (and `text_pair`) is tokenised."""

    def __init__(self, model: nn.Module, tokenizer: Any, max_length: int | None) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        holders = (getattr(model, "config", None), tokenizer)
        self.padding = next(
            (pad for holder in holders if (pad := getattr(holder, "pad_token_id", None)) is not None), 0
        )

    def __call__(self, items: Sequence[Any]) -> Any:
        if not isinstance(items[0], Mapping):
            return default_collate(list(items))
        if self.tokenizer is not None and "input_ids" not in items[0] and "text" in items[0]:
            items = [self._tokenised(dict(item)) for item in items]
        if "input_ids" not in items[0]:
            return default_collate([dict(item) for item in items])
        batch = {key: self._stack(key, [item[key] for item in items]) for key in items[0]}
        if "attention_mask" not in batch and len({len(item["input_ids"]) for item in items}) > 1:
            batch["attention_mask"] = self._stack("", [[1] * len(item["input_ids"]) for item in items])
        return batch

    def _tokenised(self, item: dict[str, Any]) -> dict[str, Any]:
        texts = item.pop("text"), item.pop("text_pair", None)
        return item | dict(self.tokenizer(*texts, truncation=True, max_length=self.max_length))

    def _stack(self, key: str, values: list[Any]) -> Any:
        fill = self.padding if key == "input_ids" else IGNORED if key in _LABEL_KEYS else 0
        if isinstance(values[0], str | None):
            return values
        if isinstance(values[0], list) and values[0] and isinstance(values[0][0], list):
            values = [self._stack(key, rows) for rows in values]  # One sequence for each choice.
        tensors = [torch.as_tensor(np.float32(value) if isinstance(value, float) else value) for value in values]
        return torch.stack(pad_alike(tensors, fill, from_dimension=0))
