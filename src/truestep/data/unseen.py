"""The rows of a scored file that the model has not trained on. Their score is the one that new rows would get."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Record
from truestep.core.messages import plural, say, warn
from truestep.core.spool import where
from truestep.data.digests import Digests, among, row_digests
from truestep.readers.reader import Reader


class Unseen(NamedTuple):
    is_seen: NDArray[np.bool_]  # For each row of the file.
    records: Sequence[Record]  # The others, ready to be scored.


def unseen_rows(reader: Reader, records: Sequence[Record], trained: Digests, name: str) -> Unseen | None:
    """Divide a file's rows, and say how many were seen. None if none was."""
    if not len(trained) or not (is_seen := among(row_digests(records), trained)).any():
        return None
    if is_seen.all():
        warn(f"{name}: the model trains or has trained on all of its rows, so their scores say nothing of new ones.")
        return Unseen(is_seen, [])
    count = f"{int(is_seen.sum()):,} of {plural(len(records), 'text')}"
    say(f"{name}: {count} also in the training file, so the others are scored by themselves too.")
    return Unseen(is_seen, reader.scored_apart(where(records, ~is_seen), where(records, is_seen)))
