"""Learning from rewards: GRPO (Shao et al., 2024), with ScaleRL's scale for the advantages (Khatri et al., 2025).

Each batch of samples is used for one update, so the ratio to the sampling policy is 1 and no clipping would act.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Example, Tokens, at_positions_read
from truestep.core.forward import Outputs, Request
from truestep.readers.prompts import PromptReader
from truestep.tasks.chat import CHAT_USAGE, PICTURE_USAGE, ChatHead, ChatPredictor
from truestep.tasks.hints import Tensor
from truestep.tasks.parts.schedule import SamplingSchedule
from truestep.tasks.sampled.answers import (
    NO_METHODS,
    REFERENCE,
    SAMPLING,
    AnswerScorer,
    Group,
    PromptEncoder,
    SampledLoss,
)
from truestep.tasks.task import Task

_LEAST_DEVIATION = 1e-4


def advantages(groups: Sequence[Group]) -> list[NDArray[np.float64]]:
    """Compute each reward less its prompt's mean, over the whole batch's deviation. One without a reward gets 0."""
    rewards = np.concatenate([group.rewards for group in groups])
    scale = _LEAST_DEVIATION + (np.nanstd(rewards, ddof=1) if np.isfinite(rewards).sum() > 1 else 0)
    # Equal rewards may differ from their mean by a rounding, which the scale would then blow up.
    means = (np.nanmean(group.rewards) if group.has_spread else np.nan for group in groups)
    return [np.nan_to_num(group.rewards - mean) / scale for group, mean in zip(groups, means, strict=True)]


class PolicyLoss(SampledLoss):
    request = Request(("log_probabilities",))

    @property
    def kl_weight(self) -> float:
        return self.schema.options.get("kl_weight", 0.0)

    def examples(self, groups: Sequence[Group]) -> list[Example]:
        """Leave out the answers that have no gradient. The others take their tokens into the count."""
        by_group = zip(groups, advantages(groups), strict=True)
        answers = [(group, place, value) for group, values in by_group for place, value in enumerate(values)]
        kept = [(group, place, value) for group, place, value in answers if value or self.kl_weight]
        if not kept:  # The optimizer still takes its step, on a gradient of zero that one token gives.
            tokens = Tokens(groups[0].prompt.sequences[0].ids[:1], read=np.zeros(1, dtype=int))
            return [Example(0, (tokens,), tokens.ids.astype(np.int64), {"advantage": [0.0], "stands_for": [1.0]})]
        every, own = (sum(len(group.answers[place].ids) for group, place, _ in some) for some in (answers, kept))
        return [
            group.example(place, row, advantage=value, stands_for=every / own)
            for row, (group, place, value) in enumerate(kept)
        ]

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        tokens = sum(len(example.target) * example.extras["stands_for"][0] for example in examples)
        return dict.fromkeys(("policy", "kl") if self.kl_weight else ("loss",), tokens)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        values = np.array([example.extras["advantage"][0] for example in examples], dtype=np.float32)
        batch = {"advantages": values.repeat([len(example.target) for example in examples])}
        return batch | {REFERENCE: at_positions_read(examples, REFERENCE)} if self.kl_weight else batch

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        policy = -(batch["advantages"] * outputs.log_probabilities).sum()
        if not self.kl_weight:
            return {"loss": policy}
        gaps = batch[REFERENCE] - outputs.log_probabilities
        return {"policy": policy, "kl": self.kl_weight * (gaps.expm1() - gaps).sum()}


class RewardScorer(AnswerScorer):
    names = ("reward",)


TASK = Task(
    name="grpo",
    reader=PromptReader(),
    encoder=PromptEncoder(),
    head=ChatHead(),
    objective=PolicyLoss(),
    divergence=NO_METHODS,
    scorer=RewardScorer(),
    predictor=ChatPredictor(),
    schedule=SamplingSchedule(rates=(1e-6, 1e-5), most_speedup=10),
    defaults=SAMPLING | {"samples": 8, "kl_weight": 0.0},
    usage=CHAT_USAGE,
    usage_with_pictures=PICTURE_USAGE,
)
