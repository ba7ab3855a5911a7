"""Short names for evaluation sets."""

import os
import re
from pathlib import Path

from truestep.core.settings import Source
from truestep.readers.formats.hub import split_named
from truestep.readers.formats.parallel import in_pairs


def named_sets(sources: tuple[Source, ...]) -> dict[str, Source]:
    """Give each evaluation source a short, distinct name, from its file's name or its split's."""
    by_name: dict[str, Source] = {}
    for first, *other_side in in_pairs(sources):
        source = (first, *other_side) if other_side else first
        stem = Path(first).name.partition(".")[0] if isinstance(first, str | os.PathLike) else ""
        name = base = re.sub(r"[^a-z0-9]+", "_", (split_named(first) or stem).lower()).strip("_") or "dev"
        count = 1
        while name in by_name or name == "train":  # result.json counts the training set under that name.
            count += 1
            name = f"{base}_{count}"
        by_name[name] = source
    return by_name
