"""How much to keep, of which layers, and by which decomposition."""

from dataclasses import dataclass
from typing import Literal

from truestep.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class CompressionSettings(Settings):
    title = "compression"

    keep: float = setting(0.25, "The fraction of the targeted block matrices' weights to keep.", above=0, at_most=1)
    decomposition: Literal["svd", "whitened", "two-sided"] = setting(
        "two-sided", "What the factors preserve: the weights (svd), each layer's outputs (whitened) or the loss."
    )
    targets: Literal["all", "attention", "mlp"] = setting("all", "Which of the blocks' matrices to factorize.")
    calibration_tokens: int = setting(
        16384,
        "How many tokens of training data to measure the layers on.",
        at_least=1,
        needs=("decomposition", "whitened", "two-sided"),
    )
