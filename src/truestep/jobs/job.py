"""A training job's first stage: what the user gave, checked against the run folder, and the model's files."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from truestep.core.errors import InputError
from truestep.core.yaml_file import read_mapping
from truestep.data.tokens.picture_processor import MAX_IMAGE_SIZE
from truestep.jobs.saved_settings import with_defaults
from truestep.jobs.settings import JobSettings
from truestep.models.loading import Pretrained
from truestep.models.saving import companion_files
from truestep.models.sources import reading
from truestep.parallel.join import join
from truestep.runs.folder import RunFolder
from truestep.runs.migrate import Migration
from truestep.tasks.table import row_tasks

Kind = TypeVar("Kind", bound=JobSettings, covariant=True)


@dataclass(frozen=True)
class Job(Generic[Kind]):
    given: Kind
    pretrained: Pretrained
    migration: Migration
    started: float  # By `time.perf_counter`.


def open_job(given: Kind) -> Job[Kind]:  # type: ignore[misc]
    """Refuse what can be refused before the data and the weights are read."""
    started, world = time.perf_counter(), join(given)
    out = world.on_main(lambda: given.out or (_default_folder(given) if given.resume else None))
    migration = world.on_main(lambda: Migration.of(out, given.resume, bool(getattr(given, "eval", None))))
    if migration.settings:
        given = with_defaults(given, migration.settings | {"out": out})
    if given.out is not None:
        world.on_main(lambda: RunFolder(given.out or "").admit(given))
        path = Path(given.out).expanduser().resolve()
        for source in filter(None, (given.model, given.teacher)):
            if Path(source).expanduser().resolve() in (path, (path / "model").resolve(), path / "adapter"):
                raise InputError(f"this run would replace {source}, which it starts from. Choose another --out.")
    pretrained = Pretrained(given.model, getattr(given, "chat_template", None))
    pretrained.quantize, pretrained.is_sharded = given.quantize, given.splits_weights
    if (longest := getattr(given, "max_image_size", None)) and not pretrained.sees_only_pictures:
        pretrained.tokenizer.init_kwargs[MAX_IMAGE_SIZE] = longest
    with reading(pretrained.name, "tokenizer"):
        companion_files(pretrained.tokenizer)  # They are fetched now, and not when the run ends.
    return Job(given, pretrained, migration, started)


def _default_folder(settings: JobSettings) -> str | None:
    """Find the run on these files among the default folders, whose names have a task that is not inferred yet."""
    given = getattr(settings, "task", None)
    for out in map(settings.default_out, [given] if given else row_tasks()):
        config = Path(out, "config.yaml")
        if config.is_file() and read_mapping(config).get("train") == settings.to_dict()["train"]:
            return out
    return None
