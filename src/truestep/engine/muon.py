"""Muon (Jordan et al., 2024) for the blocks' matrices, and AdamW for all else.

The iteration runs in fp32 on whole matrices, so the step is the same on any layout.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from truestep.lowrank.layer import is_dense
from truestep.models.architectures import find_blocks, is_router
from truestep.models.fused_layers import Fusion, fusion_of
from truestep.parallel.strategies.base import OnWholes

_MOMENTUM = 0.95
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_SIZE = 0.2  # The usual root mean square of AdamW's update. Matching it lets the two share a rate and a decay.


def matrices_of(model: Any) -> dict[str, Fusion]:
    """Find the blocks' linear layers' and experts' matrices, by name, and how each is made of projections."""
    config = model.config.get_text_config() if hasattr(model, "base_model_prefix") else None
    inside = {module for block in find_blocks(model) for module in block.modules()}

    def own(path: str, module: Any) -> Iterator[tuple[str, Fusion]]:
        if is_dense(module) and not is_router(path):
            is_transposed = not isinstance(module, nn.Linear)
            # An adapter's second factor has its layer's outputs.
            parent, _, name = path.removesuffix(".lora_B.default").rpartition(".")
            outputs = module.nf if is_transposed else module.out_features
            yield "weight", fusion_of(name, outputs, model.get_submodule(parent), config, is_transposed=is_transposed)
        elif "expert" in type(module).__name__.lower():
            is_transposed = getattr(module, "is_transposed", False)
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 3:
                    outputs = weight.shape[2 if is_transposed else 1]
                    yield name, fusion_of(name, outputs, module, config, is_transposed=is_transposed)

    modules = ((path, module) for path, module in model.named_modules() if module in inside)
    return {f"{path}.{name}": fusion for path, module in modules for name, fusion in own(path, module)}


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by a Newton-Schulz iteration."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    wide = (matrices.mT if is_tall else matrices).reshape(-1, *sorted(matrices.shape[-2:]))
    wide, (a, b, c) = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20), _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.mT if is_tall else wide).reshape(matrices.shape)


class Muon(Optimizer):
    """`matrices` names the weights whose updates are orthogonalised. A strategy tells it how to reach them whole."""

    def __init__(self, groups: Any, matrices: Mapping[Tensor, tuple[str, Fusion]], **defaults: Any) -> None:
        super().__init__(groups, defaults | {"fused": True})
        self.names = {weight: name for weight, (name, _) in matrices.items()}
        self.fusions = dict(matrices.values())
        self.on_wholes: OnWholes = lambda parts, change: change(parts)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Take a step. The gradients of the matrices are overwritten."""
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            self._adamw([weight for weight in weights if weight not in self.names], group)
            matrices = [weight for weight in weights if weight in self.names]
            updates = {self.names[weight]: self._with_momentum(weight) for weight in matrices}
            self.on_wholes(updates, self._orthogonalise)
            for weight in matrices:
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(weight.grad, alpha=group["lr"])

    def _with_momentum(self, weight: Any) -> Tensor:
        if not (state := self.state[weight]):
            state["momentum_buffer"] = torch.zeros_like(weight)
        return weight.grad.lerp_(state["momentum_buffer"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)  # Nesterov's.

    def _orthogonalise(self, updates: Mapping[str, Tensor]) -> None:
        for name, update in updates.items():
            for projection in self.fusions[name].projections(update):
                matrix = projection.flatten(-3, -2)
                scale = _ADAMW_SIZE * max(matrix.shape[-2:]) ** 0.5
                projection.copy_(orthogonalised(matrix).mul_(scale).unflatten(-2, projection.shape[-3:-1]))

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                state |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        first, second, steps = (
            [self.state[one][name] for one in weights] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "fused")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(weights, [weight.grad for weight in weights], first, second, [], steps, **options)
