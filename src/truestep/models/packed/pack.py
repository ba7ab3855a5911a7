"""A micro-batch as one flat run of real tokens."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from truestep.core.examples import Integers
from truestep.models.layout import Layout
from truestep.models.packed.groups import Groups
from truestep.models.packed.prefixes import Prefixes
from truestep.models.pictures.inputs import PackedPictures


class Padding(NamedTuple):
    """A pack as one padded batch."""

    batch: Any  # The stock model's inputs.
    whole: Groups  # All sequences in one group, in their order.


class Pack(NamedTuple):
    """All that the wrappers know of a micro-batch."""

    input_ids: Tensor  # [1, tokens], and so are the next two. Positions may have axes in front.
    position_ids: Tensor
    token_type_ids: Tensor | None
    boundaries: Tensor  # Where each sequence starts, and where the last ends.
    host_boundaries: Tensor  # The same on the host, for attention that has no variable-length kernel.
    keys: Tensor  # A column with each token's dropout key.
    read: Tensor  # The tokens whose outputs the loss reads.
    owners: Tensor | None  # Each token's row among those read, where a head pools by the mean.
    noise: Tensor | None
    targets: Tensor | None
    token_rows: Tensor | None
    outputs: tuple[str, ...]
    longest: Tensor  # On the host, where flash attention takes it. As a number, a compiler would fix it.
    prunes: bool  # Whether the last block computes the rows read alone.
    # With these the tokens are the distinct ones, and the boundaries still those of the whole sequences.
    prefixes: Prefixes | None = None
    distinct_read: Tensor | None = None  # Several sequences may then read one token.
    pictures: PackedPictures | None = None
    tiles: bool = False  # Whether a block's token-by-token parts run in tiles.
    groups: Groups | None = None  # For the modules that get the sequences apart,
    padded: Padding | None = None  # and for the model to make their masks and positions from.

    def lengths_by_token(self) -> Integers:
        """Return the length of each token's sequence, on the host. Shared tokens count for each of their sequences."""
        lengths = np.diff(self.host_boundaries.numpy())
        return np.repeat(lengths, lengths)[None]

    def select(self, hidden: Tensor) -> Tensor:
        """From [1, tokens, width] to [rows read, 1, width]: to a stock head, that many sequences of one token."""
        tokens = hidden.squeeze(0)
        if self.owners is None:
            return tokens.index_select(0, self.read).unsqueeze(1)
        wide, rows = tokens.float(), len(self.read) + 1  # The last row takes the filling.
        sums = wide.new_zeros(rows, wide.shape[1]).index_add(0, self.owners, wide)
        lengths = wide.new_zeros(rows, 1).index_add(0, self.owners, wide.new_ones(len(wide), 1))
        return (sums / lengths.clamp(min=1))[:-1].to(tokens.dtype).unsqueeze(1)


def positions_after_padding(layout: Layout, padding: int) -> Integers:
    """As in RoBERTa: they count from the padding token's id + 1, and skip that token."""
    real = layout.ids != padding
    seen = np.cumsum(real)
    before = np.repeat((seen - real)[layout.starts], layout.lengths)
    return (seen - before) * real + padding


def last_tokens(layout: Layout, padding: int | None) -> Integers:
    """Stock decoders pool at the last token that is not padding, and padding is often the end token."""
    return layout.starts + np.maximum.reduceat(layout.positions * (layout.ids != padding), layout.starts)
