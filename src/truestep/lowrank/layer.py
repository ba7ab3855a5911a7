"""The factorized layer, and how it takes a dense layer's place."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class LowRankLinear(nn.Module):
    """A linear layer whose weight is U diag(s) V. U is [outputs, rank] and V is [rank, inputs]."""

    def __init__(self, u: Tensor, s: Tensor, v: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.u, self.s, self.v = (nn.Parameter(factor.contiguous()) for factor in (u, s, v))
        self.bias = None if bias is None else nn.Parameter(bias)
        self.out_features, self.rank = u.shape
        self.in_features = v.shape[1]

    def forward(self, inputs: Tensor) -> Tensor:
        inner = functional.linear(inputs, self.v)
        # Under autocast, an fp32 `s` would promote the product.
        return functional.linear(inner * self.s.to(inner.dtype), self.u, self.bias)

    @property
    def weight(self) -> Tensor:
        """The product, [outputs, inputs]. Some parent modules read their layer's weight instead of calling it."""
        return (self.u * self.s) @ self.v

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, rank={self.rank}"


def is_dense(layer: nn.Module) -> bool:
    """Whether this is a plain linear layer. Subclasses do not count: they may compute something else."""
    return type(layer) is nn.Linear or _is_conv1d(layer)


def matrix(layer: nn.Module) -> Tensor:
    """A dense layer's weight as [outputs, inputs], sharing its memory."""
    weight = layer.get_parameter("weight").detach()
    return weight.T if _is_conv1d(layer) else weight


def factor_ranks(state: dict[str, Tensor]) -> dict[str, int]:
    """The rank of each factorized layer in a state dict."""
    layers = (name.removesuffix(".s") for name in state if name.endswith(".s"))
    return {name: len(state[f"{name}.s"]) for name in layers if f"{name}.u" in state and f"{name}.v" in state}


def replace(module: nn.Module, name: str, u: Tensor, s: Tensor, v: Tensor) -> None:
    """Put factors in the place of the dense layer `name`, keeping its bias, type, device and mode."""
    dense = module.get_submodule(name)
    weight, bias = dense.get_parameter("weight"), dense.bias
    # Narrowed first and moved then, so that fp64 never meets MPS.
    u, s, v = (factor.to(weight.dtype).to(weight.device) for factor in (u, s, v))
    layer = LowRankLinear(u, s, v).requires_grad_(weight.requires_grad)
    layer.bias = bias if isinstance(bias, nn.Parameter) else None
    module.set_submodule(name, layer.train(dense.training))


def _is_conv1d(layer: nn.Module) -> bool:
    # GPT-2's linear layer, which stores its weight transposed. Known by name, so that plain PyTorch code
    # does not pay for importing transformers.
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def orthogonality_penalty(u: Tensor, v: Tensor) -> Tensor:
    """|U'U - I|^2 + |VV' - I|^2 in the Frobenius norm, computed in at least fp32."""
    dtype = torch.promote_types(u.dtype, torch.float32)
    u, v = u.to(dtype), v.to(dtype)
    identity = torch.eye(len(v), dtype=dtype, device=v.device)
    return (u.T @ u - identity).square().sum() + (v @ v.T - identity).square().sum()
