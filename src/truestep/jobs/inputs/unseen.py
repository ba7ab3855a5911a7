"""The rows of a scored file that the model has not trained on. Their score is the one that new rows would get."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import plural, say, warn
from truestep.data.digests import Digests, among, row_digests
from truestep.data.tokens.store import ExampleStore
from truestep.jobs.inputs.encode import encode
from truestep.tasks.task import Task


class Unseen(NamedTuple):
    is_seen: NDArray[np.bool_]  # For each row of the file.
    records: Sequence[Record]  # The others, ready to be scored.


def unseen_rows(task: Task, records: Sequence[Record], trained: Digests, name: str) -> Unseen | None:
    """Divide a file's rows, and say how many were seen. None if none was."""
    if not len(trained) or not (is_seen := among(row_digests(records), trained)).any():
        return None
    if is_seen.all():
        warn(f"{name}: the model trains or has trained on all of its rows, so their scores say nothing of new ones.")
        return Unseen(is_seen, [])
    count = f"{int(is_seen.sum()):,} of {plural(len(records), 'text')}"
    say(f"{name}: {count} also in the training file, so the others are scored by themselves too.")
    return Unseen(is_seen, task.scored_apart(list(compress(records, ~is_seen)), list(compress(records, is_seen))))


def encode_unseen(unseen: Unseen, schema: Schema, tokenizer: Any) -> ExampleStore:
    """Encode them without the notes that their file has had. There are none if none has an answer that fits."""
    with redirect_stderr(io.StringIO()), suppress(InputError):
        return encode(unseen.records, schema, tokenizer) if unseen.records else ExampleStore(())
    return ExampleStore(())
