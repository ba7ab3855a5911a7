"""The files that a folder or a pattern stands for, in the same order on every machine."""

import glob
import os
import re
from pathlib import Path

from truestep.core.errors import InputError
from truestep.core.messages import plural, say
from truestep.core.settings import Source
from truestep.readers.formats.cells import listing
from truestep.readers.formats.files import suffix_of
from truestep.readers.formats.hub import is_on_hub
from truestep.readers.formats.picture_folders import is_folder
from truestep.readers.formats.pictures import SUFFIXES

TABLES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".xlsx")
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SCORED = "test|testing|dev|val|valid|validation|eval|evaluation|h[eo]ld.?out"
_FOR_SCORING = re.compile(rf"(?<![a-z])({_SCORED})(sets?|data|s)?(?![a-z])")


def is_path(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and not is_on_hub(source)


def matching(source: str | os.PathLike[str]) -> list[Path] | None:
    """List the files that a pattern matches, or return None if the source is no pattern."""
    if os.path.lexists(Path(source).expanduser()) or not any(sign in os.fspath(source) for sign in "*?["):
        return None
    if not (files := files_of(source)):
        raise InputError(f"{source}: no such file, and none matches it as a pattern.")
    say(f"{source}: reading {plural(len(files), 'file')}.")
    return files


def files_of(source: str | os.PathLike[str]) -> list[Path]:
    """List a file, all files below a folder, or those that a pattern matches."""
    if os.path.exists(path := os.path.expanduser(source)):  # noqa: PTH110, PTH111 (Path raises on a name that is too long)
        return files_below(path)[0] if is_folder(path) else [Path(path)]
    return sorted(Path(one) for one in glob.glob(path, recursive=True) if not is_folder(one))  # noqa: PTH207


def files_below(folder: str | os.PathLike[str]) -> tuple[list[Path], int]:
    """List the files below a folder but the hidden ones, and count those."""
    root = Path(folder).expanduser()
    files = [path for path in sorted(root.rglob("*")) if not path.is_dir()]
    visible = [path for path in files if not any(part.startswith(".") for part in path.relative_to(root).parts)]
    return visible, len(files) - len(visible)


def shards_of(source: Source) -> list[Source]:
    """Expand a pattern, or a folder of tables. Any other source, such as a folder of pictures, stands for itself."""
    if not is_path(source):
        return [source]
    if not is_folder(source):
        return list(matching(source) or [source])
    files = files_below(source)[0]
    tables = [path for path in files if suffix_of(path) in TABLES and path.name not in _DESCRIPTIONS]
    if not tables or any(path.suffix.lower() in SUFFIXES for path in files):
        return [source]
    names = [path.relative_to(Path(source).expanduser()).as_posix() for path in tables]
    if 0 < len(scored := [name for name in names if _FOR_SCORING.search(name.lower())]) < len(names):
        raise InputError(
            f"{source} also holds {listing(scored, 3)}, which may be meant for scoring. Name the files to read, or "
            f"give a pattern such as '{Path(source, 'train*')}'."
        )
    others = sorted(path.name for path in {*files} - {*tables})
    passed = f", and passing over {listing(others, 3)}" if others else ""
    say(f"{source}: reading {plural(len(tables), 'file')}{passed}.")
    return list(tables)
