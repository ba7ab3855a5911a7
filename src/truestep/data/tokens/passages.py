"""A question with its passage, in windows that overlap so that each answer is whole in one of them."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Integers, Tokens
from truestep.data.tokens.framing import framing_of
from truestep.data.tokens.tokenise import CHUNK, state_kept

_OVERLAP = 128  # Tokens, but no more than half of those that a window has of the passage.


class Window(NamedTuple):
    """Which of a sequence's tokens are the passage's."""

    length: int  # Of the whole sequence.
    position: int  # Where the passage's tokens begin in it,
    first: int  # which of them stands there,
    count: int  # type: ignore[assignment]  # and how many follow.


class Windowed(NamedTuple):
    sequences: tuple[Tokens, ...]
    windows: tuple[Window, ...]
    offsets: Integers  # For each of the passage's tokens, its first character and the one after its last.
    is_cut: bool  # Whether the question was too long.


def in_windows(pairs: Iterable[tuple[str, ...]], tokenizer: Any, max_length: int) -> Iterator[Windowed]:
    """From (question, passage). Every position is read, since the loss is a softmax over a whole window."""
    if not tokenizer.is_fast:
        raise InputError("this model's tokenizer cannot tell where its tokens stand in a text. Choose another model.")
    room = max_length - tokenizer.num_special_tokens_to_add(pair=True)
    if room < 2:
        fewest = max_length - room + 2
        raise InputError(f"--max-length {max_length} leaves no room for text; this model needs {fewest} or more.")
    pairs = iter(pairs)
    while chunk := list(islice(pairs, CHUNK)):
        with state_kept(tokenizer):
            encoded = framing_of(tokenizer).tokenizer_for(chain.from_iterable(chunk))(
                *map(list, zip(*chunk, strict=True)),
                return_offsets_mapping=True,
                return_attention_mask=False,
                verbose=False,
            )
        for at in range(len(chunk)):
            types = np.array(encoded["token_type_ids"][at], dtype=np.int8) if "token_type_ids" in encoded else None
            whole = Tokens(np.array(encoded["input_ids"][at], dtype=np.int32), types)
            offsets = np.array(encoded["offset_mapping"][at], dtype=np.int32).reshape(-1, 2)
            yield _divided(whole, np.array(encoded.sequence_ids(at), dtype=float), offsets, room)


def _divided(whole: Tokens, parts: Any, offsets: Integers, room: int) -> Windowed:
    """`parts` is 0 for the question's tokens, 1 for the passage's, and NaN for special ones."""
    if not len(whole.ids):  # A model cannot read an empty sequence.
        return _divided(Tokens(np.zeros(1, dtype=np.int32)), np.zeros(1), np.zeros((1, 2), dtype=np.int32), room)
    special, question, passage = map(np.flatnonzero, (np.isnan(parts), parts == 0, parts == 1))
    kept = question[: max(room // 2, room - len(passage))]
    size = max(1, room - len(kept))
    overlap = min(_OVERLAP, size // 2)
    sequences, windows = [], []
    for first in range(0, max(1, len(passage) - overlap), size - overlap):
        own = passage[first : first + size]
        places = np.sort(np.concatenate([special, kept, own]))
        types = None if whole.types is None else whole.types[places]
        sequences.append(Tokens(whole.ids[places], types, np.arange(len(places))))
        windows.append(Window(len(places), int(np.searchsorted(places, own[0])) if len(own) else 0, first, len(own)))
    return Windowed(tuple(sequences), tuple(windows), offsets[passage], len(kept) < len(question))
