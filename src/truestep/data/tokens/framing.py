"""Keeps the tokens that frame a text or a turn out of the user's text, where their spelling is text like any other.

A tokenizer finds its added tokens anywhere. `split_special_tokens` is no cure: it would also split <think> and a
template's own tokens, and a Unigram model still finds </s> among its pieces. So rows that spell a framing token go
through a copy of the tokenizer, in which those tokens have other spellings and the same ids.
"""

import copy
import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

from truestep.readers.formats.cells import quote

# Of special tokens that the tokenizer gives no role, without their punctuation.
_NAMES = re.compile(
    r"(begin|start|end)(of)?(text|turn|sentence|headerid)?|im(start|end|sep)|eo[tm](id)?|s|[be]os|pad"
    r"|system|developer|user|assistant"
    r"|((start|end)of|faketokenaround)?image(pad|softtoken)?|vision(start|end)|videopad"
)
# Characters for private use, one for each token: as it stands in a user's text, and in the copy's vocabulary.
_ESCAPED, _RENAMED = 0x10E000, 0x10F000


class Framing:
    """A tokenizer's start, end, padding and role tokens. `more` are those that its chat template writes."""

    def __init__(self, tokenizer: Any, more: Iterable[str] = ()) -> None:
        self.tokenizer, added = tokenizer, tokenizer.added_tokens_decoder.values()
        roles = {getattr(tokenizer, f"{role}_token") for role in ("bos", "eos", "pad", "cls", "sep")} | set(more)
        tokens = sorted(
            token.content
            for token in added
            if len(token.content) > 2  # Some pad with "!".
            and (token.content in roles or (token.special and _NAMES.fullmatch(_letters(token.content))))
        )
        self.pattern = _any_of(tokens)
        # Each is as long as its token, so that offsets hold.
        self._escaped = {token: chr(_ESCAPED + at) * len(token) for at, token in enumerate(tokens)}
        self._renamed = {token: chr(_RENAMED + at) * len(token) for at, token in enumerate(tokens)}
        self._unescaped = {escaped: token for token, escaped in self._escaped.items()}
        self._escapes = _any_of(self._unescaped)
        self._copies: dict[str, Any] = {}

    def tokenizer_for(self, texts: Iterable[str]) -> Any:
        """Return a tokenizer that finds no framing token in these texts, and adds the usual ones around them."""
        if not any(map(self.pattern.search, texts)):
            return self.tokenizer
        return self._copy()

    def escaped(self, value: Any) -> Any:
        """Hide the framing tokens in a text, or in all texts of a nested value, before a template adds its own."""
        if isinstance(value, str):
            return self.pattern.sub(lambda found: self._escaped[found[0]], value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, rendered: str, **options: Any) -> Any:
        """Tokenise what a template has made of `escaped` texts."""
        tokenizer = self.tokenizer
        if self._escapes.search(rendered):
            rendered = self.pattern.sub(lambda found: self._renamed[found[0]], rendered)
            tokenizer, rendered = self._copy(), self._escapes.sub(lambda found: self._unescaped[found[0]], rendered)
        return tokenizer(rendered, add_special_tokens=False, verbose=False, **options)

    def _copy(self) -> Any:
        original = self.tokenizer
        if (backend := getattr(original, "backend_tokenizer", None)) is None:
            return partial(original, split_special_tokens=True)
        # A task or a user may change these.
        state = f"{backend.normalizer}{backend.pre_tokenizer}{backend.post_processor}{len(original.get_added_vocab())}"
        if state not in self._copies:
            self._copies[state] = other = copy.copy(original)
            other._tokenizer = type(backend).from_str(json.dumps(self._with_other_names(backend)))
            other.convert_tokens_to_ids = original.convert_tokens_to_ids
        return self._copies[state]

    def _with_other_names(self, backend: Any) -> dict[str, Any]:
        content, names = json.loads(backend.to_str()), self._renamed
        keeps_names = backend.normalizer is None or chr(_RENAMED) in backend.normalizer.normalize_str(chr(_RENAMED))
        for token in content["added_tokens"]:
            if token["content"] in names:
                token.update(content=names[token["content"]], normalized=token["normalized"] and keeps_names)
        model = content["model"]
        if isinstance(model["vocab"], list):  # A Unigram model's pieces, with their scores.
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(piece, piece): index for piece, index in model["vocab"].items()}
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
        return content


def framing_of(tokenizer: Any, more: frozenset[str] = frozenset()) -> Framing:
    return _cached(tokenizer, more, tokenizer.eos_token, tokenizer.pad_token)


@lru_cache(maxsize=4)
def _cached(tokenizer: Any, more: frozenset[str], *roles: str | None) -> Framing:
    return Framing(tokenizer, more)


def stays_text(token: str) -> str:
    return f"a text holds {quote(token)}, which the model gets as text and not as its control token"


def _letters(token: str) -> str:
    return re.sub(r"[\W_]", "", token).lower()


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
