"""What `finetune` derives from the data and the model, where it is not given. docs/small-files.md has the evidence."""

from typing import Any

from truestep.core.errors import InputError
from truestep.core.messages import say
from truestep.core.settings import flag
from truestep.jobs.fit import complete
from truestep.jobs.head import against_mean, against_probe
from truestep.jobs.prepared import Prepared, columns_of
from truestep.jobs.settings import FinetuneSettings
from truestep.models.averaging import averaging_block
from truestep.parallel.join import join
from truestep.runs.migrate import recorded_in
from truestep.tasks.parts.schedule import Given
from truestep.tasks.settings import TaskSettings

_ENOUGH_ROWS_PER_OUTPUT = 1000  # For a head that starts at random.
_ENOUGH_HELD_OUT = 200  # To tell a better epoch from a luckier one.


def complete_settings(given: FinetuneSettings, prepared: Prepared, **fixed: Any) -> FinetuneSettings:
    chosen = join(given).on_main(lambda: choose_defaults(given, prepared))
    return complete(given, prepared, **columns_of(prepared) | chosen | fixed)


def choose_defaults(given: FinetuneSettings, prepared: Prepared) -> dict[str, Any]:
    """Choose a value for each setting that is open. A run that is resumed keeps those it began with."""
    task, config = prepared.task, prepared.loaded.model.config.get_text_config()
    for name in TaskSettings.names():
        if not (given.is_open(name) or name in task.defaults):
            raise InputError(f"{flag(name)} has no effect, since this task is {task.name}. Leave it out.")
    fixed = Given(given.epochs, given.steps, given.batch_size, given.lora_rank)
    schedule = task.schedule.choose(fixed, len(prepared.data.train), config)
    own = {name: value(task.schema) if callable(value) else value for name, value in task.defaults.items()}
    found = {**_head(given, prepared), **schedule, "select": _selection(given, prepared), **own}
    if not prepared.data.evals:
        found.pop("eval_every", None)
    if given.steps is not None:
        del found["epochs"]
    recorded = recorded_in(given.folder(task.name)) if given.resume else {}
    chosen = {name: recorded.get(name, value) for name, value in found.items() if given.is_open(name)}
    if not recorded:
        _announce(chosen)
    return chosen


def _head(given: FinetuneSettings, prepared: Prepared) -> dict[str, Any]:
    task, head_init = prepared.task, given.head_init
    if head_init == "auto":
        few_rows = len(prepared.data.train) < _ENOUGH_ROWS_PER_OUTPUT * len(task.head.output_names)
        head_init = (
            "probe" if (few_rows or task.schedule.always_probes) and against_probe(prepared) is None else "random"
        )
    # For a pair, the first token does better: that is where pretraining compares two texts.
    gains = head_init == "probe" and len(task.schema.text) == 1 and against_mean(given, prepared) is None
    averages = task.head.pooled and averaging_block(prepared.loaded.model) is not None
    return {"head_init": head_init, "pooling": "mean" if gains or averages else "stock"}


def _selection(given: FinetuneSettings, prepared: Prepared) -> str:
    by_loss = "perplexity" in prepared.task.scorer.names  # A few rows have many targets.
    wants_best = given.eval or given.glue or given.metric or given.patience or by_loss
    noisy = any(len(held_out) < _ENOUGH_HELD_OUT for held_out in prepared.data.evals.values())
    # Until thresholds are tuned, at the end, the scores say more about the thresholds than about the epoch.
    is_untuned = bool(prepared.task.thresholds) and bool(prepared.data.evals)
    return "last" if (noisy or is_untuned) and not wants_best else "best"


def _announce(chosen: dict[str, Any]) -> None:
    """Print the numbers always, and a choice where it is not the plain one."""
    shown = {name: value for name, value in chosen.items() if value not in ("random", "stock", "best", None)}
    flags = [f"{flag(name)} {value if isinstance(value, str) else format(value, 'g')}" for name, value in shown.items()]
    if flags:
        say(f"Derived from the data and the model: {' '.join(flags)}")
    if "select" in shown:
        say("The held-out rows can score the model, but not pick its epoch. --holdout 0 trains on them too.")
