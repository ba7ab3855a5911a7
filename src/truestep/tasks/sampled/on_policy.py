"""Distillation on the student's own answers (Agarwal et al., 2024): the reverse KL to a teacher at each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truestep.core.examples import Example
from truestep.core.forward import Forward, Outputs, Request
from truestep.readers.prompts import PromptReader
from truestep.tasks.chat import CHAT_USAGE, ChatHead, ChatPredictor
from truestep.tasks.hints import Tensor
from truestep.tasks.parts.schedule import SamplingSchedule
from truestep.tasks.sampled.answers import NO_METHODS, SAMPLING, AnswerScorer, PromptEncoder, SampledLoss
from truestep.tasks.task import Task


@dataclass(frozen=True)
class ReverseKL(SampledLoss):
    request = Request(("head",))
    teacher: Any = None  # A `Forward`.
    teacher_head: Any = None  # Its `HeadRows`, for the weights.

    def with_teacher(self, teacher: Forward, samples: Sequence[Example]) -> "ReverseKL":
        return replace(self, teacher=teacher, teacher_head=teacher(samples[:1], self.request).head)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        return {"teacher_rows": self.teacher(examples, self.request).head.rows}

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": self.divergence(outputs, batch)[0]}

    def divergence(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Compute the sum, and the value at each position read."""
        from truestep.models.divergence import reverse_kl

        return reverse_kl(outputs.head, self.teacher_head._replace(rows=batch["teacher_rows"]))


class DivergenceScorer(AnswerScorer):
    names = ("kl",)


TASK = Task(
    name="on-policy",
    reader=PromptReader(),
    encoder=PromptEncoder(),
    head=ChatHead(),
    objective=ReverseKL(),
    divergence=NO_METHODS,
    scorer=DivergenceScorer(),
    predictor=ChatPredictor(),
    schedule=SamplingSchedule(rates=(5e-5, 1e-4), batch_size=16),
    defaults=SAMPLING | {"samples": 1},
    usage=CHAT_USAGE,
)
