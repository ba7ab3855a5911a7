"""Texts to tokens, as the stock tokenizer call gives them, except that a framing token in a text stays text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Integers, Tokens
from truestep.data.tokens.framing import framing_of

CHUNK = 512


def tokenise(
    inputs: Iterable[tuple[str, ...]], tokenizer: Any, max_length: int | None, *, as_target: bool = False
) -> Iterator[tuple[Tokens, bool]]:
    """The tokens of each text or pair, and whether some were cut off. A translator's targets have their own."""
    inputs = iter(inputs)
    while chunk := list(islice(inputs, CHUNK)):
        _check_room(tokenizer, len(chunk[0]), max_length, "--max-target-length" if as_target else "--max-length")
        encoded = _call(tokenizer, chunk, max_length, as_target)
        ids = encoded["input_ids"]
        cut = set()
        if max_length and (full := [at for at, row in enumerate(ids) if len(row) == max_length]):
            longer = _call(tokenizer, [chunk[at] for at in full], max_length + 1, as_target)["input_ids"]
            cut = {at for at, row in zip(full, longer, strict=True) if len(row) > max_length}
        for at in range(len(chunk)):
            yield _tokens(encoded, at, tokenizer), at in cut


def tokenise_in_windows(
    inputs: Iterable[tuple[str, ...]], tokenizer: Any, max_length: int | None
) -> Iterator[tuple[tuple[Tokens, ...], bool]]:
    """The fewest sequences that hold each text or pair, and whether the shorter text of a pair was cut even so."""
    inputs = iter(inputs)
    while chunk := list(islice(inputs, CHUNK)):
        _check_room(tokenizer, len(chunk[0]), max_length)
        encoded = _call(tokenizer, chunk, None, return_special_tokens_mask=True)
        for at, texts in enumerate(chunk):
            whole = _tokens(encoded, at, tokenizer)
            if max_length is None or len(whole.ids) <= max_length:
                yield (whole,), False
                continue
            parts = [np.flatnonzero(np.logical_not(encoded["special_tokens_mask"][at]))]
            if len(texts) == 2:
                (first,) = _call(tokenizer, [texts[:1]], None, add_special_tokens=False)["input_ids"]
                parts = np.split(parts[0], [len(first)])
            yield _windows(whole, parts, max_length)


def _windows(whole: Tokens, texts: Sequence[Integers], max_length: int) -> tuple[tuple[Tokens, ...], bool]:
    """`texts` are the positions of each text's tokens. The longer is divided, and all else stands in every window."""
    special = np.setdiff1d(np.arange(len(whole.ids)), np.concatenate(texts))
    shorter, longer = sorted([*texts, special[:0]], key=len)[-2:]
    repeated = shorter[: (max_length - len(special)) // 2]
    room = max_length - len(special) - len(repeated)
    # Equal parts, since a last window of a few tokens would count as much in the mean as a full one.
    parts = np.array_split(longer, math.ceil(len(longer) / room))
    kept = (np.sort(np.concatenate([special, repeated, part])) for part in parts)
    windows = (Tokens(whole.ids[places], None if whole.types is None else whole.types[places]) for places in kept)
    return tuple(windows), len(repeated) < len(shorter)


@contextmanager
def state_kept(tokenizer: Any) -> Iterator[None]:
    """A call leaves its truncation and padding set on a fast tokenizer, and they would be saved with the model."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        yield
        return
    truncation, padding = backend.truncation, backend.padding
    try:
        yield
    finally:
        backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
        backend.enable_padding(**padding) if padding else backend.no_padding()


def _check_room(tokenizer: Any, texts: int, max_length: int | None, flag: str = "--max-length") -> None:
    fewest = tokenizer.num_special_tokens_to_add(pair=texts == 2) + texts
    if max_length is not None and max_length < fewest:
        raise InputError(f"{flag} {max_length} leaves no room for text; this model needs {fewest} or more.")


def _call(
    tokenizer: Any, chunk: list[tuple[str, ...]], max_length: int | None, as_target: bool = False, **options: bool
) -> Any:
    roles = ("text_target",) if as_target else ("text", "text_pair")
    with state_kept(tokenizer):
        return framing_of(tokenizer).tokenizer_for(chain.from_iterable(chunk))(
            **dict(zip(roles, map(list, zip(*chunk, strict=True)), strict=False)),
            truncation=max_length is not None,
            max_length=max_length,
            return_attention_mask=False,
            verbose=False,
            **options,
        )


def _tokens(encoded: Any, at: int, tokenizer: Any) -> Tokens:
    types = np.array(encoded["token_type_ids"][at] or [0], dtype=np.int8) if "token_type_ids" in encoded else None
    return Tokens(np.array(encoded["input_ids"][at] or [_filler(tokenizer)], dtype=np.int32), types)


def _filler(tokenizer: Any) -> int:
    """The one token of a text that gives none: a model cannot read an empty sequence."""
    return next((token for token in (tokenizer.eos_token_id, tokenizer.unk_token_id) if token is not None), 0)


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a text, and those that it puts after."""
    with state_kept(tokenizer):
        encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
    start = is_added.index(0)
    return ids[:start], ids[start + is_added.count(0) :]
