"""Fine-tune, compress and pretrain transformers, with the exact whole-batch update on any hardware layout.

The names in `__all__` are public. Everything else, the subpackages included, is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truestep.core.callbacks import Callback
    from truestep.core.errors import InputError, RunError
    from truestep.jobs.launch import compress, finetune, pretrain
    from truestep.jobs.predictor import load
    from truestep.lowrank.factorize import factorize
    from truestep.runs.curves import plot_training_curves
    from truestep.runs.history import save_training_history
    from truestep.training.benchmark import benchmark_model
    from truestep.training.engine import Engine
    from truestep.training.factors import clip_grad_norm_factorized
    from truestep.training.finetuner import Finetuner, PreTrainer
    from truestep.training.functions import compute_metrics, evaluate_model, train_model
    from truestep.training.trainer import Trainer

# Each name is imported when it is first used, so that the command line starts without torch.
_HOMES = {
    "core.callbacks": ["Callback"],
    "core.errors": ["InputError", "RunError"],
    "jobs.launch": ["compress", "finetune", "pretrain"],
    "jobs.predictor": ["load"],
    "lowrank.factorize": ["factorize"],
    "runs.curves": ["plot_training_curves"],
    "runs.history": ["save_training_history"],
    "training.benchmark": ["benchmark_model"],
    "training.engine": ["Engine"],
    "training.factors": ["clip_grad_norm_factorized"],
    "training.finetuner": ["Finetuner", "PreTrainer"],
    "training.functions": ["compute_metrics", "evaluate_model", "train_model"],
    "training.trainer": ["Trainer"],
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
