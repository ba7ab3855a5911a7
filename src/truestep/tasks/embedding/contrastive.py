"""The loss of in-batch negatives on the whole batch, at a micro-batch's memory (gradient caching; Gao et al., 2021).

From the first pass's vectors come the loss and its gradient with respect to each vector. The second pass makes each
vector again, with its graph, and sends that gradient back through the model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.core.devices import upload
from truestep.core.examples import Example
from truestep.core.forward import Outputs, Request
from truestep.core.texts import digest
from truestep.tasks.embedding.similarity import Contrast, Pair, similarities
from truestep.tasks.search.best import blocks

Gathered = tuple[list[tuple[int, Pair]], Tensor]  # A micro-batch's rows, and a vector for each of their sequences.


@dataclass(frozen=True)
class CachedGradients:
    """The `Objective` of the second pass."""

    losses: Mapping[int, Tensor]  # By row,
    gradients: Mapping[int, Tensor]  # and those of the batch's summed loss, for each of the row's vectors.
    request = Request()

    @classmethod
    def of(cls, gathered: Sequence[Gathered], contrast: Contrast) -> CachedGradients:
        batch = {
            row: (pair, own)
            for pairs, vectors in gathered
            for (row, pair), own in zip(pairs, vectors.split([1 + len(one.passages) for _, one in pairs]), strict=True)
        }
        rows = sorted(batch)  # So that not even the rounding depends on the split.
        pairs, parts = zip(*(batch[row] for row in rows), strict=True)
        # Divided by the temperature, a similarity's rounding in half precision would be a visible error.
        with torch.autocast(parts[0].device.type, enabled=False):
            losses, gradients = _losses_and_gradients(pairs, torch.cat(parts), contrast)
        by_row = gradients.split(list(map(len, parts)))
        return cls(dict(zip(rows, losses, strict=True)), dict(zip(rows, by_row, strict=True)))

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"loss": len(examples)}

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        return {
            "losses": torch.stack([self.losses[example.row] for example in examples]),
            "gradients": torch.cat([self.gradients[example.row] for example in examples]),
        }

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Its value is these rows' loss, and its gradient their vectors' part of the whole batch's."""
        vectors = outputs.logits
        return {"loss": batch["losses"].sum() + ((vectors - vectors.detach()) * batch["gradients"]).sum()}


def _losses_and_gradients(pairs: Sequence[Pair], vectors: Tensor, contrast: Contrast) -> tuple[Tensor, Tensor]:
    device, counts = vectors.device, np.array([len(pair.passages) for pair in pairs])
    targets = np.cumsum(counts) - counts  # A row's first passage is its positive.
    is_query = np.zeros(len(vectors), dtype=bool)
    is_query[targets + np.arange(len(pairs))] = True
    query_rows, passage_rows = (upload(np.flatnonzero(kind), device) for kind in (is_query, ~is_query))
    queries, passages = vectors[query_rows], vectors[passage_rows]

    losses, gradients = vectors.new_zeros(len(pairs)), torch.zeros_like(vectors)
    for block, excluded in _query_blocks(pairs, targets):
        taught = (
            _teacher_logits(pairs[block], targets[block], len(passages), device) if contrast.teacher_weight else None
        )
        for width in (None, *contrast.widths):
            with torch.enable_grad():
                sides = queries[block].detach().requires_grad_(), passages.detach().requires_grad_()
                alike = similarities(sides[0][:, :width], sides[1][:, :width], contrast.similarity)
            logits = alike.detach() / contrast.temperature
            own, slopes = _cross_entropy(logits, upload(excluded, device), upload(targets[block], device))
            if taught is not None:
                divergences, more = _distillation(logits, taught, contrast.teacher_temperature)
                own, slopes = own.lerp(divergences, contrast.teacher_weight), slopes.lerp(more, contrast.teacher_weight)
            of_queries, of_passages = torch.autograd.grad(alike, sides, slopes / contrast.temperature)
            losses[block] += own
            gradients.index_add_(0, query_rows[block], of_queries).index_add_(0, passage_rows, of_passages)
    return losses, gradients


def _query_blocks(pairs: Sequence[Pair], targets: NDArray[np.int64]) -> Iterator[tuple[slice, NDArray[np.bool_]]]:
    """Yield some rows at a time, with the passages that are not their negatives, though `targets` point elsewhere.

    Those are the copies of a row's positive, and of any other positive that its query has in some other row.
    """
    passages = [digest(text) for pair in pairs for text in pair.passages]
    places, positives = defaultdict(list), defaultdict(set)
    for place, passage in enumerate(passages):
        places[passage].append(place)
    for pair in pairs:
        positives[pair.query].add(digest(pair.positive))
    for rows in blocks(len(pairs), len(passages)):
        excluded = np.zeros((len(pairs[rows]), len(passages)), dtype=bool)
        for own, pair in zip(excluded, pairs[rows], strict=True):
            own[[place for positive in positives[pair.query] for place in places[positive]]] = True
        excluded[np.arange(len(excluded)), targets[rows]] = False
        yield rows, excluded


def _cross_entropy(logits: Tensor, excluded: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Compute each row's loss, and its gradient with respect to the logits: the softmax, less one at the target."""
    logits, own = logits.masked_fill(excluded, -torch.inf), (torch.arange(len(logits), device=logits.device), targets)
    slopes = logits.softmax(1)
    slopes[own] = 0
    slopes[own] = -slopes.sum(1)  # Equal to that, and not lost to rounding where the softmax is nearly one.
    return logits.logsumexp(1) - logits[own], slopes


def _teacher_logits(pairs: Sequence[Any], targets: NDArray[np.int64], passages: int, device: torch.device) -> Tensor:
    """Lay out the teacher's logits for each row's own passages, with -inf for those of other rows."""
    logits = np.full((len(pairs), passages), -np.inf, dtype=np.float32)
    for own, pair, start in zip(logits, pairs, targets, strict=True):
        own[start : start + len(pair.scores)] = pair.scores
    return upload(logits, device)


def _distillation(logits: Tensor, taught: Tensor, softening: float) -> tuple[Tensor, Tensor]:
    """Compute the KL from the teacher among each row's own passages, and its gradient, as `Distillation` scales it."""
    is_foreign = taught.isneginf()
    theirs, ours = ((one.masked_fill(is_foreign, -torch.inf) / softening).log_softmax(1) for one in (taught, logits))
    divergences = (theirs.exp() * (theirs - ours)).masked_fill(is_foreign, 0).sum(1)
    return softening**2 * divergences, softening * (ours.exp() - theirs.exp())
