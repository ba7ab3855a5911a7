"""A task is a record of parts. Several tasks share a part, and code takes the part that it needs.

`inspect` imports tasks and must answer at once, so parts import torch only inside the methods that compute.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from truestep.core.examples import Part, Schema, Usage
from truestep.readers.reader import Reader
from truestep.tasks.parts.encoder import Encoder
from truestep.tasks.parts.head import Stock, TaskHead
from truestep.tasks.parts.loss import KL, Divergence, Loss, Reference
from truestep.tasks.parts.predictor import RowPredictor
from truestep.tasks.parts.schedule import Schedule
from truestep.tasks.parts.scorer import Scorer, Thresholds
from truestep.tasks.parts.searcher import Searcher


@dataclass(frozen=True)
class Missing:
    """Stands for a part that a task cannot have, and says why."""

    reason: str

    def __bool__(self) -> Literal[False]:
        return False


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    reader: Reader | None = None  # From cells to records. A task on a corpus has none,
    encoder: Encoder | None = None  # nor this, which makes records examples.
    head: TaskHead
    objective: Loss
    divergence: Divergence | Missing = KL  # For R-Drop, R3F and a teacher.
    reference: Reference | None = None  # What the objective needs to know of the starting model.
    scorer: Scorer
    searcher: Searcher | None = None
    thresholds: Thresholds | None = None
    predictor: RowPredictor | None = None
    stock: Stock | None = None  # Recognises transformers' own models for the task.
    schedule: Schedule = field(default_factory=Schedule)
    # What `finetune` takes for other settings that are not given. Those of `TaskSettings` need to be here.
    # One that depends on the model is a function of the schema.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    row_task: str | None = None  # Of a task on a corpus: the task as which its model reads rows.
    usage: Usage = field(default_factory=Usage)
    usage_with_pictures: Usage | None = None

    @property
    def schema(self) -> Schema:
        return self.head.schema

    @property
    def tokenizer(self) -> Any:
        return self.head.tokenizer

    @property
    def has_vectors(self) -> bool:
        return bool(self.searcher and self.searcher.has_vectors)

    def given(self, schema: Schema, tokenizer: Any = None) -> Self:
        """Bind every part to a data set's schema and a model's tokenizer."""
        parts: Any = {name: one.given(schema, tokenizer) for name, one in vars(self).items() if isinstance(one, Part)}
        return replace(self, **parts)
