"""What a run evaluates, saves and reports. These settings may change when it is resumed."""

from typing import Literal

from truestep.core.errors import InputError
from truestep.core.settings import Settings, setting


class RunSettings(Settings, title="run"):
    out: str | None = setting(None, "The run folder. Else named from the model, task and seed.", metavar="DIR")
    eval_every: int | None = setting(None, "Steps between evaluations; each epoch if not given.", at_least=1)
    save_every: int | None = setting(None, "Steps between checkpoints; else each epoch and 15 minutes.", at_least=1)
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints stay, beside the best.", at_least=1)
    metric: str | None = setting(None, "The metric that picks the best model. The task's own if not given.")
    patience: int | None = setting(None, "Stop after this many evaluations without a new best.", at_least=1)
    select: Literal["best", "last"] = setting("best", "Which weights become the run's model.")
    stop_after: int | None = setting(None, "Save and stop here, on the same schedule.", at_least=1, metavar="STEP")
    resume: bool = setting(False, "Continue the run in --out, or start it if there is none.")
    overwrite: bool = setting(False, "Replace the run in --out. Only files that truestep wrote are removed.")
    track: tuple[Literal["tensorboard", "mlflow", "wandb"], ...] = setting((), "Also send the metrics to these.")

    def check(self) -> None:
        if self.resume and self.overwrite:
            raise InputError("--resume keeps the run and --overwrite replaces it; give one of them.")
