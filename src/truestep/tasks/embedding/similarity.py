"""What training and search both go by: a row's texts, and how alike two vectors are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from truestep.tasks.hints import Tensor


@dataclass(frozen=True)
class Pair:
    """A row's texts, by which their copies in other rows are known."""

    query: str
    positive: str
    passages: tuple[str, ...]  # Those that its example has a sequence for, after the query's.


@dataclass(frozen=True)
class TaughtPair(Pair):
    scores: tuple[float, ...]  # A reranker's logits for the `passages`.


class Contrast(NamedTuple):
    similarity: str
    temperature: float
    widths: Sequence[int] = ()  # Each adds the loss of so many leading dimensions (Kusupati et al., 2022).
    teacher_weight: float = 0
    teacher_temperature: float = 1


def similarities(queries: Tensor, passages: Tensor, kind: str) -> Tensor:
    """Compare each query with each passage."""
    import torch
    from torch.nn.functional import normalize

    if kind == "cosine":
        queries, passages = normalize(queries, dim=-1), normalize(passages, dim=-1)
    if kind in ("cosine", "dot"):
        return queries @ passages.mT
    return -torch.cdist(queries, passages, 1 if kind == "manhattan" else 2, "donot_use_mm_for_euclid_dist")
