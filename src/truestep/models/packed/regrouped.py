"""The packed path for a model whose mixers need its own masks and positions, as DeBERTa's attention does.

The code around the blocks makes those for a padded batch, as it always does. Each block runs on the real tokens alone,
and each of its mixers on groups of like length, with their part of the masks and positions.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor, nn

from truestep.core.examples import Integers
from truestep.core.forward import Request
from truestep.core.patching import Wrapper, assigned
from truestep.models.arguments import first_of, states_in, with_first, with_states
from truestep.models.call import current
from truestep.models.layout import Layout
from truestep.models.packed.groups import Groups
from truestep.models.packed.pack import Padding
from truestep.models.packed.runner import PackedRunner
from truestep.models.padded import padded_batch, stock_arguments
from truestep.models.runner import Runner

_LEAST_FILL = 0.5  # The masks grow with the padded batch, so that stays in proportion to the pack.


class RegroupedRunner(PackedRunner):
    memory_margin = Runner.memory_margin
    most_fill = 0.6  # Such a mixer may work on its positions again for each group, as DeBERTa's does.

    def cost(self, tokens: int, sequences: int, longest: int) -> int:
        return max(tokens, int(_LEAST_FILL * sequences * longest))

    @property
    def varies_by(self) -> str:
        return "a model whose attention is truestep's"

    def padding_of(self, layout: Layout, request: Request, shared: tuple[Integers, ...] | None) -> Padding:
        whole = Groups.of(layout, [np.arange(len(layout.lengths))], self.device, shared)
        return Padding(padded_batch(self, layout, request, None), whole)

    def feeding(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        yield self.architecture.body, _feed_padded
        yield self.architecture.read_after, _leave_padding

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        yield from super().wrappers()
        yield from ((block, _on_real_tokens) for block in dict.fromkeys(self.blocks))

    def changes(self) -> Iterator[AbstractContextManager[None]]:
        return Runner.changes(self)


def _feed_padded(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (call := current.call) is None:
        return stock(*args, **kwargs)
    call.pack, call.inputs = call.inputs, call.inputs.padded.batch
    return stock(**stock_arguments(call.inputs), use_cache=False)


def _on_real_tokens(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (call := current.call) is None:
        return stock(*args, **kwargs)
    padding: Padding = call.pack.padded
    args, kwargs = with_states(_unpadded(states_in(args, kwargs), padding), args, kwargs)
    with assigned(call, "inputs", call.pack):
        output = stock(*args, **kwargs)
    return with_first(padding.whole.split(first_of(output))[0], output)


def _leave_padding(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = stock(*args, **kwargs)
    if (call := current.call) is not None:
        call.inputs = call.pack
        output.last_hidden_state = _unpadded(output.last_hidden_state, call.pack.padded)
    return output


def _unpadded(states: Tensor, padding: Padding) -> Tensor:
    if states.shape[:2] != padding.batch.input_ids.shape:
        raise NotImplementedError("its blocks do not take a state for each token")
    return padding.whole.join([states])
