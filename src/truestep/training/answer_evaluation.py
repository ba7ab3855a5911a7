"""Evaluates a run on sampled answers, and keeps a few of them for the report."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from truestep.core.examples import Example
from truestep.core.pictures import described
from truestep.engine.engine import Engine
from truestep.tasks.sampled.answers import Group, Taught, has_room
from truestep.training.answering import Answerer
from truestep.training.evaluation import Evaluation
from truestep.training.rollouts import adjacent_share

_ANSWERS = 256  # A small set gets several answers for each prompt, up to this many in all.
_SHOWN = 5


class AnswerEvaluator:
    """Every evaluation draws the same noise, so two of them differ by what the model has learnt alone."""

    def __init__(self, answerer: Answerer) -> None:
        self.answerer = answerer
        self.seen: dict[int, list[Sequence[Group]]] = {}  # By set: the first and the latest evaluation's first groups.

    def __call__(self, prompts: Any, engine: Engine | None = None) -> Evaluation:
        answerer = self.answerer
        samples = min(answerer.task.schema.options["samples"], max(1, _ANSWERS // len(prompts)))
        groups = answerer.answers(list(filter(has_room, prompts)), samples, "evaluation", engine)
        groups, _ = answerer.judged(groups, engine)
        if isinstance(answerer.objective, Taught) and engine is not None:
            groups = self._with_divergences(groups, answerer.objective, engine)
        self.seen[id(prompts)] = [*self.seen.get(id(prompts), ())[:1], groups[:_SHOWN]]
        metrics = answerer.task.scorer.metrics(groups, 0)
        # A run takes a loss that is not finite for a model that has diverged.
        loss = metrics["kl"] if "kl" in metrics else 0 - np.nan_to_num(metrics["reward"]).item()
        return Evaluation({"loss": loss, **metrics}, groups)

    def _with_divergences(self, groups: Sequence[Group], objective: Any, engine: Engine) -> list[Group]:
        answerer, strategy, examples = self.answerer, engine.strategy, objective.examples(groups)

        def run(part: Sequence[Example]) -> Tensor:
            return objective.divergence(answerer.loss.runner(part, objective.request), objective.collate(part))[1]

        own = answerer.by_token(run, adjacent_share(examples, strategy.replica, strategy.replicas), examples[0], engine)
        sums = {row: float(values.sum()) for part in strategy.world.gather(own) for row, values in part.items()}
        ordered = (sums[example.row] for example in examples)
        return [
            group._replace(answers=[answer._replace(divergence=next(ordered)) for answer in group.answers])
            for group in groups
        ]


class Showcase:
    """The first prompts' answers before and after training: the evaluations' own, or else ones that nothing judges."""

    def __init__(self, evaluator: AnswerEvaluator, prompts: Any, is_evaluated: bool) -> None:
        self.evaluator, self.prompts, self.is_evaluated = evaluator, prompts, is_evaluated
        self._own: list[Sequence[Group]] = []

    def begin(self, engine: Engine) -> None:
        if not self.is_evaluated:
            first = list(islice(filter(has_room, self.prompts), _SHOWN))
            self._own.append(self.evaluator.answerer.answers(first, 1, "evaluation", engine))

    def analysis(self, engine: Engine) -> dict[str, Any]:
        self.begin(engine)
        before, *_, after = (self._own or self.evaluator.seen[id(self.prompts)]) * 2
        prompts = (group.prompt.target.conversation.record() for group in before)
        shown = (described(prompt._replace(texts=prompt.texts[-1:])) for prompt in prompts)
        rows = zip(shown, map(_shown, before), map(_shown, after), strict=True)
        return {"answers": [dict(zip(("prompt", "before", "after"), row, strict=True)) for row in rows]}


def _shown(group: Group) -> dict[str, Any]:
    answer = group.answers[0]
    return {"text": answer.text, "scores": {**answer.rewards, **answer.details}}
