"""Fine-tune, compress and pretrain transformers, with the exact whole-batch update on any hardware layout.

The names in `__all__` are public. Everything else, the subpackages included, is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truestep.api.benchmark import benchmark_model
    from truestep.api.finetuner import Finetuner, PreTrainer
    from truestep.api.functions import compute_metrics, evaluate_model, train_model
    from truestep.api.trainer import Trainer
    from truestep.core.callbacks import Callback
    from truestep.core.errors import InputError, RunError
    from truestep.engine.engine import Engine
    from truestep.engine.factors import clip_grad_norm_factorized
    from truestep.jobs.launch import compress, finetune, pretrain
    from truestep.lowrank.factorize import factorize
    from truestep.runs.reports.curves import plot_training_curves
    from truestep.runs.reports.history import save_training_history
    from truestep.serving.predictor import load
    from truestep.serving.scoring import evaluate

# Each name is imported when it is first used, so that the command line starts without torch.
_HOMES = {
    "core.callbacks": ["Callback"],
    "core.errors": ["InputError", "RunError"],
    "jobs.launch": ["compress", "finetune", "pretrain"],
    "serving.predictor": ["load"],
    "serving.scoring": ["evaluate"],
    "lowrank.factorize": ["factorize"],
    "runs.reports.curves": ["plot_training_curves"],
    "runs.reports.history": ["save_training_history"],
    "api.benchmark": ["benchmark_model"],
    "engine.engine": ["Engine"],
    "engine.factors": ["clip_grad_norm_factorized"],
    "api.finetuner": ["Finetuner", "PreTrainer"],
    "api.functions": ["compute_metrics", "evaluate_model", "train_model"],
    "api.trainer": ["Trainer"],
}

__all__ = [
    "Callback",
    "Engine",
    "Finetuner",
    "InputError",
    "PreTrainer",
    "RunError",
    "Trainer",
    "benchmark_model",
    "clip_grad_norm_factorized",
    "compress",
    "compute_metrics",
    "evaluate",
    "evaluate_model",
    "factorize",
    "finetune",
    "load",
    "plot_training_curves",
    "pretrain",
    "save_training_history",
    "train_model",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
