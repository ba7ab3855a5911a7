"""How a model is made smaller: its attention's heads and window, and how much of which layers is kept."""

from collections.abc import Mapping
from typing import Any, Literal

from truestep.core.attention import attention_name
from truestep.core.errors import InputError
from truestep.core.settings import Settings, setting

DEFAULT_KEEP = 0.25
CONVERSIONS = ("kv_heads", "attention_window")


class CompressionSettings(Settings, title="compression"):
    keep: float | None = setting(
        None,
        "The fraction of the targeted block matrices' weights to keep: 0.25 if neither this nor another conversion "
        "is given.",
        above=0,
        at_most=1,
    )
    kv_heads: int | None = setting(
        None, "Share keys and values among heads, leaving this many: 1 for multi-query attention.", at_least=1
    )
    attention_window: int | None = setting(
        None, "Hide keys this many tokens away or more. An encoder's first token stays global.", at_least=2
    )
    decomposition: Literal["svd", "whitened", "two-sided"] = setting(
        "two-sided",
        "What the factors preserve: the weights (svd), each layer's outputs (whitened) or the loss.",
        needs=("keep",),
    )
    targets: Literal["all", "attention", "mlp"] = setting("all", "Which matrices to factorize.", needs=("keep",))
    calibration_tokens: int = setting(
        16384,
        "How many tokens of training data to measure the layers on.",
        at_least=1,
        needs=("decomposition", "whitened", "two-sided"),
    )

    @property
    def kept(self) -> float | None:
        """`keep` with its default filled in; None if nothing is to be factorized."""
        return self.keep or (DEFAULT_KEEP if self._factorizes(vars(self)) else None)

    @property
    def attention(self) -> str:
        """The name of what these settings make of a model's attention."""
        return attention_name(self.kv_heads, self.attention_window, low_rank=(self.kept or 1) < 1)

    @classmethod
    def acts(cls, name: str, values: Mapping[str, Any]) -> bool:
        if name in ("decomposition", "targets"):
            return cls._factorizes(values)
        if name == "calibration_tokens":
            shares_heads = cls.typed("kv_heads", values.get("kv_heads")) is not None
            return shares_heads or (cls._factorizes(values) and super().acts(name, values))
        return super().acts(name, values)

    @classmethod
    def _factorizes(cls, values: Mapping[str, Any]) -> bool:
        keep, *conversions = (cls.typed(name, values.get(name)) for name in ("keep", *CONVERSIONS))
        return keep is not None or not any(conversions)

    def _refuse_if_idle(self, name: str, values: Mapping[str, Any]) -> None:
        if name == "calibration_tokens" and not (self.kv_heads or self.kept):
            raise InputError("--calibration-tokens has no effect without --keep or --kv-heads.")
        super()._refuse_if_idle(name, values)
