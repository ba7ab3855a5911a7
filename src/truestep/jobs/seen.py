"""What a run's starting model has trained on, and what the run adds to that."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from truestep.data.digests import Digests
from truestep.data.plan import Plan
from truestep.jobs.settings import JobSettings
from truestep.models.sources import locate
from truestep.runs.folder import SEEN_FILE, RunFolder
from truestep.runs.seen import Seen, seen_before, seen_by, write_seen


class RowDigests(NamedTuple):
    train: Digests  # For each training example.
    held: Digests


def inherited(settings: JobSettings) -> Seen:
    """Collect the rows of the starting model and of the teacher, who passes on what it has learnt."""
    if settings.resume and settings.out and (recorded := seen_before(RunFolder(settings.out).path)):
        return recorded
    model = locate(settings.model)
    seen = seen_by(model) or Seen(origin=model)
    return seen | (seen_by(locate(settings.teacher)) or Seen()) if settings.teacher else seen


def record_rows(settings: JobSettings, rows: RowDigests | None, plan: Plan, steps: int, run: Path) -> None:
    """Write the record of a run that is about to start. One on a corpus has no rows, and passes on those before it."""
    if (run / SEEN_FILE).exists():
        return
    own = Seen()
    if rows is not None:
        trained = rows.train if getattr(settings, "head_init", None) == "probe" else rows.train[plan.reached(steps)]
        own = Seen(np.unique(trained), np.unique(rows.held))
    write_seen(run, inherited(settings), own)
