"""Modules that mix tokens in a way that truestep does not know. They get a pack's sequences apart.

One that takes the boundaries gets those. Any other runs once for each group of like length, as on a padded batch.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from truestep.core.patching import Wrapper, assigned
from truestep.models.arguments import first_of
from truestep.models.call import calling, current
from truestep.models.packed.groups import Groups
from truestep.models.packed.pack import Pack
from truestep.models.padded import Rows
from truestep.models.parts import Kind

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class _ByGroup:
    """A mixer's further output, such as the keys that it chose. The model may hand it on to another mixer."""

    values: list[Any]


class _Axes(NamedTuple):
    """What an argument's axes run over. It is either packed, or made by the model for the whole padded batch."""

    tokens: int | None
    lengths: list[int]
    has_sequences: bool  # In its first axis, perhaps times the heads.


class Mixers:
    def __init__(self, kinds: Mapping[nn.Module, Kind]) -> None:
        self.kinds = kinds
        self.take_boundaries: set[Kind] = set()
        self._axes: dict[tuple[Kind, int | str, int], _Axes] = {}  # By an argument's place and its dimensions.
        self._outputs: dict[tuple[Kind, int], Literal["states", "own", "same"]] = {}
        self._is_learning = False

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        return ((module, partial(self._run, kind)) for module, kind in self.kinds.items())

    def learning(self) -> AbstractContextManager[None]:
        """See what each mixer takes, on one group whose sizes cannot be taken for each other or for the model's."""
        return assigned(self, "_is_learning", True)

    def _run(self, kind: Kind, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (call := current.call) is None or not isinstance(pack := call.inputs, Pack) or pack.groups is None:
            return stock(*args, **kwargs)
        if kind in self.take_boundaries and pack.prefixes is None and not self._is_learning:
            return stock(*args, **kwargs | _boundaries(pack))
        output = self._in_groups(kind, stock, pack, pack.groups, args, kwargs)
        if self._is_learning and pack.padded is None:
            expected = first_of(output)

            def agrees(more: dict[str, Any]) -> bool:
                return bool((first_of(stock(*args, **kwargs | more)) - expected).norm() <= _TOLERANCE * expected.norm())

            with suppress(Exception):  # It takes no such arguments.
                if agrees(_boundaries(pack)) and not agrees({}):
                    self.take_boundaries.add(kind)
        return output

    def _in_groups(
        self, kind: Kind, stock: Callable[..., Any], pack: Pack, groups: Groups, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        by_place = [self._for_each(kind, place, value, groups) for place, value in enumerate(args)]
        by_name = {name: self._for_each(kind, name, value, groups) for name, value in kwargs.items()}
        outputs = []
        for at, (keys, members) in enumerate(zip(groups.split(pack.keys.T), groups.members, strict=True)):
            with calling(Rows(keys, groups.layout, members)):
                outputs.append(stock(*[one[at] for one in by_place], **{name: by_name[name][at] for name in by_name}))
        if isinstance(outputs[0], Tensor):
            return groups.join(outputs)
        by_output = enumerate(map(list, zip(*outputs, strict=True)))
        return type(outputs[0])(self._joined(kind, place, values, groups) for place, values in by_output)

    def _joined(self, kind: Kind, place: int, values: list[Any], groups: Groups) -> Any:
        """Put the groups' values of one output together."""
        if not isinstance(first := values[0], Tensor):
            return first
        if self._is_learning:
            is_states = first.is_floating_point() and first.shape[:2] == groups.shapes[0]
            self._outputs[kind, place] = "states" if is_states else "own" if _axes_of(first, groups).lengths else "same"
        role = self._outputs[kind, place]
        return groups.join(values) if role == "states" else _ByGroup(values) if role == "own" else first

    def _for_each(self, kind: Kind, place: int | str, value: Any, groups: Groups) -> list[Any]:
        """Return each group's part of an argument."""
        if isinstance(value, _ByGroup):
            return value.values
        if type(value) is tuple and value:  # As rotary embeddings come.
            return list(zip(*(self._for_each(kind, place, one, groups) for one in value), strict=True))
        if type(value) is dict and value:  # As several masks come.
            each = zip(*(self._for_each(kind, f"{place}.{key}", value[key], groups) for key in value), strict=True)
            return [dict(zip(value, values, strict=True)) for values in each]
        if not isinstance(value, Tensor):
            return [value] * len(groups.members)
        if self._is_learning:
            self._axes[kind, place, value.ndim] = _axes_of(value, groups)
        axes = self._axes[kind, place, value.ndim]
        if axes.tokens is not None:
            return groups.split(value, axes.tokens)
        return [_cut(value, axes, groups, at) for at in range(len(groups.members))]


def _axes_of(value: Tensor, groups: Groups) -> _Axes:
    ((sequences, length),) = groups.shapes
    tokens = [axis for axis, size in enumerate(value.shape) if size == groups.layout.size]
    if len(tokens) > 1:
        raise NotImplementedError("it relates all tokens of a pack to each other")
    lengths = [axis for axis, size in enumerate(value.shape) if size in (length, length + 1)]
    return _Axes(tokens[0] if tokens else None, lengths, bool(lengths) and len(value) % sequences == 0)


def _cut(value: Tensor, axes: _Axes, groups: Groups, at: int) -> Tensor:
    """Take a group's part of a mask or of positions. Padding comes last, so that is the start of each length."""
    padding = int(groups.layout.lengths.max()) - groups.shapes[at][1]
    for axis in axes.lengths:
        value = value.narrow(axis, 0, max(1, value.shape[axis] - padding))
    if not axes.has_sequences or len(value) == 1:
        return value
    return value.unflatten(0, (len(groups.layout.lengths), -1)).index_select(0, groups.rows[at]).flatten(0, 1)


def _boundaries(pack: Pack) -> dict[str, Any]:
    """Give them under the names that transformers passes on to its kernels."""
    tokens = torch.arange(len(pack.keys), dtype=torch.int32, device=pack.keys.device)
    owners = torch.searchsorted(pack.boundaries[1:], tokens, right=True, out_int32=True)
    return {"cu_seq_lens_q": pack.boundaries, "cu_seq_lens_k": pack.boundaries, "seq_idx": owners[None]}
