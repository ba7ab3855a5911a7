"""What the start-up comparison runs: a few short sequences, through a model that is made small for the purpose."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from truestep.core.examples import Example, Tokens
from truestep.core.patching import assigned, wrapped
from truestep.core.pictures import PICTURES, placeholders, views_of
from truestep.core.weights import HALF, is_stored
from truestep.models.architectures import block_stacks, find_blocks, text_model, tower_weights
from truestep.models.wrapped import without_hub_kernels

_LENGTHS = (13, 7, 9)  # The longest is no model's count of heads, nor a factor of its width.
_SOURCE_LENGTHS = (6, 17, 14)  # Neither one of them nor their sum can be taken for a target's.
_MANY = 7
_WINDOW = 3
_WINDOW_NAMES = re.compile(r"(sliding|attention|local|truestep)_(window|attention|chunk)(_size)?|window_size")
_MOST_BLOCKS = 12  # A deeper model runs one block of each kind.


def probe_from(samples: Sequence[Example]) -> list[Example]:
    """Three examples of unequal length. A target only says how many positions are read."""
    sequences = [tokens for example in samples for tokens in example.sequences]
    sources = []
    if sequences[0].read is None and sequences[-1].read is not None:  # Those of an encoder-decoder.
        sources, sequences = sequences[::2], sequences[1::2]
    probe = []
    for row, length in enumerate(_LENGTHS):
        tokens = _resampled(sequences[row % len(sequences)], length, row)
        source = [_resampled(sources[row % len(sources)], _SOURCE_LENGTHS[row], row)] if sources else []
        probe.append(Example(row, (*source, tokens), tokens.read))
    return probe


def widened(probe: Sequence[Example]) -> list[Example]:
    """Repeat the probe up to 7 sequences and 71 tokens. Few of a model's sizes are multiples of either."""
    return [probe[row % len(probe)]._replace(row=row) for row in range(_MANY)]


def picture_probe(samples: Sequence[Example]) -> list[Example]:
    """Cut a sequence off after its first picture and two more tokens, if any has a picture."""
    pictured = (pair for one in samples for pair in zip(one.sequences, views_of(one), strict=True) if pair[1])
    for tokens, views in pictured:
        own = placeholders(tokens.ids, views)[0]
        ids = np.concatenate([tokens.ids[: own[-1] + 1], tokens.ids[:1], tokens.ids[-1:]])
        read = np.array([own[0], len(ids) - 2, len(ids) - 1])
        return [Example(len(_LENGTHS), (Tokens(ids, read=read),), read, {PICTURES: [tuple(views[:1])]})]
    return []


def with_common_start(probe: Sequence[Example]) -> list[Example]:
    """Each sequence begins as the first does."""
    start = probe[0].sequences[0].ids[: min(_LENGTHS) - 2]
    changed = ((one, np.concatenate([start, one.sequences[0].ids[len(start) :]])) for one in with_another_first(probe))
    return [one._replace(sequences=(one.sequences[0]._replace(ids=ids),)) for one, ids in changed]


def plain_input(model: Any) -> dict[str, torch.Tensor]:
    """One short sequence for the stock forward pass, where there is no data at hand."""
    ids = torch.arange(5, 5 + _LENGTHS[1])[None] % model.config.get_text_config().vocab_size
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def _resampled(tokens: Tokens, length: int, first_read: int) -> Tokens:
    ids, types, read = tokens
    places = np.arange(length) * len(ids) // length
    read = None if read is None else np.arange(first_read, length, 3)
    return Tokens(ids[places], None if types is None else types[places], read)


def with_another_first(probe: Sequence[Example]) -> list[Example]:
    """The first example's tokens change, and its lengths stay."""
    changed = (one._replace(ids=np.where(one.ids > 4, one.ids - 1, one.ids + 1)) for one in probe[0].sequences)
    return [probe[0]._replace(sequences=tuple(changed)), *probe[1:]]


@contextmanager
def short_windows(model: Any) -> Iterator[None]:
    """A window that is longer than the probe would hide that it is ignored."""
    text = text_model(model)
    holders = [text.config, *text.modules()]
    usual = None
    with suppress(Exception):  # A config that has one for each layer refuses to give one for all.
        usual = text.config.sliding_window
    windows = [
        (holder, name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if _WINDOW_NAMES.fullmatch(name) and type(value) is int
    ]
    with ExitStack() as stack:
        for holder, name, value in windows:
            # Some models keep the same window as a reach, one less, or as a width, twice that.
            if type(usual) is int and abs(value - usual) <= 1:
                stack.enter_context(assigned(holder, name, value - max(0, usual - _WINDOW)))
            elif value > 2 * _WINDOW:
                stack.enter_context(assigned(holder, name, 2 * _WINDOW))
        yield


@contextmanager
def abridged(model: Any, device: torch.device, *, towers: bool = False) -> Iterator[None]:
    """With one block of each kind on `device`, and the others passed over. A strategy may never put all of it there."""
    blocks = find_blocks(model)
    config = text_model(model).config
    kept = set(blocks)
    if len(blocks) > _MOST_BLOCKS and not getattr(config, "num_kv_shared_layers", 0):
        types = getattr(config, "layer_types", None) or [None] * len(blocks)
        kinds = ((kind, *map(type, block.modules())) for kind, block in zip(types, blocks, strict=False))
        # A stack's first stays, since it shows what a block returns.
        firsts = (block for stack in block_stacks(model) for block in stack[:2])
        kept = {*dict(zip(kinds, blocks, strict=False)).values(), *firsts, blocks[-1]}
    latest: list[Any] = []

    def run(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        latest[:] = [stock(*args, **kwargs)]
        return latest[0]

    def pass_over(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return latest[0]

    def tensors(modules: Sequence[nn.Module]) -> set[torch.Tensor]:
        return {tensor for module in modules for tensor in (*module.parameters(), *module.buffers())}

    idle = tensors(blocks) - tensors([*kept]) | set(() if towers else tower_weights(model))
    with ExitStack() as stack:
        stack.enter_context(without_hub_kernels(model))
        stack.enter_context(wrapped((block, run if block in kept else pass_over) for block in dict.fromkeys(blocks)))
        for tensor in tensors([model]) - idle:
            # A caller's model may compute in half precision, whose rounding would pass for a difference.
            dtype = torch.float32 if tensor.dtype in HALF and not is_stored(tensor) else tensor.dtype
            stack.enter_context(assigned(tensor, "data", tensor.data.to(device, dtype)))
        yield
