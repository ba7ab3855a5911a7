"""A question with its passage, in windows that overlap so that each answer is whole in one of them."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Integers, Tokens
from truestep.data.tokens.framing import framing_of
from truestep.data.tokens.tokenise import CHUNK, state_kept

_OVERLAP = 128  # Tokens, but no more than half of those that a window has of the passage.
Text = tuple[Integers, Integers]  # Its tokens, and their offsets.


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
    """Divide each (question, passage). A passage is tokenised once, however many questions it has.

    Every position is read, since the loss is a softmax over a whole window.
    """
    if not tokenizer.is_fast:
        raise InputError("this model's tokenizer cannot tell where its tokens stand in a text. Choose another model.")
    room = max_length - tokenizer.num_special_tokens_to_add(pair=True)
    if room < 2:
        fewest = max_length - room + 2
        raise InputError(f"--max-length {max_length} leaves no room for text; this model needs {fewest} or more.")
    frame, passages, pairs = _Frame(tokenizer), dict[str, Text](), iter(pairs)
    while chunk := list(islice(pairs, CHUNK)):
        new = [passage for passage in dict.fromkeys(pair[1] for pair in chunk) if passage not in passages]
        passages.update(zip(new, _tokenised(new, tokenizer), strict=True))
        for (question, _), pair in zip(_tokenised([pair[0] for pair in chunk], tokenizer), chunk, strict=True):
            yield _divided(question, *passages[pair[1]], frame, room)


def _tokenised(texts: list[str], tokenizer: Any) -> Iterator[Text]:
    if not texts:
        return
    with state_kept(tokenizer):
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = framing_of(tokenizer).tokenizer_for(texts)(texts, **options)
    for ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
        yield np.array(ids, dtype=np.int32), np.array(offsets, dtype=np.int32).reshape(-1, 2)


class _Frame:
    """The special tokens and the token types that a tokenizer gives a pair of texts."""

    def __init__(self, tokenizer: Any) -> None:
        with state_kept(tokenizer):
            sample = tokenizer("a", "a")
        owners = sample.sequence_ids()
        # A place for each special token, and one for each text.
        places = [at for at, owner in enumerate(owners) if owner is None or owners.index(owner) == at]
        self._owners, self._ids = [owners[at] for at in places], [sample["input_ids"][at] for at in places]
        self._types = np.array(sample["token_type_ids"], dtype=np.int8)[places] if "token_type_ids" in sample else None

    def around(self, *texts: Integers) -> tuple[Tokens, int]:
        """Make the sequence of two texts, and say where the second begins."""
        parts = [[own] if owner is None else texts[owner] for own, owner in zip(self._ids, self._owners, strict=True)]
        sizes, ids = [len(part) for part in parts], np.concatenate(parts, dtype=np.int32)
        if not len(ids):  # A model cannot read an empty sequence.
            return Tokens(np.zeros(1, dtype=np.int32), None, np.arange(1)), 0
        types = None if self._types is None else self._types.repeat(sizes)
        return Tokens(ids, types, np.arange(len(ids))), sum(sizes[: self._owners.index(1)])


def _divided(question: Integers, passage: Integers, offsets: Integers, frame: _Frame, room: int) -> Windowed:
    kept = question[: max(room // 2, room - len(passage))]
    size = max(1, room - len(kept))
    overlap = min(_OVERLAP, size // 2)
    sequences, windows = [], []
    for first in range(0, max(1, len(passage) - overlap), size - overlap):
        tokens, position = frame.around(kept, own := passage[first : first + size])
        sequences.append(tokens)
        windows.append(Window(len(tokens.ids), position if len(own) else 0, first, len(own)))
    return Windowed(tuple(sequences), tuple(windows), offsets, len(kept) < len(question))
