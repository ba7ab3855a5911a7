"""Which model to start from, and which part of it trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from truestep.core.errors import InputError
from truestep.core.settings import Settings, setting

ALLOWS_PICKLE = ContextVar("allows_pickle", default=False)


@contextmanager
def pickles_allowed(allowed: bool) -> Iterator[None]:
    """The user's consent, for every model that one command or call opens: its teacher, too."""
    earlier = ALLOWS_PICKLE.set(allowed)
    try:
        yield
    finally:
        ALLOWS_PICKLE.reset(earlier)


class ModelSettings(Settings, title="model"):
    model: str = setting("", "A model's name on the Hugging Face hub, or its folder.", metavar="MODEL")
    allow_pickle: bool = setting(
        False, "Read pytorch_model.bin, with PyTorch's weights-only loader, where a model has no safetensors."
    )

    def check(self) -> None:
        if not self.model:
            raise InputError("--model is missing. Give a folder, or a name such as distilbert/distilbert-base-uncased.")


class LoraSettings(Settings, title="methods"):
    lora_rank: int | None = setting(None, "Train only LoRA adapters, of this rank.", at_least=1, at_most=2**16)
    lora_alpha: float | None = setting(None, "LoRA's alpha; else twice the rank.", above=0, needs=("lora_rank",))
    lora_targets: tuple[str, ...] = setting(
        (),
        "The layers to adapt; all linear ones in the blocks if not given. Embeddings named here train in full.",
        metavar="NAME",
        needs=("lora_rank",),
    )


class StorageSettings(Settings, title="model"):
    quantize: Literal["nf4"] | None = setting(None, "Hold the frozen layers in 4 bits: QLoRA.")
    save_dtype: Literal["fp32", "bf16", "fp16"] = setting(
        "fp32", "The type of the saved weights. A half type rounds small changes away."
    )
    no_merge: bool = setting(False, "Save the adapter alone, and no merged model.", needs=("lora_rank",))

    def check(self) -> None:
        if self.quantize and getattr(self, "lora_rank", None) is None:
            raise InputError("--quantize freezes the weights, since 4 bits cannot be trained. Add --lora-rank 16.")
        if self.no_merge and self.save_dtype != "fp32":
            raise InputError("--save-dtype is the type of the merged model, and --no-merge saves none. Leave one out.")


class GenerationSettings(Settings, title="generation"):
    max_new_tokens: int | None = setting(
        None, "The most tokens to generate: 512 if not given, or an encoder-decoder's own limit.", at_least=1
    )
    beams: int | None = setting(
        None, "Search with this many beams: 1 if not given, or an encoder-decoder's own number.", at_least=1, at_most=64
    )
    temperature: float = setting(0.0, "Above 0, sample at this temperature.", at_least=0, at_most=100)
    top_p: float = setting(
        1.0, "Sample from the likeliest tokens that add up to this share.", above=0, at_most=1, needs=("temperature",)
    )
    seed: int = setting(0, "Decides the samples.", at_least=0, needs=("temperature",))

    def check(self) -> None:
        if self.temperature and (self.beams or 1) > 1:
            raise InputError("--beams searches for the likeliest text, and --temperature samples one. Give only one.")
