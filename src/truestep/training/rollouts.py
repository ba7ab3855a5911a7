"""The batch source of a run on sampled answers. One update follows each batch of samples."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from truestep.core.callbacks import StepResult
from truestep.core.examples import Example, Examples
from truestep.core.forward import Outputs, Request
from truestep.core.messages import warn
from truestep.data.plan import Plan
from truestep.data.sources import BatchSource
from truestep.engine.engine import Engine
from truestep.tasks.sampled.answers import REFERENCE, Group
from truestep.training.answering import Answerer

ReferenceModel = Callable[[Sequence[Example], Request], Outputs]
_MANY_UPDATES = 5


class Rollouts(BatchSource):
    needs_current_weights = True

    def __init__(
        self, prompts: Examples, plan: Plan, answerer: Answerer, reference: ReferenceModel | None, steps: int
    ) -> None:
        self.prompts, self.plan, self.answerer, self.reference = prompts, plan, answerer, reference
        self.steps_per_epoch, self._steps = plan.steps_per_epoch, steps
        self._flat_in_a_row, self._has_told_of_cuts = 0, False
        self._latest: tuple[int, float, dict[str, float]] = 0, 0.0, {}  # The batch's prompts, seconds and metrics.

    def batches(self, steps: range, model: Any) -> Iterator[list[Example]]:
        return (self._batch(step, model.engine) for step in steps)

    def described(self, update: StepResult) -> StepResult:
        prompts, seconds, metrics = self._latest
        return replace(update, examples=prompts, seconds=update.seconds + seconds, metrics=metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"flat_in_a_row": self._flat_in_a_row}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._flat_in_a_row = state["flat_in_a_row"]

    def _batch(self, step: int, engine: Engine) -> list[Example]:
        started, answerer, strategy = time.perf_counter(), self.answerer, engine.strategy
        prompts = [self.prompts[row] for row in self.plan.rows(step)]
        groups = answerer.answers(prompts, answerer.task.schema.options["samples"], step, engine)
        groups, logged = answerer.judged(groups, engine, step, self._steps)
        examples = answerer.objective.examples(groups)
        share = adjacent_share(examples, strategy.replica, strategy.replicas)
        if self.reference is not None:
            share = self._with_reference(share, examples[0], self.reference, engine)
        metrics = logged | self._metrics(groups)
        self._latest = len(prompts), time.perf_counter() - started, metrics
        return share

    def _with_reference(
        self, share: list[Example], filler: Example, reference: ReferenceModel, engine: Engine
    ) -> list[Example]:
        request = Request(("log_probabilities",))
        values = self.answerer.by_token(lambda part: reference(part, request).log_probabilities, share, filler, engine)
        by_token = (np.pad(values[one.row], (one.tokens - len(one.target), 0)) for one in share)
        pairs = zip(share, by_token, strict=True)
        return [example._replace(extras={**example.extras, REFERENCE: [own]}) for example, own in pairs]

    def _metrics(self, groups: Sequence[Group]) -> dict[str, float]:
        """Describe the batch, and warn where the run cannot learn as it is set up."""
        metrics = self.answerer.task.scorer.metrics(groups, 0)
        if metrics["cut_off"] > 0.5 and not self._has_told_of_cuts:
            self._has_told_of_cuts, most = True, self.answerer.decoding.max_new_tokens
            shortest = min(len(one.ids) for group in groups for one in group.answers if not one.is_finished)
            warn(
                f"{metrics['cut_off']:.0%} of the answers are cut off, and are judged as they stand. "
                f"Raise {'--max-length' if shortest < most else f'--max-new-tokens from {most}'}, "
                "or ask for shorter answers in the prompts."
            )
        if "reward" not in metrics:
            return metrics
        if math.isnan(metrics["reward"]):
            warn("no reward has an opinion on any answer of this batch, so it teaches nothing. Return numbers.")
        metrics["no_spread"] = fmean(not group.has_spread for group in groups)
        self._flat_in_a_row = self._flat_in_a_row + 1 if metrics["no_spread"] == 1 else 0
        if self._flat_in_a_row == _MANY_UPDATES and not math.isnan(metrics["reward"]):
            warn(
                f"for {_MANY_UPDATES} updates no prompt's rewards have had any spread, so there is nothing to learn "
                f"from. Their mean is {metrics['reward']:.3g}. Give partial credit, other prompts, more --samples or a "
                "higher --temperature, or first fine-tune on some right answers."
            )
        return metrics


def adjacent_share(examples: Sequence[Example], part: int, parts: int) -> list[Example]:
    """Take a run of examples with its share of the targets. One prompt's answers then mostly share a process."""
    sizes = np.array([len(example.target) for example in examples])
    owners = (np.cumsum(sizes) - sizes / 2) * parts // max(sizes.sum(), 1)
    return [example for example, owner in zip(examples, owners, strict=True) if owner == part]
