"""When a run saves by the clock, and whether its disk has room for what it will write."""

import shutil
import time
from pathlib import Path
from typing import NamedTuple, Self

from truestep.core.errors import InputError
from truestep.core.messages import byte_size, plural
from truestep.engine.engine import Engine
from truestep.models.quantized import logical_sizes
from truestep.runs.folder import RunFolder
from truestep.training.spec import RunSpec

_SECONDS_BETWEEN_SAVES = 15 * 60
_SHARE_FOR_SAVING = 0.02


class Space(NamedTuple):
    """The bytes that a run writes."""

    checkpoint: int
    model: int

    @classmethod
    def of(cls, spec: RunSpec, engine: Engine) -> Self:
        model = engine.outline() if engine.strategy.alters_model else engine.model
        products, trained = spec.products, sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        slots = 2 * ("betas" in engine.optimizer.defaults) + bool(engine.optimizer.defaults.get("momentum"))
        each = 0 if not products.has_model else 4 if products.save_dtype == "fp32" else 2
        merged = sum(logical_sizes(model).values()) * each
        return cls(4 * trained * (1 + slots), merged + 4 * trained * (products.lora is not None))

    def require(self, folder: RunFolder, kept: int, saves: int) -> None:
        """Refuse a run that will write `saves` checkpoints and keep `kept` of them, if its disk is too small.

        A checkpoint is whole before an older one goes. Those that the folder holds now will go in their turn.
        """
        kept = min(kept, saves)
        needed = max(min(kept + 1, saves) * self.checkpoint, kept * self.checkpoint + self.model)
        held = sum(path.stat().st_size for path in folder.checkpoints.folder.glob("step-*/*"))
        if needed > (free := shutil.disk_usage(folder.path).free + held):
            raise InputError(
                f"{folder.path} needs {byte_size(needed)} for {plural(kept, 'checkpoint')} and the model, and its "
                f"disk has {byte_size(free)}. Free some space, choose another --out, or write less: "
                "--keep-checkpoints 1, --select last, --save-dtype bf16 or --lora-rank 16."
            )


class SaveClock:
    """Asks for a checkpoint every quarter of an hour, or less often where that would take over 2% of the time."""

    def __init__(self, folder: Path, space: Space) -> None:
        self.folder, self.space = folder, space
        self._saved_at, self._spent = time.monotonic(), 0.0

    def is_due(self, spent: float) -> bool:
        """`spent` is the time for which saving has held this run up so far."""
        interval = max(_SECONDS_BETWEEN_SAVES, (spent - self._spent) / _SHARE_FOR_SAVING)
        # The check at the start has not counted on this checkpoint.
        return time.monotonic() - self._saved_at >= interval and shutil.disk_usage(self.folder).free > sum(self.space)

    def restart(self, spent: float) -> None:
        """Note that a save begins, or that the run does."""
        self._saved_at, self._spent = time.monotonic(), spent
