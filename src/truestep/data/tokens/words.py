"""Which tokens each word has."""

from collections.abc import Iterator, Sequence
from typing import Any

from truestep.core.examples import Record
from truestep.core.messages import Note
from truestep.data.tokens.framing import framing_of
from truestep.data.tokens.tokenise import CHUNK, state_kept


def add_prefix_space(tokenizer: Any) -> list[Note]:
    """Make a byte-level tokenizer put the space before a word itself, so that the saved one gives our tokens."""
    from tokenizers import normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not _needs_space(tokenizer):
        return []
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        # Some classes load the backend as it was saved, and others build it anew from their arguments.
        backend.pre_tokenizer.add_prefix_space = tokenizer.add_prefix_space = True
        tokenizer.init_kwargs["add_prefix_space"] = True
    elif type(tokenizer) is PreTrainedTokenizerFast:
        # After another splitter, that option would put a space before each piece of a word.
        earlier = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([*earlier, normalizers.Prepend(" ")])
    else:
        name = type(tokenizer).__name__
        return [Note(f"{name} adds no prefix space. In stock transformers, put a space before each text.")]
    return []


def _needs_space(tokenizer: Any) -> bool:
    """Byte-level tokenizers tell a word's start from its middle only by the space before it."""
    single, double = _encode(["a", "a a"], tokenizer)
    return single * 2 != double


def _encode(words: list[str], tokenizer: Any) -> list[list[int]]:
    with state_kept(tokenizer):
        literal = framing_of(tokenizer).tokenizer_for(words)
        return literal(words, add_special_tokens=False, verbose=False)["input_ids"] if words else []


def tokens_by_word(records: Sequence[Record], tokenizer: Any) -> Iterator[list[list[int]]]:
    """Each record's words, each as the tokens that it has in running text, and never as none."""
    space = " " if _needs_space(tokenizer) else ""
    stand_in = next(token for token in (tokenizer.unk_token_id, tokenizer.eos_token_id, 0) if token is not None)
    for start in range(0, len(records), CHUNK):
        chunk = records[start : start + CHUNK]
        words = list({word for record in chunk for word in record.texts})
        tokens = dict(zip(words, _encode([space + word for word in words], tokenizer), strict=True))
        yield from ([tokens[word] or [stand_in] for word in record.texts] for record in chunk)


def windows(words: list[list[int]], room: int) -> Iterator[list[list[int]]]:
    """Runs of whole words that fit in `room` tokens. A word that alone is too long keeps its start."""
    window: list[list[int]] = []
    used = 0
    for word in words:
        if window and used + len(word) > room:
            yield window
            window, used = [], 0
        window.append(word[:room])
        used += len(word)
    yield window
