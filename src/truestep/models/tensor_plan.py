"""The layers that tensor parallelism splits, found by their usual names and by the order in which they run."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truestep.core.errors import InputError, first_line
from truestep.core.patching import in_mode
from truestep.core.splits import Split, TensorPlan
from truestep.lowrank.layer import is_dense
from truestep.models.architectures import find_blocks
from truestep.models.fused_layers import FUSED_ATTENTION, FUSED_GATE
from truestep.models.probe import abridged, plain_input
from truestep.models.quantized import is_quantized

_OPENING = (
    *("q_proj", "k_proj", "v_proj", "query", "key", "value", "q_lin", "k_lin", "v_lin", "query_key_value"),
    *("gate_proj", "up_proj", "intermediate.dense", "lin1", "c_fc", "fc1", "dense_h_to_4h"),
    *FUSED_ATTENTION,
    *FUSED_GATE,
)
_CLOSING = (
    *("o_proj", "out_proj", "out_lin", "attention.dense", "self_attn.dense"),
    *("down_proj", "output.dense", "lin2", "c_proj", "fc2", "Wo", "dense_4h_to_h"),
)
# What attention modules keep of their size, where they do not take it from their input's shape.
_SIZES = ("split_size", "all_head_size", "num_attention_heads", "num_heads", "n_heads", "num_key_value_heads")


def plan_for(model: Any, parts: int, device: torch.device) -> TensorPlan:
    if not hasattr(model, "base_model_prefix") or is_quantized(model):
        raise InputError("--tensor-parallel splits transformers' models, and not in 4 bits. Try --strategy fsdp.")
    config, names = model.config.get_text_config(), {module: name for name, module in model.named_modules()}
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if key_heads % parts:
        choices = ", ".join(str(count) for count in range(2, key_heads + 1) if key_heads % count == 0)
        advice = f"Choose one of {choices}." if choices else "Try --strategy fsdp."
        raise InputError(f"--tensor-parallel {parts} does not divide this model's key heads ({key_heads}). {advice}")
    opening, closing = (_layers(model, names, endings) for endings in (_OPENING, _CLOSING))
    if not (opening and closing):
        raise _refusal(model, "its blocks have no plain linear layers under the usual names")

    splits, partial_weights = {}, []
    for layer in (*opening, *closing):
        fused = (heads, key_heads, key_heads) if names[layer].endswith(FUSED_ATTENTION) else (1,)
        shares = (1, 1) if names[layer].endswith(FUSED_GATE) else fused
        for name, axis in _axes(layer, names[layer], of_outputs=layer in opening):
            if axis is None:
                partial_weights.append(name)
                continue
            size = model.get_parameter(name).shape[axis]
            splits[name] = Split(axis, tuple(size * share // sum(shares) for share in shares), parts)
            if any(section % parts for section in splits[name].sections):
                raise InputError(f"--tensor-parallel {parts} does not divide the width of {name}, which is {size}.")
    between = _between(model, names, opening, closing, device)
    partial_weights += [name for module in between for name, _ in module.named_parameters(names[module], False)]
    parents = {model.get_submodule(names[layer].rpartition(".")[0]) for layer in opening}
    expected: list[Tensor] = []
    return TensorPlan(
        splits,
        partial_weights,
        opening,
        closing,
        adapt=partial(_adapt, opening, parents, between, parts),
        remember=lambda: expected.append(_output(model, device)),
        check=lambda: _check(model, device, expected.pop()),
    )


def _layers(model: Any, names: dict[nn.Module, str], endings: tuple[str, ...]) -> list[nn.Module]:
    modules = dict.fromkeys(module for block in find_blocks(model) for module in block.modules())
    named = (module for module in modules if f".{names[module]}".endswith(tuple(f".{end}" for end in endings)))
    return [module for module in named if is_dense(getattr(module, "base_layer", module))]


def _axes(layer: nn.Module, prefix: str, *, of_outputs: bool) -> Iterator[tuple[str, int | None]]:
    """Each parameter, an adapter's too, with the axis along which it is split, if it is."""
    is_transposed = not isinstance(getattr(layer, "base_layer", layer), nn.Linear)
    for name, weight in layer.named_parameters(prefix):
        if weight.ndim == 1 or ".lora_B." in name:
            yield name, 0 if of_outputs else None
        elif ".lora_A." in name:
            yield name, None if of_outputs else 1
        else:
            yield name, int(of_outputs == is_transposed)


def _between(
    model: Any, names: dict[nn.Module, str], opening: list[nn.Module], closing: list[nn.Module], device: torch.device
) -> list[nn.Module]:
    """The modules that run on a part, such as the norms of queries. Blocks that the trial passes over are alike."""
    place = {module: name for block in find_blocks(model) for name, module in block.named_modules()}
    of_layers = {module for layer in (*opening, *closing) for module in layer.modules()}
    seen, is_open = set(), False

    def enter(module: nn.Module, _: Any) -> None:
        nonlocal is_open
        is_open = module in opening or (is_open and module not in closing)
        if is_open and module not in of_layers and not any(module.children()):
            seen.add(place[module])

    with ExitStack() as stack:
        for module in place:
            stack.enter_context(module.register_forward_pre_hook(enter))
        _output(model, device)
    return [module for module, name in place.items() if name in seen]


def _adapt(opening: list[nn.Module], parents: set[nn.Module], between: list[nn.Module], parts: int, part: int) -> None:
    for layer in (vars(getattr(layer, "base_layer", layer)) for layer in opening):
        layer["nf" if "nf" in layer else "out_features"] //= parts
    for module in (*parents, *between):
        vars(module)["tensor_part"] = part, parts  # For keyed dropout.
    for module in parents:
        for name in _SIZES:
            if type(size := vars(module).get(name)) is int:
                setattr(module, name, size // parts)
        if hasattr(module, "qkv_proj"):
            module.config = _FewerHeads(module.config, parts)  # type: ignore[assignment]


class _FewerHeads:
    """Phi-3 finds the sections of its fused layer from the config, which the whole model shares."""

    def __init__(self, config: Any, parts: int) -> None:
        self.config, self.num_attention_heads = config, config.num_attention_heads // parts

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)


def _output(model: Any, device: torch.device) -> Tensor:
    inputs = {name: ids.to(device) for name, ids in plain_input(model).items()}
    with abridged(model, device), torch.no_grad(), in_mode(model, training=False):
        return model.base_model(**inputs)[0].float()


def _check(model: Any, device: torch.device, expected: Tensor) -> None:
    try:
        error = ((_output(model, device) - expected).norm() / expected.norm()).item()
    except (RuntimeError, ValueError, IndexError) as failure:
        raise _refusal(model, f"split, it fails ({first_line(failure)})") from failure
    if not error < 5e-3:
        raise _refusal(model, f"split, its output differs by {error:.1g}")


def _refusal(model: Any, reason: str) -> InputError:
    kind = model.config.model_type
    return InputError(f"--tensor-parallel cannot split this {kind} model: {reason}. Try --strategy fsdp.")
