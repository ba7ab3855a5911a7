"""Where the cache holds a job's tokenised rows: a key of all that they follow from."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from truestep.core.cache import EXAMPLES, cache_folder
from truestep.core.errors import InputError
from truestep.core.settings import Source, sources_in
from truestep.data.settings import DataSettings
from truestep.jobs.job import Job
from truestep.jobs.seen import inherited
from truestep.models.loading import Pretrained
from truestep.readers.formats.files import COMPRESSED, suffix_of
from truestep.readers.formats.picture_folders import is_folder
from truestep.readers.formats.shards import TABLES, files_of, is_path
from truestep.readers.qrels import files_of_texts
from truestep.tasks.table import TaskColumns, trained_for

LARGE = 2**25  # Bytes of training files. Smaller ones are read again each time, and leave nothing behind.
_UNPACKED = 4  # How much larger a compressed file's text is, roughly.
_SOURCES = ("train", "eval", "test")
_SETTINGS = sorted(
    {*DataSettings.names(), *TaskColumns.names(), "seed", "max_image_size"} - {*_SOURCES, "corpus", "chat_template"}
)
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "numpy", "chardet", "clevercsv")


@dataclass(frozen=True)
class Entry:
    """Its folder is named for the inputs and the settings given. It also serves those that a run makes of them."""

    inputs: str
    settings: str
    stamps: dict[Path, tuple[int, int]]  # The files' sizes and times when they were digested.

    @property
    def folder(self) -> Path:
        return cache_folder() / EXAMPLES / f"{self.inputs}-{self.settings}"

    def find(self) -> Path | None:
        others = (mark.parent for mark in self.folder.parent.glob(f"{self.inputs}-*/serves-{self.settings}"))
        return self.folder if self.folder.exists() else next((one for one in others if not one.suffix), None)

    def finish(self, draft: Path, completed: Any) -> None:
        """Let a resumed run, which has the `completed` settings, find the entry too."""
        if changed := [path for path, stamp in self.stamps.items() if _stamp(path) != stamp]:
            raise InputError(f"{changed[0]} changed while it was read. Run the command again once it is complete.")
        (draft / f"serves-{_settings_digest(completed)}").touch()


def entry_for(job: Job[Any]) -> Entry | None:
    """Work out the entry for a job's files, if they are large."""
    given = job.given
    known = trained_for(job.pretrained)
    files = partial(_files, label=known.label if known else None)
    sources = {name: sources_in(getattr(given, name) or ()) for name in _SOURCES}
    if sum(map(_text_size, (path for one in sources["train"] for path in files(one)))) < LARGE:
        return None
    sources["texts"] = files_of_texts([one for own in sources.values() for one in own], given.corpus)
    everything = [source for own in sources.values() for source in own if not _is_nothing(source)]
    stamps = {path: _stamp(path) for source in everything for path in files(source)}
    # What rows in memory, a hub or a user's function give cannot be known beforehand, so nothing is used again.
    if given.map or job.migration.manifest or not all(map(is_path, everything)):
        return Entry(secrets.token_hex(12), _settings_digest(given), stamps)
    contents = {name: [_contents(files(one)) for one in own] for name, own in sources.items()}
    names = [Path(source).name for source in everything]  # Evaluation sets and languages are named for their files.
    seen, teacher = inherited(given), given.teacher and Pretrained(given.teacher).max_length(None)
    model = [*_of_model(job.pretrained), seen.trained.tobytes(), seen.held.tobytes(), teacher]
    return Entry(_digest(contents, names, model, *_code()), _settings_digest(given), stamps)


def _is_nothing(source: Source) -> bool:
    return isinstance(source, tuple) and not source


def _files(source: Source, label: str | None) -> list[Path]:
    """List the files that reading a source may open. Beside bare lines may be those in a model's `label` language."""
    files = [path for path in files_of(source) if path.is_file()] if is_path(source) else []
    if is_folder(source):
        return [path for path in files if suffix_of(path) in TABLES]
    if len(files) == 1 and suffix_of(files[0]) not in TABLES:
        beside = (path for path in sorted(files[0].parent.iterdir()) if f".{label}." in f".{path.name}.")
        return [*files, *filter(Path.is_file, beside)]
    return files


def _contents(files: list[Path]) -> list[tuple[tuple[str, ...], str]]:
    """Digest files with the folders below their common one, which tell a training part from the others."""
    depth = len(Path(os.path.commonpath([path.absolute().parent for path in files] or [Path()])).parts)
    return [(path.absolute().parts[depth - 1 :], _content(path)[1]) for path in files]


def _text_size(path: Path) -> int:
    return path.stat().st_size * (_UNPACKED if path.suffix in (*COMPRESSED, ".parquet") else 1)


def _stamp(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_size, status.st_mtime_ns


def _content(path: Path) -> tuple[str, str]:
    with path.open("rb") as file:
        return path.name, hashlib.file_digest(file, "sha256").hexdigest()


def _of_model(pretrained: Pretrained) -> Iterator[Any]:
    tokenizer = pretrained.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    yield (
        backend.to_str()
        if backend
        else sorted(tokenizer.get_vocab().items())
        if hasattr(tokenizer, "get_vocab")
        else None
    )
    yield type(tokenizer).__name__
    names = ("chat_template", "special_tokens_map", "model_max_length", "truncation_side", "src_lang", "tgt_lang")
    yield [getattr(tokenizer, name, None) for name in names]
    yield pretrained.config.to_json_string(), pretrained.max_length(None), trained_for(pretrained)
    # A search model's prompts and a translator's languages are in other files.
    yield [_content(path) for path in sorted(Path(pretrained.name).glob("*.json")) if path.stat().st_size < 2**20]
    yield None if Path(pretrained.name).is_dir() else pretrained.name


def _code() -> Iterator[Any]:
    yield [version(name) for name in _LIBRARIES]
    root = Path(__file__).parents[1]
    yield [
        _content(path)
        for part in ("core", "data", "jobs", "readers", "tasks")
        for path in sorted((root / part).rglob("*.py"))
    ]


def _settings_digest(settings: Any) -> str:
    return _digest([getattr(settings, name, None) for name in _SETTINGS])


def _digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
