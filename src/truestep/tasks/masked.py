"""BERT's objective: restore tokens that were hidden."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Example, Schema, Usage
from truestep.core.keys import generator
from truestep.core.messages import Note
from truestep.data.corpus.settings import MASK_RATE
from truestep.tasks.language import Perplexity, VocabularyLoss, predicts_next_token
from truestep.tasks.parts.head import TaskHead, TokenStock
from truestep.tasks.parts.loss import Loss
from truestep.tasks.settings import MethodSettings
from truestep.tasks.task import Task

MASKED, RANDOM = 0.8, 0.1  # The shares of the targets that are replaced. The rest stay as they are.
EVALUATION_RATE = 0.15


class MaskedStock(TokenStock):
    def schema_for(self, config: Any, class_name: str, labels: Any) -> Schema | None:
        fits = class_name.endswith(("ForMaskedLM", "LMHeadModel")) and not predicts_next_token(config, class_name)
        return Schema(self.schema.task) if fits else None


class MaskedHead(TaskHead):
    def set_up(self, model: Any) -> Iterable[Note]:
        if self.tokenizer.mask_token_id is None:
            raise InputError("--objective masked needs a mask token, and this model has none. Use --objective causal.")
        return ()


@dataclass(frozen=True)
class MaskedLoss(VocabularyLoss):
    rate: float = MASK_RATE

    def for_training(self, settings: MethodSettings, targets: Iterable[Any]) -> Loss:
        super().for_training(settings, targets)
        return replace(self, rate=getattr(settings, "mask_rate", self.rate))

    def prepare(self, example: Example, seed: int, step: int | None) -> Example:
        if step is None:  # No setting has a say, so that all runs, and `evaluate`, are scored on the same masks.
            random, rate = generator("mask", example.row), EVALUATION_RATE
        else:
            random, rate = generator(seed, "mask", step, example.row), self.rate
        (tokens,) = example.sequences
        candidates = np.flatnonzero(self._is_ordinary[tokens.ids])
        draws = random.random(len(candidates))
        # The lowest draw is always taken, so that a short sequence has a target too.
        read = candidates[(draws < rate) | (draws == draws.min(initial=1))]

        ids = tokens.ids.astype(np.int64)
        target = ids[read]
        fate = random.random(len(read))
        others = random.choice(self._ordinary_ids, len(read))
        ids[read] = np.select([fate < MASKED, fate < MASKED + RANDOM], [self.tokenizer.mask_token_id, others], target)
        return example._replace(sequences=(tokens._replace(ids=ids, read=read),), target=target)

    @cached_property
    def _is_ordinary(self) -> NDArray[np.bool_]:
        marked = (index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special)
        return ~np.isin(np.arange(len(self.tokenizer)), [*self.tokenizer.all_special_ids, *marked])

    @cached_property
    def _ordinary_ids(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._is_ordinary)


TASK = Task(
    name="masked",
    head=MaskedHead("AutoModelForMaskedLM", "a masked language model", vocabulary=True),
    objective=MaskedLoss(),
    scorer=Perplexity(),
    stock=MaskedStock(),
    usage=Usage("fill-mask", 'f"A text with a {model.tokenizer.mask_token} in it."', predicts_files=False),
)
