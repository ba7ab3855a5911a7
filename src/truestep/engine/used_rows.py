"""While a model trains, its word embeddings hold the rows used so far and no others.

A row that no batch has used has no gradient and no moments, so only weight decay moves it. A last row of ones goes
through the optimizer with the rest, and so becomes the factor by which all such rows have shrunk. Evaluations,
checkpoints and callbacks get the whole table back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.core.devices import upload
from truestep.core.examples import Example, Integers
from truestep.engine.batch_loss import BatchLoss
from truestep.engine.example_loss import ExampleLoss
from truestep.parallel.strategies.base import Strategy

FEWEST_WEIGHTS = 2**20  # A smaller table costs less than tending it would.
_MOST_USED = 0.6  # Beyond this share, the second table takes more than the gradient and the moments save.
_GROWTH = 32  # The table grows by this fraction of the whole.


class WholeTable:
    """Word embeddings that stay as they are."""

    def shorten(self, batch: Any) -> None:
        """Keep the rows used so far and those of this batch. Every process calls it, and so all hold the same."""

    def after_update(self) -> None:
        """Put the whole weight back, if a callback may read it."""

    def restore_weight(self) -> None:
        """Put the whole weight back, until the next update."""

    def restore(self) -> None:
        """Put the whole moments back too. They stay on the host, where a checkpoint wants them, until `release`."""

    def release(self) -> None:
        """Leave the model and the optimizer as if all rows had trained."""


def used_rows(loss: BatchLoss[Any], strategy: Strategy, *, is_watched: bool) -> WholeTable:
    """Choose the short table where the other rows would simply decay. They do not if a head shares them."""
    # Each checkpoint rounds the other rows' decay, and some come by the clock, which --deterministic must not feel.
    if not isinstance(loss, ExampleLoss) or strategy.lockstep or strategy.settings.deterministic:
        return WholeTable()
    table, optimizer = loss.runner.embeddings, strategy.optimizer
    # With two vocabularies, as in some Marian models, a batch's ids are not all this table's.
    if not isinstance(table, nn.Embedding) or loss.runner.word_tables() != [table] or table.max_norm:
        return WholeTable()
    # On a GPU it would save a millisecond or two, and cost waits for the host and the graphs.
    pays = table.weight.numel() >= FEWEST_WEIGHTS and not table.weight.is_cuda
    names = [name for name, one in strategy.model.named_parameters(remove_duplicate=False) if one is table.weight]
    is_plain = type(optimizer) in (torch.optim.AdamW, torch.optim.SGD) and not optimizer.defaults.get("momentum")
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if pays and len(names) == 1 and names[0] in strategy.parameters and is_plain and not has_hooks:
        return UsedRows(table, strategy, np.array([0, loss.runner.padding or 0]), is_watched)
    return WholeTable()


class UsedRows(WholeTable):
    def __init__(self, table: nn.Embedding, strategy: Strategy, fillers: Integers, is_watched: bool) -> None:
        self.table, self.weight, self.world, self.optimizer = table, table.weight, strategy.world, strategy.optimizer
        self.fillers, self.is_watched = fillers, is_watched
        self.whole, self.padding = table.weight.data, table.padding_idx
        self.ids = np.zeros(0, dtype=np.int64)  # By place in the short table.
        # By id. An unknown one is out of range, so it cannot be read unnoticed.
        self.places = torch.full((len(self.whole),), len(self.whole), device=self.whole.device)
        self.known = np.zeros(len(self.whole), dtype=bool)
        self.has_short_moments = False
        self._redirection: Any = None  # While the weight is short.

    def shorten(self, batch: Sequence[Example]) -> None:
        if self.known.mean() > _MOST_USED:
            return
        ids = (tokens.ids for example in batch for tokens in example.sequences)
        own = [self.fillers, *ids, *([] if self.padding is None else [np.array([self.padding])])]
        if not self.has_short_moments:
            own += [moments.any(1).nonzero()[:, 0].cpu().numpy() for moments in self._moments().values()]
        wanted = np.concatenate(own)
        new = np.unique(np.concatenate(self.world.gather(wanted[~self.known[wanted]])))
        self.known[new] = True
        if self.known.mean() > _MOST_USED:
            self.release()
            return
        if self._redirection is None:
            self._shorten_weight()
        if len(new):
            self._add(new)
        if not self.has_short_moments:
            self._moments_become(lambda moments: self._short(moments, 0))
            self.has_short_moments = True

    def restore_weight(self) -> None:
        if self._redirection is not None:
            short = self.weight.data
            if (decay := short[-1, 0]) != 1:
                self.whole.mul_(decay)
            self.weight.data = self.whole.index_copy_(0, self._index(self.ids), short[: len(self.ids)])
            self.weight.grad, self.table.padding_idx = None, self.padding
            self._redirection.remove()
            self._redirection = None

    def restore(self) -> None:
        self.restore_weight()

        def whole(short: Tensor) -> Tensor:
            # numpy's zeros take no memory until they are written to.
            zeros = torch.from_numpy(np.zeros(self.whole.shape, dtype=np.float32)).to(short.dtype)
            return zeros.index_copy_(0, torch.from_numpy(self.ids), short[: len(self.ids)].cpu())

        if self.has_short_moments:
            self._moments_become(whole)
            self.has_short_moments = False

    def after_update(self) -> None:
        if self.is_watched:
            self.restore_weight()

    def release(self) -> None:
        self.restore()
        self._moments_become(lambda moments: moments.to(self.whole.device))

    def _shorten_weight(self) -> None:
        self.whole = self.weight.data
        self.weight.data = self._short(self.whole, 1)
        hook = self.table.register_forward_pre_hook
        self._redirection = hook(lambda _, args: (self.places[args[0].clamp(min=0)], *args[1:]))
        self._move_padding()

    def _add(self, new: Integers) -> None:
        first, self.ids = len(self.ids), np.concatenate([self.ids, new])
        if (missing := self._length() - len(self.weight)) > 0:

            def longer(short: Tensor) -> Tensor:
                return torch.cat([short[:-1], short.new_zeros(missing, short.shape[1]), short[-1:]])

            self.weight.data = longer(self.weight.data)
            if self.has_short_moments:
                self._moments_become(longer)
        index = self._index(new)
        self.weight.data[first : len(self.ids)] = self.whole[index] * self.weight.data[-1]
        self.places[index] = torch.arange(first, len(self.ids), device=index.device)
        self._move_padding()

    def _move_padding(self) -> None:
        places = np.flatnonzero(self.ids == self.padding)
        self.table.padding_idx = int(places[0]) if len(places) else None

    def _length(self) -> int:
        step = len(self.whole) // _GROWTH + 1
        return -(-len(self.ids) // step) * step + 1

    def _short(self, whole: Tensor, last: float) -> Tensor:
        short = self.whole.new_zeros(self._length(), whole.shape[1])
        short[: len(self.ids)], short[-1] = whole[torch.from_numpy(self.ids)], last
        return short

    def _index(self, ids: Integers) -> Tensor:
        return upload(ids, self.whole.device)

    def _moments(self) -> dict[str, Tensor]:
        return {
            name: slot
            for name, slot in self.optimizer.state.get(self.weight, {}).items()
            if slot is not None and slot.ndim == 2
        }

    def _moments_become(self, change: Callable[[Tensor], Tensor]) -> None:
        for name in self._moments():
            self.optimizer.state[self.weight][name] = change(self.optimizer.state[self.weight][name])
