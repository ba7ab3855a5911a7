"""The penalty that keeps a layer's factors close to a singular value decomposition while it trains."""

import torch
from torch import Tensor


def orthogonality_penalty(u: Tensor, v: Tensor) -> Tensor:
    """|U'U - I|^2 + |VV' - I|^2 in the Frobenius norm, computed in at least fp32."""
    dtype = torch.promote_types(u.dtype, torch.float32)
    u, v = u.to(dtype), v.to(dtype)
    identity = torch.eye(len(v), dtype=dtype, device=v.device)
    return (u.T @ u - identity).square().sum() + (v @ v.T - identity).square().sum()
