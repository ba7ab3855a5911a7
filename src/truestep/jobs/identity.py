"""Whether a job may use its folder, and the digests by which a resume recognises its inputs."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from truestep.core.errors import InputError
from truestep.core.examples import Examples
from truestep.core.messages import warn
from truestep.core.yaml_file import read_mapping
from truestep.jobs.saved_settings import with_defaults
from truestep.jobs.settings import JobSettings
from truestep.parallel.join import join
from truestep.runs.folder import RunFolder
from truestep.runs.migrate import earlier_defaults, recorded_data
from truestep.tasks.table import row_tasks
from truestep.tasks.task import Task
from truestep.training.fingerprint import frozen_checksum, text_checksum

Job = TypeVar("Job", bound=JobSettings)


def resumed(settings: Job) -> Job:
    """Give a run that an earlier release began the defaults that it had."""
    if not settings.resume:
        return settings

    def find() -> dict[str, Any]:
        out = settings.out or _default_folder(settings)
        defaults = earlier_defaults(out) if out else {}
        return defaults and defaults | {"out": out}

    return with_defaults(settings, join(settings).on_main(find))


def began_earlier(settings: JobSettings) -> bool:
    return settings.out is not None and RunFolder(settings.out).began_earlier(settings)


def _default_folder(settings: JobSettings) -> str | None:
    """Find the run on these files among the default folders, whose names have a task that is not inferred yet."""
    given = getattr(settings, "task", None)
    for out in map(settings.default_out, [given] if given else row_tasks()):
        config = Path(out, "config.yaml")
        if config.is_file() and read_mapping(config).get("train") == settings.to_dict()["train"]:
            return out
    return None


def admit(settings: JobSettings) -> None:
    """Refuse what can be refused before the data and the model are read."""
    world = join(settings)
    if settings.out is not None:
        world.on_main(lambda: RunFolder(settings.out or "").admit(settings))
        out = Path(settings.out).expanduser().resolve()
        for source in filter(None, (settings.model, settings.teacher)):
            if Path(source).expanduser().resolve() in (out, (out / "model").resolve()):
                raise InputError(f"this run would replace {source}, which it starts from. Choose another --out.")


def contents(
    settings: JobSettings,
    model: Any,
    task: Task,
    train: Examples,
    evals: Mapping[str, Examples],
    test: Examples | None,
    differences: Collection[str] = (),
) -> dict[str, str]:
    digests = {
        "training data": train.fingerprint,
        "evaluation data": " ".join(examples.fingerprint for examples in evals.values()),
        "test data": "" if test is None else test.fingerprint,
        "labels": text_checksum(task.schema.labels),
    }
    # The first release knew the model by these, and not by its files. Reading them would bring all into memory.
    if RunFolder(settings.out or "").revision(settings) == 0:
        digests["model's frozen weights"] = frozen_checksum(model)
    if differences and began_earlier(settings):
        warn(
            "an earlier release began this run, which goes on from its checkpoint with the rows as they are read "
            f"today: {'; '.join(sorted(differences))}."
        )
        digests |= recorded_data(settings.out or "")
    return digests
