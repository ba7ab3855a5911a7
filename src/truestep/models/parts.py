"""Find by trial which modules of a block mix tokens, and which treat each token alone.

One token enters each block as NaN. Whatever reads it becomes NaN too, even through a weight of zero. A module mixes if
NaN comes out at a token where none went in. Its output is then cleaned, and those around it are judged by themselves.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truestep.core.examples import Example
from truestep.core.patching import wrapped
from truestep.models.arguments import first_of, states_in, with_first, with_states
from truestep.models.runner import Runner

Kind = tuple[str, type]  # A module's name in its block, and its class. What holds for one of a kind holds for all.
_MARKED = 0, 4  # The sequence and the token.


class Parts(NamedTuple):
    """Modules of all blocks. In each field, none lies within another."""

    mixers: dict[nn.Module, Kind]
    beside_attention: dict[nn.Module, Kind]  # The mixers that remain where attention stays within its sequence.
    tokenwise: list[nn.Module]  # Those that have matrices, take nothing but their tokens' states, and give one.


def find_parts(padded: Runner, probe: Sequence[Example]) -> Parts:
    """Run the stock model once on `probe`. A block that the trial cannot see into gives no parts."""
    kinds = {module: (name, type(module)) for block in padded.blocks for name, module in block.named_modules()}
    trial = _Trial(len(probe), max(example.tokens for example in probe))
    watchers = [(module, partial(trial.watch, kind)) for module, kind in kinds.items()]
    marks = [(block, trial.mark) for block in dict.fromkeys(padded.blocks)]
    with suppress(Exception), padded.inferring(), wrapped([*watchers, *marks]):  # Some models refuse NaN.
        padded(probe)
    mixing = [module for module, kind in kinds.items() if kind in trial.mixing]
    mixers = {mixer: kinds[mixer] for mixer in _outermost(mixing)}
    others = {mixer: kinds[mixer] for mixer in _outermost(one for one in mixing if not _is_attention(one))}
    inside = {module for mixer in mixers for module in mixer.modules()}

    def is_tokenwise(module: nn.Module) -> bool:
        is_apart = not any(one in inside or _is_attention(one) for one in module.modules())
        has_matrices = any(weight.ndim > 1 for weight in module.parameters())
        return trial.alone.get(kinds[module], False) and module not in padded.blocks and is_apart and has_matrices

    return Parts(mixers, others, _outermost(filter(is_tokenwise, kinds)))


def _is_attention(module: nn.Module) -> bool:
    """Go by the attribute that transformers' attention interface reads."""
    return hasattr(module, "is_causal")


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    found = list(modules)
    inner = {one for module in found for one in module.modules() if one is not module}
    return [module for module in found if module not in inner]


class _Trial:
    def __init__(self, sequences: int, length: int) -> None:
        self.shape = sequences, length
        self.mixing: set[Kind] = set()
        self.alone: dict[Kind, bool] = {}

    def mark(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._holds_states(states := states_in(args, kwargs)):
            states = states.nan_to_num()
            states[_MARKED] = torch.nan
            args, kwargs = with_states(states, args, kwargs)
        return stock(*args, **kwargs)

    def watch(self, kind: Kind, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._holds_states(states_in(args, kwargs)):
            return stock(*args, **kwargs)
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        before = torch.stack([_marked(value) for value in given if self._holds_states(value)]).any(0)
        output = stock(*args, **kwargs)
        if not self._holds_states(states := first_of(output)):
            return output
        spread = _marked(states) & ~before
        if spread.sum().item():
            self.mixing.add(kind)
            return with_first(states.masked_fill(spread.view(*self.shape, *[1] * (states.ndim - 2)), 0), output)
        gives_one = isinstance(output, Tensor) or not any(map(self._holds_states, output[1:]))
        takes_states = len(given) == len(args) and all(map(self._holds_states, args))
        self.alone[kind] = self.alone.get(kind, True) and bool(before.any()) and takes_states and gives_one
        return output

    def _holds_states(self, value: Any) -> bool:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return is_float and value.ndim > 2 and value.shape[:2] == self.shape


def _marked(states: Tensor) -> Tensor:
    return states.isnan().flatten(2).any(2)
