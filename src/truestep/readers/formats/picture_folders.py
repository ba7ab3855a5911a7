"""A folder of pictures as a table: each has its subfolder's name for a label."""

import os
from pathlib import Path

from truestep.core.errors import InputError
from truestep.core.messages import plural, say
from truestep.core.settings import Source
from truestep.readers.formats.beir import splits_in
from truestep.readers.formats.cells import listing
from truestep.readers.formats.pictures import SUFFIXES
from truestep.readers.formats.tables import Table, from_objects

_FOR_EVALUATION = ("val", "valid", "validation", "dev", "eval")
_PARTS = {"training": "train", "testing": "test"}
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # As `datasets` names them.


def is_folder(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(Path(source).expanduser())  # noqa: PTH112


def training_part(folder: Source) -> Source:
    """Find what a folder stands for: its train/ if it has one, and in either a table that lists the pictures."""
    if (splits := splits_in(folder)) and "train" not in splits:
        raise InputError(f"{folder} has no judgements for training. Name the file to read: {listing(splits.values())}.")
    part = _parts(folder).get("train") or os.fspath(folder)
    return next((str(path) for name in _METADATA if (path := Path(part, name).expanduser()).is_file()), part)


def other_parts(folder: Source) -> tuple[tuple[str, ...], str | None]:
    """Find the folders beside train/ that are for evaluation, and the one for testing."""
    parts = _parts(folder)
    if "train" not in parts:
        return (), None
    if others := [name for name in parts if name not in ("train", "test", *_FOR_EVALUATION)]:
        say(f"{folder}: not using {listing(others)}, beside train/.")
    return tuple(parts[name] for name in _FOR_EVALUATION if name in parts), parts.get("test")


def open_picture(path: Source) -> Table | None:
    """Make a table of one row if the source is a picture's file."""
    if not (isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith(SUFFIXES)):
        return None
    return from_objects(os.fspath(path), "picture", lambda: [(1, {"image": Path(path).name})])


def open_folder(folder: Source) -> Table:
    root, rows, others = Path(folder).expanduser(), [], []
    for parent, folders, files in os.walk(root, followlinks=True):
        folders[:] = sorted(filter(_is_shown, folders))
        for path in (Path(parent, name).relative_to(root) for name in sorted(filter(_is_shown, files))):
            if path.suffix.lower() not in SUFFIXES:
                others.append(path.as_posix())
            else:
                rows.append({"image": path.as_posix(), **({"label": path.parts[0]} if path.parts[1:] else {})})
    if not rows:
        raise InputError(f"{folder} is a folder without pictures. Give a file, or a subfolder of them for each class.")
    if others:
        say(f"{folder}: passed over {plural(len(others), 'file')} of other kinds ({listing(others, 3)}).")
    return from_objects(os.fspath(folder), "picture", lambda: enumerate(rows, 1))


def _parts(folder: Source) -> dict[str, str]:
    found = (path for path in sorted(Path(folder).expanduser().iterdir()) if path.is_dir() and _is_shown(path.name))
    named = {_PARTS.get(path.name.lower(), path.name.lower()): str(Path(folder, path.name)) for path in found}
    return splits_in(folder) or named


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")
