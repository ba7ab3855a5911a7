"""The packed path: the model's stock forward pass over a flat run of real tokens.

The wrappers are installed once, and take all that they need from the current `Pack`:

- the base model takes the pack for its input, and hands the stock head only the rows that the loss reads;
- attention, through transformers' `AttentionInterface`, stays within each sequence;
- any other module that mixes tokens gets the sequences apart;
- dropout is keyed, and where there is none, sequences that start alike share those tokens;
- the last block skips the rows that nothing reads.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from truestep.core.examples import IGNORED, Integers
from truestep.core.forward import Request
from truestep.core.patching import Wrapper, assigned
from truestep.models.architectures import architecture_of
from truestep.models.call import current
from truestep.models.dropout import rates
from truestep.models.keyed import KeyedDropout
from truestep.models.layout import Layout, extended
from truestep.models.onednn import faster_layers
from truestep.models.packed.adapters import adapted, is_plain_adapter
from truestep.models.packed.groups import Groups, like_lengths
from truestep.models.packed.interface import implementation_for
from truestep.models.packed.mixers import Mixers
from truestep.models.packed.pack import Pack, Padding, last_tokens, positions_after_padding
from truestep.models.packed.prefixes import Prefixes, find_prefixes
from truestep.models.packed.sizes import Size
from truestep.models.packed.tiles import in_tiles
from truestep.models.parts import Kind
from truestep.models.rotary import fixed_rotary_length
from truestep.models.runner import Runner

_PRUNE_BELOW = 0.8  # With a larger share of the rows read, gathering and scattering them costs what it saves.
_GPU_PRUNE_FROM = 8192  # Below this many tokens a GPU waits for kernel launches, and pruning adds some.


class PackedRunner(Runner):
    name = "packed"
    memory_margin = 1.75
    draws_masks = False
    most_fill = 1.0  # Lower, it gives the mixers fewer groups with more padding.

    def __init__(
        self,
        model: Any,
        *,
        prunes: bool = True,
        mixers: Mapping[nn.Module, Kind] | None = None,
        tokenwise: Sequence[nn.Module] = (),
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.mixers = Mixers(mixers or {})
        self.tiled = tokenwise
        self.dropout = KeyedDropout(model, self.blocks, self.sites, self.seed)
        self.architecture = architecture_of(model)
        self.pooling = self.architecture.pooling
        self.pruned = self.architecture.pruned if prunes else ()
        self.prunes_from = _GPU_PRUNE_FROM if self.device.type == "cuda" else 0
        self.linear_layers = faster_layers(self.blocks)
        self.can_share = False  # Until the start-up comparison has tried it.
        self.fixed_rotary_length = fixed_rotary_length(model)
        self._rates = rates(model)

    def cost(self, tokens: int, sequences: int, longest: int) -> int:
        return tokens

    @property
    def varies_by(self) -> str | None:
        """Name what graphs and compiled blocks would need, if its passes follow the sequences' lengths."""
        return "a model in which attention alone mixes tokens" if self.mixers.kinds else None

    def shares_prefixes(self, request: Request) -> bool:
        drops = any(module.training and getattr(module, name) > 0 for module, name in self._rates)
        return self.can_share and not (drops or request.noise)

    def inputs(self, layout: Layout, request: Request, targets: np.ndarray | None, size: Size | None = None) -> Pack:
        """With a `size`, sequences and rows read that have no weight fill it up."""
        filling = np.zeros(0, dtype=int) if size is None else size.filling(layout)
        is_alike = layout.types is None and layout.lengths.max() <= self.fixed_rotary_length
        may_share = size is None and is_alike and self.shares_prefixes(request)
        shared = find_prefixes(layout) if may_share else None
        tokens = layout.size + int(filling.sum()) if shared is None else len(shared[1])

        def by_token(values: np.ndarray | None, fill: int = 0) -> Any:
            if values is None:
                return None
            return extended(values, tokens, fill) if shared is None else values[shared[1]]

        def in_pack(places: np.ndarray) -> np.ndarray:
            return places if shared is None else shared[0][places]

        def by_row(values: np.ndarray, fill: int) -> np.ndarray:
            passes = np.split(values, layout.passes)
            return values if size is None else np.concatenate([extended(rows, size.rows, fill) for rows in passes])

        positions = layout.positions
        if self.architecture.positions_follow_padding:
            positions = positions_after_padding(layout, self.padding or 0)
        pooled = last_tokens(layout, self.padding) if self.pooling == "last" else layout.starts
        read, owners = in_pack(pooled if layout.read is None else layout.read), None
        if size is not None:
            # Pruning would give a token that is read twice its gradient twice. If all are read, nothing is pruned.
            read = by_row(read, int(np.bincount(read, minlength=tokens).argmin()))
        if layout.read is None and self.pooling == "mean":
            rows = np.flatnonzero(by_row(np.ones(len(pooled), dtype=bool), False))
            owners = by_token(np.repeat(rows, layout.lengths), len(read))
        boundaries = np.cumsum([0, *layout.lengths, *filling], dtype=np.int32)
        pays_to_prune = size is not None or tokens >= self.prunes_from
        reads_all = owners is not None or "routing" in request.outputs
        return Pack(
            input_ids=self.upload(by_token(layout.ids)[None]),
            position_ids=self.upload(by_token(positions)[None]),
            token_type_ids=self.upload(None if layout.types is None else by_token(layout.types)[None]),
            boundaries=self.upload(boundaries),
            host_boundaries=torch.from_numpy(boundaries),
            keys=self.upload(by_token(layout.token_keys, 1)[:, None]),
            read=self.upload(read),
            owners=self.upload(owners),
            noise=self.upload(by_token(self.noise(layout, request))),
            targets=self.upload(None if targets is None else by_row(targets, IGNORED)),
            token_rows=self.upload(in_pack(np.arange(layout.first_pass_size)) if request.reads_tokens else None),
            outputs=request.outputs,
            longest=torch.tensor(layout.lengths.max() if size is None else size.longest),
            prunes=pays_to_prune and not reads_all and 0 < len(read) < _PRUNE_BELOW * tokens,
            prefixes=shared and Prefixes(self.upload(shared[0]), self.upload(shared[1]), torch.from_numpy(shared[2])),
            distinct_read=self.upload(shared and np.unique(read)),
            groups=self._groups(layout, shared) if self.mixers.kinds else None,
            padded=self.padding_of(layout, request, shared),
        )

    def padding_of(self, layout: Layout, request: Request, shared: tuple[Integers, ...] | None) -> Padding | None:
        return None

    def _groups(self, layout: Layout, shared: tuple[Integers, ...] | None) -> Groups:
        everyone: Integers = np.arange(len(layout.lengths))
        members = [everyone] if self.calls_once else like_lengths(layout.lengths, self.device, self.most_fill)
        return Groups.of(layout, members, self.device, shared)

    def call_model(self, inputs: Pack) -> Any:
        # The head sees one token for each row read.
        return self.model(input_ids=inputs.read.new_zeros(len(inputs.read), 1), return_dict=True)

    def rows_read(self, values: Tensor, inputs: Pack) -> Tensor:
        return values.flatten(0, -2)

    def feeding(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        """Yield the wrappers that give the body its input."""
        yield self.architecture.body, _feed

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        yield from self.feeding()
        yield self.architecture.read_after, _select
        yield from self.dropout.wrappers()
        yield from self.linear_layers if self.device.type == "cpu" else ()
        for module in self.model.modules():
            if isinstance(module, NewGELUActivation):
                yield module, _fused_gelu
            elif is_plain_adapter(module):
                yield module, partial(adapted, module)
        yield from self.mixers.wrappers()
        yield from ((module, partial(in_tiles, module)) for module in self.tiled)
        yield from ((self.blocks[-1].get_submodule(path), _prune) for path in self.pruned)
        yield from super().wrappers()

    def changes(self) -> Iterator[AbstractContextManager[None]]:
        yield from super().changes()
        config = self.model.config.get_text_config()
        yield assigned(config, "_attn_implementation_internal", implementation_for(self.model))
        yield from (assigned(module, "keyed_dropout_site", site) for module, site in self.sites.items())


def _feed(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (call := current.call) is None:
        return stock(*args, **kwargs)
    pack: Pack = call.inputs
    types = {} if pack.token_type_ids is None else {"token_type_ids": pack.token_type_ids}
    return stock(
        input_ids=pack.input_ids,
        position_ids=pack.position_ids,
        # Nothing reads the mask, but without one GPT-2 searches the input for padding, which makes the host wait.
        attention_mask=torch.ones_like(pack.input_ids),
        use_cache=False,
        return_dict=True,
        **types,
    )


def _select(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = stock(*args, **kwargs)
    if (call := current.call) is not None:
        output.last_hidden_state = call.inputs.select(output.last_hidden_state)
        call.on_rows_read = True
    return output


def _prune(stock: Callable[..., Tensor], *inputs: Tensor, **kwargs: Any) -> Tensor:
    """The other rows come out as zeros, which keeps the shapes that the stock block expects."""
    if (call := current.call) is None or not (isinstance(call.inputs, Pack) and call.inputs.prunes):
        return stock(*inputs, **kwargs)
    pack: Pack = call.inputs
    read, call.on_rows_read = pack.read if pack.distinct_read is None else pack.distinct_read, True
    rows = stock(*[tensor.index_select(1, read) for tensor in inputs], **kwargs)
    call.on_rows_read = False
    return rows.new_zeros(1, inputs[0].shape[1], rows.shape[-1]).index_copy_(1, read, rows)


def _fused_gelu(stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    return stock(values) if current.call is None else F.gelu(values, approximate="tanh")
