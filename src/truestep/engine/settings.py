"""How a gradient becomes an update."""

import math
from typing import Any, Literal

from truestep.core.errors import InputError
from truestep.core.settings import Settings, setting
from truestep.parallel.settings import HardwareSettings

_ADAM = ("optimizer", "adamw", "muon")


class OptimizerSettings(Settings, title="optimizer"):
    lr: float | None = setting(None, "The peak learning rate: 5e-5 if not given, 2e-4 with LoRA.", at_least=0)
    optimizer: Literal["adamw", "muon", "sgd"] = setting(
        "adamw", "Muon takes the blocks' matrices, and leaves the rest to AdamW. SGD has no momentum."
    )
    adam_betas: tuple[float, ...] = setting((0.9, 0.999), "AdamW's two decay rates.", needs=_ADAM)
    adam_eps: float = setting(1e-8, "What AdamW adds to its denominator.", above=0, needs=_ADAM)
    weight_decay: float = setting(0.01, "Weight decay, on all but biases and norms.", at_least=0)
    schedule: Literal["linear", "cosine", "constant"] = setting("linear", "How the rate falls after the warm-up.")
    warmup: float = setting(0.1, "The warm-up: below 1 a fraction of the run, else a number of steps.", at_least=0)

    def check(self) -> None:
        if self.optimizer == "muon" and getattr(self, "strategy", None) == "deepspeed":
            raise InputError("Muon needs whole matrices, and DeepSpeed joins all into one. Use --strategy fsdp.")
        if self.warmup > 1 and not self.warmup.is_integer():
            raise InputError(f"--warmup must be a fraction below 1 or a whole number of steps; got {self.warmup:g}.")
        if len(self.adam_betas) != 2 or not all(0 <= beta < 1 for beta in self.adam_betas):
            given = " ".join(f"{beta:g}" for beta in self.adam_betas) or "none"
            raise InputError(f"--adam-betas takes two numbers, at least 0 and below 1, as in 0.9 0.95; got {given}.")


def _group_limit(group: str) -> Any:
    return setting(None, f"The limit for {group}; --clip-limit if not given.", above=0, needs=("clip", "factorized"))


class ClipSettings(Settings, title="clipping"):
    clip: Literal["norm", "value", "factorized", "none"] = setting("norm", "How the gradient is clipped.")
    clip_limit: float = setting(1.0, "The top norm or value.", above=0, needs=("clip", "norm", "value", "factorized"))
    clip_norm_type: float = setting(
        2.0, "The p of the norm, or inf.", above=0, at_most=math.inf, needs=("clip", "norm", "factorized")
    )
    clip_u: float | None = _group_limit("the U factors")
    clip_v: float | None = _group_limit("the V factors")
    clip_dense: float | None = _group_limit("all other weights")


_SCALED = ("precision", "fp16", "O1", "O2", "auto")


class PrecisionSettings(Settings, title="precision"):
    precision: Literal["auto", "fp32", "bf16", "fp16", "O1", "O2"] = setting(
        "auto",
        "auto is bf16 on a GPU that has it, fp16 on other CUDA GPUs, else fp32. "
        "O1 is fp16 autocast; O2 is fp16 weights with fp32 masters.",
    )
    loss_scale: float = setting(2.0**16, "The first loss scale under fp16.", above=0, needs=_SCALED)
    loss_scale_growth: float = setting(2.0, "The factor by which it grows.", at_least=1, needs=_SCALED)
    loss_scale_backoff: float = setting(0.5, "The factor after an overflow.", above=0, below=1, needs=_SCALED)
    loss_scale_interval: int = setting(2000, "Updates without overflow before it grows.", at_least=1, needs=_SCALED)
    loss_scale_min: float = setting(1.0, "Its lower bound.", above=0, needs=_SCALED)
    loss_scale_max: float = setting(2.0**32, "Its upper bound.", above=0, needs=_SCALED)
    loss_scale_per_loss: bool = setting(False, "Give each loss its own scale and backward pass.", needs=_SCALED)
    fp32_outputs: bool = setting(False, "Cast the model's outputs to fp32 before your loss function sees them.")

    def check(self) -> None:
        if not self.loss_scale_min <= self.loss_scale <= self.loss_scale_max:
            raise InputError("--loss-scale must lie between --loss-scale-min and --loss-scale-max.")


class EngineSettings(ClipSettings, HardwareSettings, PrecisionSettings):
    """What one update needs."""
