"""`truestep evaluate` and `truestep.evaluate`: from their settings to the scores of labels or of rewards."""

import os
from typing import Any

from truestep.core.errors import InputError
from truestep.core.settings import Source
from truestep.models.settings import pickles_allowed
from truestep.serving.settings import EvaluationSettings, LengthSettings, ScoringSettings, SearchSettings
from truestep.tasks.table import TaskColumns


def evaluate(model: str | os.PathLike[str], data: Source, **settings: Any) -> dict[str, Any]:
    """Score a saved model on labelled rows, and return what `truestep evaluate --json` prints.

    `data` is a file, a DataFrame, a `datasets.Dataset` or a list of dicts. The keywords are the command's flags, with
    underscores. The result has `examples`, `metrics` and `intervals`, and what else the task reports.
    """
    given = EvaluationSettings.parse(settings)
    scoring, search = ScoringSettings(**given.pick(ScoringSettings)), SearchSettings(**given.pick(SearchSettings))
    if given.reward and (idle := ["mistakes"] if given.mistakes else search.changed()):
        raise InputError(f"--{idle[0]} has no effect with --reward, which judges answers and no labels.")
    # Imported only now, so that bad settings are refused before torch has loaded.
    from truestep.serving.evaluate import evaluate as evaluate_labels
    from truestep.serving.rewarded import evaluate_rewards

    columns, lengths = TaskColumns(**given.pick(TaskColumns)), LengthSettings(**given.pick(LengthSettings))
    shared = os.fspath(model), os.fspath(data) if isinstance(data, os.PathLike) else data, columns, given.device
    with pickles_allowed(given.allow_pickle):
        if given.reward:
            return evaluate_rewards(*shared, scoring, lengths)
        return evaluate_labels(*shared, given.mistakes, scoring.generation, lengths, search)
