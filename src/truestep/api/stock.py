"""Turns the padded batches of a stock Hugging Face model back into examples, so that `Trainer` can pack them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.api.supervised import Output, Supervised, label_key
from truestep.core.errors import InputError
from truestep.core.examples import IGNORED, Example, Tokens
from truestep.core.patching import in_mode
from truestep.models.architectures import is_encoder_decoder
from truestep.models.runner import Runner
from truestep.tasks.table import stock_schema, task_for
from truestep.tasks.task import Task

_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_SHIFTED = "decoder_input_ids"  # A collator may make them from the labels, as the model would.


def stock_task(model: Any, tokenizer: Any, batch: Any, supervised: Supervised) -> Task | None:
    """Find the task whose loss is the one that this model would compute for such batches, if there is one."""
    if not type(model).__module__.startswith("transformers.models.") or not isinstance(batch, Mapping):
        return None
    if (labels := supervised.labels(batch)) is None or "_loss_function" in vars(model):
        return None
    if is_encoder_decoder(model) and (labels.ndim != 2 or _has_gaps(labels != IGNORED)):
        return None
    is_plain = _has_plain_inputs(_without_shifted(model, batch), supervised)
    schema = stock_schema(model.config, type(model).__name__, labels) if is_plain else None
    return None if schema is None else task_for(schema, tokenizer)


def changes_without_padding(model: Any, batch: Mapping[str, Tensor], task: Task) -> str | None:
    """Say what in a batch would give the stock model another loss than its `unpadded` examples have."""
    if others := _without_shifted(model, batch).keys() - _INPUTS - {label_key(batch)}:
        return f"a batch has {min(others)}"
    ids, labels = batch["input_ids"], batch[label_key(batch) or ""]
    real = batch.get("attention_mask", torch.ones_like(ids)) != 0
    if real.shape != ids.shape or _has_gaps(real) or not real[:, 0].all():
        return "a batch is not padded on the right alone"
    if task.head.encoder_decoder:
        return f"a batch has {IGNORED} amid its labels" if _has_gaps(labels != IGNORED) else None
    return "a batch has labels on its padding" if not task.head.pooled and (labels[~real] != IGNORED).any() else None


def _has_gaps(real: Tensor) -> bool:
    return bool((real[:, 1:] & ~real[:, :-1]).any())


def _without_shifted(model: Any, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    shift, given = getattr(model, "prepare_decoder_input_ids_from_labels", None), batch.get(_SHIFTED)
    is_derived = shift and given is not None and given.equal(shift(labels=batch[label_key(batch) or ""]))
    return {name: value for name, value in batch.items() if name != _SHIFTED} if is_derived else batch


def unpadded(batch: Mapping[str, Tensor], rows: Sequence[int], task: Task) -> list[Example]:
    """Turn a padded batch into examples, without the rows that the stock loss leaves out."""
    labels = batch[label_key(batch) or ""].cpu().numpy()
    assert task.stock
    examples = (
        task.stock.example(row, tokens, own if task.head.pooled or task.head.encoder_decoder else own[real])
        for row, (tokens, real), own in zip(rows, _sequences(batch), labels, strict=True)
    )
    return [example for example in examples if example is not None]


def _sequences(batch: Mapping[str, Tensor]) -> Iterator[tuple[Tokens, np.ndarray]]:
    """Yield each row's real tokens, and where they stand in it."""
    ids = batch["input_ids"].cpu().numpy()
    mask = batch["attention_mask"].cpu().numpy() != 0 if "attention_mask" in batch else np.ones(ids.shape, dtype=bool)
    types = batch["token_type_ids"].cpu().numpy() if "token_type_ids" in batch else None
    if not mask.any(axis=1).all():
        raise InputError("an item has no tokens. Remove it: its text is empty, or its attention_mask is all 0.")
    for place, real in enumerate(mask):
        yield Tokens(ids[place][real], None if types is None else types[place][real]), real


class Unpadding(Supervised):
    """Evaluates and predicts with a sequence classifier as it was trained: without the padding."""

    def __init__(self, runner: Runner, task: Task) -> None:
        super().__init__(runner.model)
        self.runner, self.task = runner, task

    def run(self, model: nn.Module, batch: Any) -> Output:
        if not _has_plain_inputs(batch, self):
            return super().run(model, batch)
        examples = [Example(row, (tokens,), None) for row, (tokens, _) in enumerate(_sequences(batch))]
        with self.runner.installed():
            logits, labels = self.runner(examples).logits, self.labels(batch)
        if labels is None:
            return Output(logits, None)
        targets = labels.squeeze(1) if labels.shape[1:] == (1,) else labels
        counted = (targets != IGNORED).sum() if targets.ndim == 1 and not targets.is_floating_point() else len(targets)
        return Output(logits, self.task.objective.losses(logits, targets).sum() / counted)


def _has_plain_inputs(batch: Any, supervised: Supervised) -> bool:
    if not isinstance(batch, Mapping):
        return False
    inputs = (batch.keys() & supervised.names) - {label_key(batch)}
    return "input_ids" in inputs and inputs <= _INPUTS and batch["input_ids"].ndim == 2


@torch.no_grad()
def shifts_labels(model: Any, sample: Example) -> bool:
    """Whether a causal model's own loss moves the labels by one place, and so never reads the first."""
    ids = torch.as_tensor(sample.sequences[0].ids[:4], dtype=torch.long, device=model.device)[None]
    first_alone = ids.masked_fill(torch.arange(ids.shape[1], device=ids.device) > 0, IGNORED)
    with in_mode(model, training=False):
        return bool(model(input_ids=ids, labels=first_alone, return_dict=True).loss.isnan())
