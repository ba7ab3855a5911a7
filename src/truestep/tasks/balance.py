"""The balance loss of a mixture of experts (Fedus et al., 2022), over the whole batch's real tokens.

It is the sum over experts of two means: the share of tokens that an expert gets, and the probability that it is given.
The first has no gradient, so once the whole batch has been counted, the loss is a sum over tokens like any other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from truestep.core.examples import Example
from truestep.core.forward import Objective, Outputs, Request


class Balance(NamedTuple):
    weight: float
    experts_per_token: int

    @classmethod
    def of(cls, config: Any) -> "Balance | None":
        """As the model's config asks."""
        config = config.get_text_config()
        weights = (getattr(config, name, None) for name in ("router_aux_loss_coef", "aux_loss_coef"))
        weight, chosen = next(filter(None, weights), None), getattr(config, "num_experts_per_tok", None)
        return cls(weight, chosen) if getattr(config, "output_router_logits", False) and weight and chosen else None

    def counts(self, routing: Tensor) -> Tensor:
        """How many tokens each expert gets, over all layers."""
        chosen = routing.softmax(-1).topk(self.experts_per_token).indices.flatten()
        return routing.new_zeros(routing.shape[-1]).index_add_(0, chosen, routing.new_ones(len(chosen)))

    def token_sum(self, routing: Tensor, counts: Tensor) -> Tensor:
        shares = counts / counts.sum() * self.experts_per_token
        return self.weight * len(counts) * (shares * routing.softmax(-1).mean(0).sum(0)).sum()


@dataclass(frozen=True)
class Balanced:
    """A `CoupledObjective` that adds the term to any other objective."""

    inner: Objective
    balance: Balance
    expert_counts: Tensor | None = None

    @property
    def request(self) -> Request:
        return self.inner.request._replace(outputs=(*self.inner.request.outputs, "routing"))

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        return _as_term(self.inner.counts(examples)) | {"balance": sum(example.tokens for example in examples)}

    def collate(self, examples: Sequence[Example]) -> Mapping[str, Any]:
        return self.inner.collate(examples)

    def gather(self, outputs: Outputs, examples: Sequence[Example]) -> Tensor:
        return self.balance.counts(outputs.routing)

    def second_pass(self, gathered: Sequence[Tensor]) -> Self:
        return replace(self, expert_counts=torch.stack(list(gathered)).sum(0))

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert self.expert_counts is not None
        term = self.balance.token_sum(outputs.routing, self.expert_counts)
        return _as_term(self.inner.sums(outputs, batch)) | {"balance": term}


def _as_term(values: dict[str, Any]) -> dict[str, Any]:
    """A task's one loss is logged as `loss_task` where it has company."""
    return {"task" if name == "loss" else name: value for name, value in values.items()}
