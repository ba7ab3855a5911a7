"""The loss of in-batch negatives on the whole batch, at a micro-batch's memory (gradient caching; Gao et al., 2021).

From the first pass's vectors come the loss and its gradient with respect to each vector. The second pass makes each
vector again, with its graph, and sends that gradient back through the model.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.core.devices import upload
from truestep.core.examples import Example
from truestep.core.forward import Outputs, Request
from truestep.tasks.embedding.pooling import Pooling
from truestep.tasks.embedding.retrieval import Embedded, Pair, query_blocks, similarities

Gathered = tuple[list[tuple[int, Pair]], Tensor]  # A micro-batch's rows, and a vector for each of their sequences.


@dataclass(frozen=True)
class CachedGradients:
    """The `Objective` of the second pass."""

    pooling: Pooling
    losses: Mapping[int, Tensor]  # By row,
    gradients: Mapping[int, Tensor]  # and those of the batch's summed loss, for each of the row's vectors.
    request = Request()

    @classmethod
    def of(cls, pooling: Pooling, gathered: Sequence[Gathered], temperature: float) -> CachedGradients:
        batch = {
            row: Embedded(pair, own)
            for pairs, vectors in gathered
            for (row, pair), own in zip(pairs, vectors.split([1 + len(one.passages) for _, one in pairs]), strict=True)
        }
        rows = sorted(batch)  # So that not even the rounding depends on the split.
        vectors = torch.cat([batch[row].vectors for row in rows])
        # Divided by the temperature, a similarity's rounding in half precision would be a visible error.
        with torch.autocast(vectors.device.type, enabled=False):
            ordered, kind = [batch[row] for row in rows], pooling.encoding.similarity
            losses, gradients = _losses_and_gradients(ordered, vectors, kind, temperature)
        by_row = gradients.split([len(batch[row].vectors) for row in rows])
        return cls(pooling, dict(zip(rows, losses, strict=True)), dict(zip(rows, by_row, strict=True)))

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"loss": len(examples)}

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        return {
            **self.pooling.collate(examples),
            "losses": torch.stack([self.losses[example.row] for example in examples]),
            "gradients": torch.cat([self.gradients[example.row] for example in examples]),
        }

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its value is these rows' loss, and its gradient their vectors' part of the whole batch's."""
        vectors = self.pooling.pool(outputs.logits, batch)
        return {"loss": batch["losses"].sum() + ((vectors - vectors.detach()) * batch["gradients"]).sum()}


def _losses_and_gradients(
    batch: Sequence[Embedded], vectors: Tensor, kind: str, temperature: float
) -> tuple[Tensor, Tensor]:
    pairs, device = [row.pair for row in batch], vectors.device
    counts = np.array([len(pair.passages) for pair in pairs])
    targets = np.cumsum(counts) - counts  # A row's first passage is its positive.
    is_query = np.zeros(len(vectors), dtype=bool)
    is_query[targets + np.arange(len(pairs))] = True
    query_rows, passage_rows = (torch.as_tensor(np.flatnonzero(kind), device=device) for kind in (is_query, ~is_query))
    queries, passages = vectors[query_rows], vectors[passage_rows]

    losses, gradients = [], torch.zeros_like(vectors)
    for block, excluded in query_blocks(pairs, [text for pair in pairs for text in pair.passages], targets):
        with torch.enable_grad():
            sides = queries[block].detach().requires_grad_(), passages.detach().requires_grad_()
            alike = similarities(*sides, kind)
        logits = (alike.detach() / temperature).masked_fill_(upload(excluded, device), -torch.inf)
        own = torch.arange(len(logits), device=device), torch.as_tensor(targets[block], device=device)
        losses.append(logits.logsumexp(1) - logits[own])
        # The cross-entropy's gradient with respect to the logits: the softmax, less one at the target.
        slopes = logits.softmax(1)
        slopes[own] = 0
        slopes[own] = -slopes.sum(1)  # Equal to that, and not lost to rounding where the softmax is nearly one.
        of_queries, of_passages = torch.autograd.grad(alike, sides, slopes)
        gradients[query_rows[block]] = of_queries / temperature
        gradients.index_add_(0, passage_rows, of_passages / temperature)
    return torch.cat(losses), gradients
