"""Local attention: through the model's own config where that can say it, and else through our attention function."""

from functools import partial
from typing import Any

from torch import nn

from truestep.core.errors import InputError
from truestep.core.messages import Note
from truestep.models.architectures import architecture_of, find_blocks, text_model
from truestep.models.conversion.trial import Attribute, agree, following, for_a_while, for_good, outputs_of
from truestep.models.packed.interface import GLOBAL_FIRST, WINDOW, implementation_for
from truestep.models.transforms import Stage, Transform

_SHORT = 3  # A window that the trial's few tokens feel.


def own_window(model: Any) -> int | None:
    """The window that truestep applies, since the stock class cannot."""
    return getattr(model.config, WINDOW, None)


def stock_window(config: Any) -> int | None:
    """The window of a stock config in which every layer has it."""
    every = set(getattr(config, "layer_types", None) or ()) <= {"sliding_attention"}
    return (config.sliding_window or None) if _declares_window(config) and every else None


def window_for(model: Any, window: int) -> Transform:
    """Make the transform that hides keys at this distance or more from every layer.

    A layer that has a narrower window keeps it.
    """
    if (present := stock_window(model.config)) is not None and present <= window:
        note = Note(f"Every layer of this model has a window of {present:,} already, and keeps it.")
        return Transform(Stage.WINDOW, lambda _: [note])
    attentions = [module for block in find_blocks(model) for module in block.modules() if hasattr(module, "is_causal")]

    def run(attributes: list[Attribute]) -> Any:
        return outputs_of(model, attentions, for_a_while(attributes))

    fits = text_model(model) is model and model._can_set_attn_implementation()
    full, short = run([]), run(_ours(model, _SHORT)) if fits else []
    if not short or agree(short, full) or not agree(run(_ours(model, 2**31)), full):
        raise InputError(
            f"--attention-window: this {model.config.model_type} model is not a text model whose attention truestep "
            "can replace. It converts BERT, RoBERTa, ELECTRA, DistilBERT, ModernBERT, GPT-2, Llama, Mistral, Qwen, "
            "Gemma and their kin. For this model, try --keep."
        )
    if _config_has_room(model, window) and agree(run(_stock(model, _SHORT)), short):
        return Transform(Stage.WINDOW, lambda model: for_good(_stock(model, window)))
    return Transform(Stage.WINDOW, partial(use_own_window, window=window))


def use_own_window(model: Any, window: int) -> None:
    for_good(_ours(model, window))
    model.base_model.register_forward_pre_hook(_refuse_other_attention)


def window_keys(config: Any) -> list[str]:
    """What `use_own_window` may have added to the config."""
    return [WINDOW, GLOBAL_FIRST, *([] if _declares_window(config) else ["sliding_window"])]


def _ours(model: Any, window: int) -> list[Attribute]:
    config, is_causal = model.config, _is_causal(model)
    changes = {WINDOW: window, GLOBAL_FIRST: not is_causal, "_attn_implementation_internal": implementation_for(model)}
    if is_causal and not _declares_window(config):
        changes["sliding_window"] = window  # With this, transformers' cache drops the keys that have left the window.
    return [Attribute(config, name, value) for name, value in changes.items()]


def _stock(model: Any, window: int) -> list[Attribute]:
    config = model.config
    usual = {
        "sliding_window": window,
        "use_sliding_window": True,
        "layer_types": ["sliding_attention"] * config.num_hidden_layers,
    }
    return following(model, {name: value for name, value in usual.items() if hasattr(type(config), name)})


def _config_has_room(model: Any, window: int) -> bool:
    """A config holds one window, and has no global token."""
    config = model.config
    if not (_is_causal(model) and _declares_window(config)):
        return False
    kinds = set(getattr(config, "layer_types", None) or ())
    has_narrower = "sliding_attention" in kinds and config.sliding_window < window
    return kinds <= {"full_attention", "sliding_attention"} and not has_narrower


def _declares_window(config: Any) -> bool:
    return hasattr(type(config), "sliding_window")


def _is_causal(model: Any) -> bool:
    return architecture_of(model).pooling == "last"


def _refuse_other_attention(body: nn.Module, inputs: Any) -> None:
    config: Any = body.config
    if not config._attn_implementation.startswith("truestep"):
        raise InputError(
            f'"{config._attn_implementation}" attention would ignore this model\'s window. '
            'Call set_attn_implementation("truestep_sdpa").'
        )
