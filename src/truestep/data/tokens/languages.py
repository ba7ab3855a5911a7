"""The tokens with which a translator such as NLLB, M2M100 or mBART marks a text's language."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from truestep.core.errors import InputError, require
from truestep.core.settings import suggestion
from truestep.readers.formats.cells import listing, quote
from truestep.readers.sources import Told

_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}")
_FARTHEST = 6  # By CLDR's distances: another region, and no other language.


class Languages:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = {text: token for text, token in tokenizer.get_added_vocab().items() if _CODE.fullmatch(text)}
        self.ids: dict[str, int] = getattr(tokenizer, "lang_code_to_id", {}) | added
        self.code = cache(self._code)

    @classmethod
    def of(cls, tokenizer: Any) -> "Languages | None":
        return cls(tokenizer) if hasattr(tokenizer, "set_tgt_lang_special_tokens") else None

    def _code(self, told: Told, usual: str | None) -> str | None:
        """Find the model's code for what a row says of a side's language. `usual` holds where it says nothing else."""
        named = None if told.firm else self._in_name(told.column)
        if named and usual and named.partition("_")[0] == usual.partition("_")[0] and named not in told.column:
            return usual  # A column "zh" does not say in which script.
        if not (written := told.firm or named or told.general):
            return usual
        if (code := self._nearest(written)) is None:
            hint = suggestion(written, self.ids) or f" It has {listing(self.ids, 4)}."
            raise InputError(f"{quote(written)} is not the code of a language that the model has.{hint}")
        return code

    @contextmanager
    def set_to(self, source: str | None, target: str | None) -> Iterator[None]:
        earlier = self.tokenizer.src_lang, self.tokenizer.tgt_lang
        self.tokenizer.src_lang, self.tokenizer.tgt_lang = source or earlier[0], target or earlier[1]
        try:
            yield
        finally:
            self.tokenizer.src_lang, self.tokenizer.tgt_lang = earlier

    def _in_name(self, column: str) -> str | None:
        """Find the language in a name such as `translation.de`, `en_text` or `sentence_deu_Latn`."""
        last = column.rpartition(".")[2]
        if whole := _CODE.search(last) or re.fullmatch(r"[a-z]{2}[-_][A-Z]\w{1,3}", last):
            return self._nearest(whole[0])
        stems = {code.partition("_")[0] for code in self.ids}
        words = re.split(r"[\W_]+", last.lower())
        words = [word for word in words if len(word) == 2 or word in stems]
        usable = [word for word in words if word == last.lower() or word not in ("id", "to", "no", "is", "as", "or")]
        return next(filter(None, map(self._nearest, usable)), None) if len(usable) == 1 else None

    def _nearest(self, written: str) -> str | None:
        if written in self.ids:
            return written
        langcodes = require("langcodes", "seq2seq")
        with suppress(langcodes.LanguageTagError):
            found, _ = langcodes.closest_match(written, list(filter(langcodes.tag_is_valid, self.ids)), _FARTHEST)
            return found if found in self.ids else None
        return None
