"""Layers that hold several projections in one matrix, found by their usual names."""

from typing import Any, NamedTuple

from torch import Tensor

FUSED_ATTENTION = ("c_attn", "Wqkv", "qkv_proj")
FUSED_GATE = ("gate_up_proj", "Wi")


class Fusion(NamedTuple):
    """A matrix's outputs come in `groups`, each of which has a part of every projection, in these `shares`."""

    shares: tuple[int, ...] = (1,)
    groups: int = 1
    is_transposed: bool = False  # Whether the outputs are its last axis.

    def projections(self, matrix: Tensor) -> tuple[Tensor, ...]:
        """Return a view of each projection, as [..., groups, outputs in a group, inputs]."""
        grouped = (matrix.mT if self.is_transposed else matrix).unflatten(-2, (self.groups, -1))
        return grouped.split([grouped.shape[-2] * share // sum(self.shares) for share in self.shares], -2)


def fusion_of(name: str, outputs: int, owner: Any, config: Any, *, is_transposed: bool) -> Fusion:
    """Describe the matrix with this many outputs that its `owner`, such as an attention module, has under `name`."""
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(owner, "num_kv_heads", None) or getattr(config, "num_key_value_heads", None) or heads
    fusion = Fusion()
    if name in FUSED_ATTENTION and not getattr(owner, "is_cross_attention", False):
        fusion = Fusion((heads, key_heads, key_heads))
    elif name == "query_key_value":
        fusion = Fusion((heads // key_heads, 1, 1), key_heads)
    elif name == "in_proj_qkv":
        fusion = Fusion((owner.key_dim, owner.key_dim, owner.value_dim))
    elif name in (*FUSED_GATE, *FUSED_ATTENTION):
        fusion = Fusion((1, 1), 1 if getattr(owner, "is_concatenated", True) else outputs // 2)
    divides = outputs % (fusion.groups * sum(fusion.shares)) == 0
    return (fusion if divides else Fusion())._replace(is_transposed=is_transposed)
