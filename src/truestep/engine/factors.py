"""Which parameters are low-rank factors. They are found by their module's type, never by name or shape."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.state import Gradients, PenaltyTerm
from truestep.engine.clipping import Clipping, Factors
from truestep.engine.settings import ClipSettings
from truestep.lowrank.layer import LowRankLinear, orthogonality_penalty


def _factors(model: nn.Module) -> tuple[set[Tensor], set[Tensor]]:
    lora = sys.modules.get("peft.tuners.lora.layer")  # If peft was never imported, no module is one of its layers.
    u: set[Tensor] = set()
    v: set[Tensor] = set()
    module: Any
    for module in model.modules():
        if isinstance(module, LowRankLinear):
            u.add(module.u)
            v.add(module.v)
        elif lora is not None and isinstance(module, lora.LoraLayer):
            u.update(module.lora_B.parameters(), module.lora_embedding_B.parameters())
            v.update(module.lora_A.parameters(), module.lora_embedding_A.parameters())
    return u, v


def factor_names(model: nn.Module, given: Mapping[str, Iterable[Tensor]] | None = None) -> Factors:
    u, v = _factors(model)
    for group, tensors in (given or {}).items():
        if group not in ("u", "v"):
            raise InputError(f'factors takes the keys "u" and "v"; got "{group}".')
        (u if group == "u" else v).update(tensors)
    named = list(model.named_parameters())
    return {"u": {name for name, value in named if value in u}, "v": {name for name, value in named if value in v}}


def orthogonality_terms(model: nn.Module, weight: float) -> list[PenaltyTerm]:
    terms = [
        PenaltyTerm((f"{name}.u", f"{name}.v"), lambda u, v: weight * orthogonality_penalty(u, v))
        for name, module in model.named_modules()
        if isinstance(module, LowRankLinear) and module.u.requires_grad
    ]
    if not terms:
        raise InputError("--ortho-weight acts on low-rank layers that train, and this model has none. Leave it out.")
    return terms


def clip_grad_norm_factorized(
    parameters: nn.Module | Tensor | Iterable[nn.Module | Tensor] | Mapping[str, Any],
    max_norm: float = 1.0,
    norm_type: float = 2.0,
    u_max_norm: float | None = None,
    v_max_norm: float | None = None,
    dense_max_norm: float | None = None,
) -> Tensor:
    """Clip the gradients of the U factors, of the V factors and of the rest, each group to its own limit.

    In a module, the factors are those of truestep's low-rank layers and LoRA's B (as U) and A (as V). A bare tensor
    counts as dense, so pass the module rather than its `parameters()`, or name the groups yourself:
    `{"u": [...], "v": [...], "dense": [...]}`. A group without a limit takes `max_norm`, so the whole gradient's
    2-norm can reach sqrt(3) times that.

    Returns the norm of all the gradients together, before clipping. If that is not finite, nothing is changed.
    """
    groups: dict[str, set[Tensor]] = {"u": set(), "v": set(), "dense": set()}
    ordered: dict[Tensor, None] = {}
    for group, members in (parameters if isinstance(parameters, Mapping) else {"dense": parameters}).items():
        if group not in groups:
            raise InputError(f'the groups are "u", "v" and "dense"; got "{group}".')
        for member in [members] if isinstance(members, nn.Module | Tensor) else members:
            tensors = [member] if isinstance(member, Tensor) else list(member.parameters())
            ordered |= dict.fromkeys(tensors)
            groups[group].update(tensors)
            for name, found in zip("uv", _factors(member) if isinstance(member, nn.Module) else (), strict=False):
                groups[name] |= found
    named = {str(index): tensor for index, tensor in enumerate(ordered)}
    tensors_by_name = {name: tensor.grad for name, tensor in named.items() if tensor.grad is not None}
    u, v = ({name for name, tensor in named.items() if tensor in groups[group]} for group in "uv")
    if (u_max_norm or v_max_norm) and not (u or v):
        warnings.warn("no factors were found, so all is clipped as dense. Pass the module, or groups.", stacklevel=2)
    limits = {"clip_limit": max_norm, "clip_u": u_max_norm, "clip_v": v_max_norm, "clip_dense": dense_max_norm}
    settings = ClipSettings.parse({"clip": "factorized", "clip_norm_type": norm_type, **limits})
    clipping = Clipping.from_settings(settings, {"u": u, "v": v})
    gradients = Gradients(tensors_by_name, next((tensor.device for tensor in ordered), torch.device("cpu")))
    with torch.no_grad():
        norms = clipping.measure(gradients).tolist()
        total = torch.tensor(clipping.total(norms))
        if total.isfinite():
            clipping.clip(gradients, norms)
    return total
