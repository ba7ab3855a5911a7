"""A model's vision tower and the connector behind it: which modules they are, what trains, and how they run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from truestep.core.messages import Note
from truestep.core.patching import assigned, in_mode
from truestep.models.architectures import text_model
from truestep.models.call import current


def vision_tower(model: Any) -> nn.Module | None:
    config = getattr(getattr(model, "config", None), "vision_config", None)
    towers = (module for module in model.modules() if config is not None and getattr(module, "config", None) is config)
    return next(towers, None) if text_model(model) is not model else None


def connectors(model: Any) -> list[nn.Module]:
    """List what turns the tower's outputs into the language model's inputs. Qwen has that within its tower."""
    tower, parts = vision_tower(model), model.base_model.named_children()
    beside = [one for name, one in parts if one not in (tower, text_model(model)) and "audio" not in name]
    within = [one for name, one in tower.named_children() if "merger" in name] if tower else []
    return [module for module in (*beside, *within) if any(True for _ in module.parameters())]


def own_weights(model: Any) -> set[nn.Parameter]:
    """Collect the tower's weights, without the connector's."""
    tower = vision_tower(model)
    return set(tower.parameters() if tower else ()).difference(*(one.parameters() for one in connectors(model)))


def freeze_towers(model: Any, weights: Sequence[nn.Parameter], seeing: str | None) -> list[Note]:
    """Freeze these weights beside the language model, except as far as it is to learn `seeing`."""
    training = {weight for one in connectors(model) for weight in one.parameters()} if seeing else set()
    training |= own_weights(model) if seeing == "tower" else set()
    for weight in weights:
        weight.requires_grad_(weight in training)
    if seeing:
        return [Note("The vision tower is frozen (--train-vision).")] * (seeing != "tower")
    return [Note(f"Training the text part. The other {len(weights):,} tensors are frozen, and saved as they are.")]


def run_tower(tower: nn.Module, own: list[nn.Parameter], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the tower without dropout, so that a picture has the same features for every row.

    One that trains runs again in the backward pass. It has far more tokens than the micro-batch is sized for.
    """
    run = partial(_plainly, tower, stock)
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in own):
        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
    return run(*args, **kwargs)


def _plainly(tower: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with assigned(current, "call", None), in_mode(tower, training=False):
        return stock(*args, **kwargs)


def with_contiguous_states(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a tower's first block. Patches come transposed, which the sums would pass on and each norm would copy."""
    return stock(*(states.contiguous() for states in args[:1]), *args[1:], **kwargs)
