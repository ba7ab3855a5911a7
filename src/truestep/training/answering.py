"""Has the model answer prompts on all replicas, and the first process judge the answers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truestep.core.errors import RunError
from truestep.core.examples import Example
from truestep.core.keys import derive, mix
from truestep.core.messages import warn
from truestep.core.pictures import views_of
from truestep.data.plan import consecutive_share
from truestep.data.tokens.chat_template import ChatTemplate
from truestep.engine.batch_loss import Limit
from truestep.engine.engine import Engine
from truestep.engine.example_loss import ExampleLoss
from truestep.models.generation import answer_text, decoding_for
from truestep.models.sampling.sampler import Draw, Sample, Sampler
from truestep.tasks.sampled.answers import Answer, Group
from truestep.tasks.sampled.judge import Judge
from truestep.tasks.task import Task


class Answerer:
    """Without an engine it runs in this process, where the model is and in its own precision."""

    def __init__(self, loss: ExampleLoss, task: Task, judge: Judge | None, seed: int) -> None:
        self.loss, self.task, self.judge, self.seed = loss, task, judge, seed
        self.objective: Any = getattr(loss.objective, "inner", loss.objective)  # Without a mixture's balance loss.
        self._end, runner, options = ChatTemplate(task.tokenizer).end_of_turn, loss.runner, task.schema.options
        most, limit = options["max_new_tokens"], task.schema.max_length
        decoding = decoding_for(runner.model, task.tokenizer, self._end, most, limit)
        self.decoding = decoding._replace(temperature=options["temperature"], top_p=options.get("top_p", 1.0))
        self._sampler = Sampler(runner.model, runner.device)

    def answers(
        self, prompts: Sequence[Example], samples: int, purpose: int | str, engine: Engine | None
    ) -> list[Group]:
        """Sample each prompt's answers, with noise that is keyed by the seed, the `purpose`, the row and the sample."""
        key, draws = derive(self.seed, "answers", purpose), []
        for prompt in prompts:
            ids, views = tuple(prompt.sequences[0].ids.tolist()), tuple(views_of(prompt)[0])
            draws += [Draw(ids, own, views) for own in mix(mix(key, prompt.row), np.arange(samples)).tolist()]
        sampled = self._sampled(draws, engine) if draws else {}
        if any(math.isnan(sample.entropy) for sample in sampled.values()):
            raise RunError("the model's outputs are not finite, so it has no answers. Lower --lr.")
        answers = (self._answer(sampled[draw.key]) for draw in draws)
        return [Group(prompt, list(islice(answers, samples))) for prompt in prompts]

    def judged(
        self, groups: list[Group], engine: Engine | None, step: int = 0, steps: int = 0
    ) -> tuple[list[Group], dict[str, float]]:
        """Score each answer once, and give every process the rewards and what the functions have logged."""
        if (judge := self.judge) is None or not groups:
            return groups, {}

        def score() -> tuple[list[Sequence[Answer]], dict[str, float]]:
            scored, logged = judge(groups, step, steps)
            return [group.answers for group in scored], logged

        answers, logged = score() if engine is None else engine.world.on_main(score)
        return [group._replace(answers=own) for group, own in zip(groups, answers, strict=True)], logged

    def by_token(
        self, run: Callable[[Sequence[Example]], Tensor], share: Sequence[Example], filler: Example, engine: Engine
    ) -> dict[int, NDArray[np.float32]]:
        """Compute a value at each position read of this replica's examples, without gradients, by their rows."""

        def values(micro_batch: Sequence[Example]) -> list[tuple[int, NDArray[np.float32]]]:
            parts = run(micro_batch).float().cpu().split([len(example.target) for example in micro_batch])
            return [(example.row, part.numpy()) for example, part in zip(micro_batch, parts, strict=True)]

        with self.loss.installed():
            parts = engine.inference.map(partial(self.loss.split, share), values, [filler])
        return dict(chain.from_iterable(parts))

    def _sampled(self, draws: Sequence[Draw], engine: Engine | None) -> dict[int, Sample]:
        sampler, decoding, runner = self._sampler, self.decoding, self.loss.runner
        length = min(max(len(draw.prompt) for draw in draws) + decoding.max_new_tokens, decoding.limit)
        size = sampler.fitting(length, runner.room.free(runner.device) if runner.device.type == "cuda" else None)
        is_first = "uses_cache" not in vars(sampler)

        def run(group: Sequence[Draw]) -> list[tuple[int, Sample]]:
            return [(draw.key, sample) for draw, sample in zip(group, sampler(group, decoding), strict=True)]

        if engine is None:
            with torch.no_grad():
                parts = [run(group) for group in sampler.groups(draws, decoding, size)]
        else:
            strategy, samples = engine.strategy, self.task.schema.options["samples"]
            sampler.together = (lambda is_open: any(strategy.world.gather(is_open))) if strategy.lockstep else None
            own = consecutive_share(draws, strategy.replica, strategy.replicas)

            def split(limit: Limit) -> list[list[Draw]]:
                return sampler.groups(own, decoding, limit.of(min(size, (limit.examples or size) * samples)))

            mine = engine.inference.map(split, run, draws[:1], "sampling")
            parts = [part for theirs in strategy.world.gather(mine) for part in theirs]
        if is_first and sampler.fault:
            warn(f"sampling without a cache, which is slow: with one, this model {sampler.fault}.")
        return dict(chain.from_iterable(parts))

    def _answer(self, sample: Sample) -> Answer:
        text = answer_text(sample.ids, self.task.tokenizer, self.decoding, self._end, skip_special_tokens=True)
        return Answer(sample.ids, text, sample.is_finished, sample.entropy)
