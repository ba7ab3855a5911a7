"""A pack's sequences in groups of like length, each of which is a small padded batch."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from truestep.core.devices import upload
from truestep.core.examples import Integers
from truestep.models.layout import Layout

# A sequence joins a group if it is at least this share of the longest in it. Each further group costs kernel launches,
# which weigh more on a GPU than padding does.
_FILL = {"cpu": 0.8}
_FILL_ELSEWHERE = 0.4


def like_lengths(lengths: Integers, device: torch.device, most_fill: float = 1) -> list[Integers]:
    """Return each group's sequences, the longest first. The groups' number grows with the logarithm of the longest."""
    groups, left = [], np.argsort(-lengths, kind="stable")
    fill = min(most_fill, _FILL.get(device.type, _FILL_ELSEWHERE))
    while len(left):
        joins = lengths[left] >= fill * lengths[left[0]]
        groups.append(left[joins])
        left = left[~joins]
    return groups


def slots_of(groups: list[Integers], starts: Integers, lengths: Integers) -> tuple[Integers, Integers]:
    """Lay the groups end to end, padded with their last tokens. Return each slot's token and each token's slot."""
    tokens, real = [], []
    for group in groups:
        places = np.arange(lengths[group].max())
        tokens.append((starts[group, None] + np.minimum(places, lengths[group, None] - 1)).ravel())
        real.append((places < lengths[group, None]).ravel())
    token_of_slot, real_slots = np.concatenate(tokens), np.flatnonzero(np.concatenate(real))
    return token_of_slot, real_slots[np.argsort(token_of_slot[real_slots])]


class Groups(NamedTuple):
    """Moves tensors from a pack to its groups, and back."""

    layout: Layout
    members: list[Integers]  # Each group's sequences,
    rows: list[Tensor]  # and the same on the device.
    token_of_slot: Tensor | None  # Both are None where the pack is laid out as its groups are.
    slot_of_token: Tensor | None

    @classmethod
    def of(
        cls, layout: Layout, members: list[Integers], device: torch.device, shared: tuple[Integers, ...] | None
    ) -> Self:
        """`shared` has the sources and places of the pack's `Prefixes`, if it has any."""
        tokens, slots = slots_of(members, layout.starts, layout.lengths)
        if shared:
            tokens, slots = shared[0][tokens], slots[shared[1]]
        rows = [upload(group, device) for group in members]
        if np.array_equal(tokens, np.arange(len(slots))):
            return cls(layout, members, rows, None, None)
        return cls(layout, members, rows, upload(tokens, device), upload(slots, device))

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(len(group), int(self.layout.lengths[group].max())) for group in self.members]

    def split(self, packed: Tensor, axis: int = 1) -> list[Tensor]:
        """From [..., 1, tokens, ...], with the tokens at `axis`, to each group's [..., sequences, length, ...]."""
        padded = packed if self.token_of_slot is None else packed.index_select(axis, self.token_of_slot)
        shapes = self.shapes
        parts = padded.split([rows * length for rows, length in shapes], axis) if len(shapes) > 1 else [padded]
        return [part.squeeze(axis - 1).unflatten(axis - 1, shape) for part, shape in zip(parts, shapes, strict=True)]

    def join(self, parts: list[Tensor]) -> Tensor:
        """From each group's [sequences, length, ...] to [1, tokens, ...]."""
        padded = torch.cat([part.flatten(0, 1) for part in parts]) if len(parts) > 1 else parts[0].flatten(0, 1)
        return (padded if self.slot_of_token is None else padded.index_select(0, self.slot_of_token))[None]
