"""The files of a data set in BEIR's layout: corpus.jsonl, queries.jsonl, and a file in qrels/ for each split."""

import os
from pathlib import Path

from truestep.core.errors import InputError
from truestep.core.settings import Source

_JUDGEMENTS = "qrels"


def splits_in(folder: Source) -> dict[str, str]:
    """Find each split's judgements. A folder in another layout has none."""
    files = sorted(Path(folder, _JUDGEMENTS).expanduser().glob("[!.]*"))
    return {path.name.partition(".")[0].lower(): str(path) for path in files}


def file_beside(source: Source, name: str) -> Path | None:
    """Find the "corpus" or the "queries" of the data set that a source is, or is a file of."""
    root = _root(source)
    return next(iter(sorted(root.glob(f"{name}.*"))), None) if root else None


def scored_part(source: Source) -> Source:
    """Give the judgements that a whole data set, or its file of queries, is scored by. Other sources stay."""
    if (root := _root(source)) is None or Path(source).expanduser() not in (root, file_beside(root, "queries")):
        return source
    splits = splits_in(root)
    if found := splits.get("test") or splits.get("dev"):
        return found
    raise InputError(f"{root / _JUDGEMENTS} has no test or dev file. Name the one in it to score.")


def _root(source: Source) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if path.absolute().parent.name == _JUDGEMENTS:
        return path.absolute().parents[1]
    root = path.parent if path.name.startswith("queries.") else path
    return root if os.path.isdir(root / _JUDGEMENTS) else None  # noqa: PTH112 (Path raises on a name that is too long)
