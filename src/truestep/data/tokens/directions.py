"""Tokenises sources and targets for an encoder-decoder: each in its language, and each target with an end."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from truestep.core.errors import InputError, located
from truestep.core.examples import Integers, Record, Schema, Tokens
from truestep.core.messages import Note
from truestep.core.settings import flag
from truestep.data.tokens.languages import Languages
from truestep.data.tokens.tokenise import special_tokens, tokenise
from truestep.readers.formats.cells import USE_MAP, listing
from truestep.readers.sources import Told

Direction = tuple[str | None, str | None]  # The codes of the source's language and the target's.
_SIDES = ("source_lang", "target_lang")


class Directions:
    def __init__(self, schema: Schema, tokenizer: Any) -> None:
        self.schema, self.tokenizer, self.languages = schema, tokenizer, Languages.of(tokenizer)
        after = special_tokens(tokenizer)[1]
        # BERT's tokenizer has no end token, and its separator does as well.
        self.end: Any = next(iter(after[:1]), None) if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if self.end is None:
            raise InputError("this model's tokenizer has no end token, so the model could not learn to stop.")
        self._adds_end = self.end not in after

    def of(self, record: Record) -> Direction:
        """Find a row's languages. None stands for the model's own."""
        if self.languages is None:
            return None, None
        with located(record.place or "an input"):
            sides = zip(record.details or (Told(), Told()), _SIDES, strict=True)
            source, target = (self.languages.code(told, self.schema.options.get(side)) for told, side in sides)
        return source, target

    def usual(self, train: Sequence[Record]) -> dict[str, Any]:
        """Choose the languages that the saved model takes where a row does not say."""
        if self.languages is None:
            if asked := [side for side in _SIDES if side in self.schema.options and train]:
                raise InputError(f"{flag(asked[0])} has no effect: this model has no language tokens. Leave it out.")
            return {}
        ((source, target), _), *_ = Counter(map(self.of, train or [Record(())])).most_common(1)
        return dict(zip(_SIDES, (source or self.tokenizer.src_lang, target or self.tokenizer.tgt_lang), strict=True))

    def notes(self, records: Sequence[Record]) -> Iterator[Note]:
        told = [record.details for record in records if record.details]
        if self.languages is not None:
            own = self.tokenizer.src_lang, self.tokenizer.tgt_lang
            pairs = Counter(f"{source or own[0]} to {target or own[1]}" for source, target in map(self.of, records))
            is_own = list(pairs) == [" to ".join(map(str, own))]
            yield Note(f"Languages: {listing(pairs, 6)} (--source-lang, --target-lang).", rewrites=not is_own)
        elif len({target.firm for _, target in told}) > 1:
            lack = "the rows ask for several target languages, and this model has no tokens for languages"
            yield Note(f"{lack}. Write each row's language into its source, and drop that column. {USE_MAP}", "refusal")
        elif any(side.firm or side.general for sides in told for side in sides):
            yield Note("This model has no tokens for languages, so the columns or flags that name them are not used.")
        if self._adds_end:
            yield Note("The tokenizer adds no end token, so each target gets one.", rewrites=True)

    def sources(self, records: Sequence[Record]) -> list[tuple[Tokens, bool]]:
        return self._tokenised(records, self.schema.max_length, as_target=False)

    def targets(self, records: Sequence[Record]) -> Iterator[tuple[Integers, bool]]:
        limit = self.schema.max_target_length and self.schema.max_target_length - self._adds_end
        for tokens, is_cut in self._tokenised(records, limit, as_target=True):
            yield np.append(tokens.ids, np.int32(self.end)) if self._adds_end else tokens.ids, is_cut

    def marked(self, target: str) -> tuple[int, list[int]]:
        """Give a target language's token, and a short target that is marked with it."""
        assert self.languages is not None
        with self.languages.set_to(None, target):
            ((sample, _),) = tokenise([("a",)], self.tokenizer, None, as_target=True)
        return self.languages.ids[target], sample.ids.tolist()

    def _tokenised(self, records: Sequence[Record], limit: int | None, as_target: bool) -> list[tuple[Tokens, bool]]:
        groups, found = defaultdict[Direction, list[int]](list), dict[int, tuple[Tokens, bool]]()
        for row, record in enumerate(records):
            groups[self.of(record)].append(row)
        for direction, rows in groups.items():
            with self.languages.set_to(*direction) if self.languages else nullcontext():
                if as_target and self.languages and not self.tokenizer.tgt_lang:
                    raise InputError(
                        "this model marks each text with its language, and nothing tells the targets'. Give "
                        f"--target-lang and --source-lang, with codes such as {listing(self.languages.ids, 3)}."
                    )
                texts = ((records[row].target,) if as_target else records[row].texts for row in rows)
                found.update(zip(rows, tokenise(texts, self.tokenizer, limit, as_target=as_target), strict=True))
        return [found[row] for row in range(len(records))]
