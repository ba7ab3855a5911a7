"""Scores for pairs of a better and a worse answer, which DPO and reward models share.

Each answer gets a reward, and the chosen one wins with the probability sigmoid(margin), as in Bradley and Terry (1952).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Record
from truestep.tasks.parts.loss import Scores
from truestep.tasks.parts.scorer import Resampler, Review, Scorer
from truestep.tasks.scores.metrics import sigmoid, worst
from truestep.tasks.scores.verdicts import is_near


class Rewards(NamedTuple):
    chosen: float
    rejected: float
    likelihood_margin: float = 0.0  # Of a language model: its own log-probability of the one, less that of the other.

    @property
    def margin(self) -> float:
        return self.chosen - self.rejected


class PairScorer(Scorer):
    names: tuple[str, ...] = ("accuracy", "margin")

    def outcome(self, scores: Scores, target: Any) -> Rewards:
        return Rewards(*scores[:, 0].tolist())

    def resampler(self, outcomes: Sequence[Rewards]) -> Resampler:
        chosen, rejected, likelihood_margin = np.array(outcomes, dtype=float).reshape(-1, 3).T
        by_pair = {
            "accuracy": _wins(chosen - rejected),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "likelihood_accuracy": _wins(likelihood_margin),
        }
        return lambda rows: {name: float(by_pair[name][rows].mean()) for name in self.names}

    def analysis(self, outcomes: Sequence[Rewards]) -> dict[str, Any]:
        margins = np.array([outcome.margin for outcome in outcomes])
        wrong = {"expected": "choice 0", "predicted": "choice 1"}
        rows = worst(-margins, margins < 0)
        mistakes = [{"row": row, **wrong, "confidence": float(sigmoid(-margins[row]))} for row in rows]
        return {"mistakes": mistakes, "floor": self.floor(0.5, "guessing")}

    def shortcoming(self, outcomes: Sequence[Rewards]) -> str | None:
        margins = np.array([outcome.margin for outcome in outcomes])
        if not margins.any() or not is_near(accuracy := _wins(margins).mean(), 0.5):
            return None
        return f"the model has learnt next to nothing: its accuracy is {accuracy:.3f}, and chance gives 0.5."

    def review(self, outcome: Rewards, record: Record) -> Review:
        chosen, rejected = record.choices
        belief = float(sigmoid(np.array(outcome.margin)))
        columns = {"chosen": chosen, "rejected": rejected, "margin": outcome.margin, "label_probability": belief}
        return Review(-outcome.margin, columns)


def _wins(margins: NDArray[Any]) -> NDArray[Any]:
    """Count a tie as half a win, so that a model which cannot tell the two apart scores as chance does."""
    return (np.sign(margins) + 1) / 2
