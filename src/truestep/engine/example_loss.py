"""Batches of tokenised examples, for a Hugging Face model and an objective."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor
from torch.utils._pytree import tree_map_only

from truestep.core.devices import upload
from truestep.core.examples import Example
from truestep.core.forward import CoupledObjective, Objective, Outputs, Request
from truestep.engine.batch_loss import BatchLoss, Limit
from truestep.models.packed import prefixes
from truestep.models.packed.prefixes import alike_together, own_tokens
from truestep.models.runner import Runner

_LOGITS = Request()


@dataclass(frozen=True)
class ExampleLoss(BatchLoss[Sequence[Example]]):
    runner: Runner
    objective: Objective
    shared: Objective | None = None  # What a coupled objective has become after its first pass.

    def size(self, batch: Sequence[Example]) -> tuple[int, int]:
        return len(batch), sum(example.tokens for example in batch)

    def split(self, batch: Sequence[Example], limit: Limit) -> list[Sequence[Example]]:
        return split_examples(batch, limit, self.runner, self.objective.request)

    def counts(self, batch: Sequence[Example]) -> Mapping[str, float]:
        return self.objective.counts(batch)

    def sums(self, batch: Sequence[Example], counts: Mapping[str, float], step: int) -> Mapping[str, Tensor]:
        return self.sums_of(self.runner(batch, self.objective.request, step), batch)

    def sums_of(self, outputs: Outputs, batch: Sequence[Example]) -> Mapping[str, Tensor]:
        objective = self.shared or self.objective
        if self.shared is None and isinstance(objective, CoupledObjective):  # This micro-batch is the whole batch.
            objective = objective.second_pass([objective.gather(tree_map_only(Tensor, Tensor.detach, outputs), batch)])
        tensors = {name: upload(values, self.runner.device) for name, values in objective.collate(batch).items()}
        return objective.sums(outputs, tensors)

    def installed(self) -> AbstractContextManager[None]:
        return self.runner.installed()

    def save_memory(self) -> str | None:
        savings = self.runner.plan.tighten() if self.runner.blocks else None
        return None if savings is None else str(savings)

    @property
    def couples_examples(self) -> bool:
        return isinstance(self.objective, CoupledObjective)

    def gather(self, batch: Sequence[Example], step: int) -> Any:
        coupled: Any = self.objective
        return coupled.gather(self.runner(batch, coupled.request, step), batch)

    def second_pass(self, gathered: Sequence[Any]) -> Self:
        coupled: Any = self.objective
        return replace(self, shared=coupled.second_pass(gathered))


def split_examples(
    batch: Sequence[Example], limit: Limit, runner: Runner, request: Request = _LOGITS
) -> list[Sequence[Example]]:
    """Split a batch so that examples which start alike go together, or else those of like length, the longest first.

    A lack of memory then shows at once.
    """
    own = _own_tokens(batch, runner, request)
    ordered = alike_together(batch) if own else sorted(batch, key=lambda example: (-example.tokens, example.row))
    if limit.examples is not None:
        size = limit.of(limit.examples)
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]
    budget = limit.of(runner.token_budget)
    if own:
        return _split_alike(ordered, own, budget, most_stretch=2 if runner.device.type == "cpu" else 1)
    total = sum(example.tokens for example in ordered)
    # Equal shares, in place of full ones and a small remainder, which would run slowly and save nothing.
    fair_share = total / max(1, math.ceil(total / budget))
    micro_batches: list[list[Example]] = []
    tokens = sequences = longest = 0
    for example in ordered:
        own_longest = max(len(sequence.ids) for sequence in example.sequences)
        cost = runner.cost(tokens + example.tokens, sequences + len(example.sequences), max(longest, own_longest))
        if not micro_batches or tokens >= fair_share or cost > budget + own_longest // 2:
            micro_batches.append([])
            tokens = sequences = longest = 0
        micro_batches[-1].append(example)
        tokens, sequences = tokens + example.tokens, sequences + len(example.sequences)
        longest = max(longest, own_longest)
    return list(micro_batches)


def _own_tokens(batch: Sequence[Example], runner: Runner, request: Request) -> list[int] | None:
    """Count what each example adds to the one before it in `alike_together`. None if sharing would save too little."""
    if not runner.shares_prefixes(request):
        return None
    ordered = alike_together(batch)
    own = [own_tokens(example, before) for example, before in zip(ordered, [None, *ordered], strict=False)]
    return own if sum(own) <= (1 - prefixes.LEAST_SAVING) * sum(example.tokens for example in batch) else None


def _split_alike(ordered: list[Example], own: list[int], budget: int, most_stretch: int) -> list[Sequence[Example]]:
    """Split examples that share prefixes. Each cut computes one again, so a CPU's budget grows with the saving."""
    stretch = min(most_stretch, sum(example.tokens for example in ordered) / sum(own))
    fair_share = sum(own) / math.ceil(sum(own) / (budget * stretch))
    micro_batches: list[list[Example]] = []
    tokens = 0
    for example, added in zip(ordered, own, strict=True):
        if not micro_batches or tokens + added / 2 > fair_share:
            micro_batches.append([])
            tokens = 0
        micro_batches[-1].append(example)
        tokens += added
    return list(micro_batches)
