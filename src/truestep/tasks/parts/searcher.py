"""The part of a task that finds passages for queries."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from truestep.core.examples import Part, Record
from truestep.tasks.parts.scorer import Run


class Query(NamedTuple):
    """What the rows say of a query. Passages go by their places among those searched."""

    text: str
    positives: Sequence[int] = ()
    known: Sequence[int] = ()  # Those that a search leaves out.


class Hit(NamedTuple):
    place: int
    score: float


class Searcher(Part):
    has_vectors: ClassVar[bool] = False  # Whether it can search a whole corpus, and not only a short list.

    def judged(self, target: Any) -> tuple[str, Iterable[tuple[str, bool]]]:
        """Give a training example's query, and its passages with whether each is a positive."""
        raise NotImplementedError

    def search(self, queries: Sequence[Query], passages: Sequence[str], count: int, run: Run | None) -> list[list[Hit]]:
        """Find each query's best passages, short of those that score nearly as high as one of its positives.

        There is no `run` while the model's head is untrained.
        """
        raise NotImplementedError

    def with_negatives(
        self, targets: Iterable[Any], mined: Mapping[str, Sequence[str]]
    ) -> Iterator[tuple[int, Record]]:
        """Make the training records anew with each query's mined passages. Each comes with the row that it is from."""
        raise NotImplementedError

    def objection(self, targets: Iterable[Any]) -> str | None:
        """Say why nothing could be learnt from these examples or scored on them, unless passages are added."""
        return None
