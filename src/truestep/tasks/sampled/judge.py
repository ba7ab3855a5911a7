"""Scores groups of answers with all of a run's rewards, and names the row where one fails."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, groupby, islice
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from truestep.core.errors import SharedError
from truestep.core.examples import Examples, Schema, targets_of
from truestep.core.functions import describe_error
from truestep.core.messages import Note, plural
from truestep.readers.formats.cells import listing
from truestep.readers.layouts.messages import SYSTEM, TOOLS, plays
from truestep.readers.prompts import Problem
from truestep.tasks.sampled.answers import Group
from truestep.tasks.sampled.rewards import Call, Function, Reward, RowAnswer, column_names, load_reward
from truestep.tasks.settings import RewardSettings

REWARDS_DIGEST = "source of --reward"
_OF_PROMPT = (*SYSTEM, *TOOLS, "history")


class Judge:
    """Only the first process has the rewards, and calls `load` and the rest."""

    def __init__(self, settings: RewardSettings) -> None:
        self._given, self.weights = settings.reward, settings.reward_weights or (1.0,) * len(settings.reward)
        self.rewards: dict[str, Reward] = {}

    def load(self, device: torch.device) -> None:
        for reward in (load_reward(given, device) for given in self._given):
            names = (f"{reward.name}_{number}" if number > 1 else reward.name for number in count(1))
            self.rewards[next(name for name in names if name not in self.rewards)] = reward

    @property
    def digest(self) -> str:
        return " ".join(reward.digest for reward in self.rewards.values())

    def check(self, prompts: Examples, schema: Schema) -> list[Note]:
        """Refuse rows that a reward cannot judge, and name the columns that none reads."""
        problems = list(targets_of(prompts))
        for reward in self.rewards.values():
            reward.check(problems)
        kinds = set(map(type, self.rewards.values()))
        read = {name.partition(".")[0] for name in (*schema.text, *[schema.label or ""] * (RowAnswer in kinds))}
        others = [name for name in column_names(problems) if name not in read and not plays(name, _OF_PROMPT)]
        what = "Reward functions also get" if Function in kinds else "Of the rows, not used"
        notes = [Note(f"{what}: {listing(others, 300)}.")] if others else []
        if RowAnswer in kinds and (lacking := [problem.place for problem in problems if not problem.answer]):
            notes.append(Note(f"no answer to compare with in {plural(len(lacking), 'row')} ({lacking[0]}).", "warning"))
        return notes

    def __call__(self, groups: Sequence[Group], step: int = 0, steps: int = 0) -> tuple[list[Group], dict[str, float]]:
        """Return the groups with their rewards, and the metrics that the functions have logged."""
        problems = [group.prompt.target for group in groups for _ in group.answers]
        answers = [answer for group in groups for answer in group.answers]
        extras, logged = dict[str, Sequence[Any]](), defaultdict[str, list[float]](list)
        state = SimpleNamespace(global_step=step, max_steps=steps)
        call = Call(problems, answers, state, extras.__setitem__, lambda name, value: logged[name].append(float(value)))
        table = np.array([_values(name, reward, call) for name, reward in self.rewards.items()]).T
        totals = np.where(np.isnan(table).all(1), np.nan, np.nansum(table * self.weights, 1)).tolist()
        scored = (
            answer._replace(
                reward=totals[at],
                rewards=dict(zip(self.rewards, table[at].tolist(), strict=True)),
                details={name: str(values[at]) for name, values in extras.items() if at < len(values)},
            )
            for at, answer in enumerate(answers)
        )
        groups = [group._replace(answers=list(islice(scored, len(group.answers)))) for group in groups]
        return groups, {name: fmean(values) for name, values in logged.items()}


def _values(name: str, reward: Reward, call: Call) -> list[float]:
    """Call a reward, and give NaN where it has no opinion."""

    def failure(problems: Sequence[Problem], what: str) -> SharedError:
        places = list(dict.fromkeys(problem.place for problem in problems))
        where = places[0] + (f" and {plural(len(places) - 1, 'other row')} of its batch" if places[1:] else "")
        return SharedError(f"{where}: the reward {name} {what}.", REWARDS_DIGEST)

    try:
        result = reward(call)
    except (Exception, SystemExit) as error:
        raise failure(_culprits(reward, call), f"raised {describe_error(error)}") from error
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(call.answers):
        found = f"a list of length {len(values)}" if isinstance(values, list | tuple) else f"{values!r:.60}"
        raise failure(call.problems, f"returned {found} for {len(call.answers)} answers. It must give one for each")
    for problem, value in zip(call.problems, values, strict=True):
        if value is not None and not _is_finite(value):
            raise failure([problem], f"returned {value!r:.60}. It must give a finite number, or None for no opinion")
    return [math.nan if value is None else float(value) for value in values]


def _is_finite(value: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError):
        return math.isfinite(value)
    return False


def _culprits(reward: Reward, call: Call) -> Sequence[Problem]:
    """Find a row on which the reward fails by itself, if there is one."""
    for _, pairs in groupby(zip(call.problems, call.answers, strict=True), key=lambda pair: id(pair[0])):
        problems, answers = zip(*pairs, strict=True)
        try:
            reward(Call(problems, answers, call.state))
        except (Exception, SystemExit):
            return problems
    return call.problems
