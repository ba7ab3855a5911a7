"""A corpus as examples: its documents cut into sequences, which are read from the cache when a step wants them."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import call
from pathlib import Path
from typing import Any

import numpy as np

from truestep.core.cache import build_once
from truestep.core.errors import InputError
from truestep.core.examples import Example, Examples, Integers, Schema, Tokens
from truestep.core.keys import generator
from truestep.core.messages import plural, say, warn
from truestep.core.settings import Source
from truestep.data.corpus.cache import OFFSET, TOKEN, tokenised
from truestep.data.corpus.documents import Documents
from truestep.data.corpus.settings import CorpusSettings
from truestep.data.holdout import DEFAULT_MOST, DEFAULT_SHARE
from truestep.data.mixture import Share, holdout_names, shares_of
from truestep.data.tokens.tokenise import special_tokens
from truestep.readers.formats.hub import other_splits
from truestep.readers.formats.set_names import named_sets

_DOCUMENTS_AT_ONCE = 1 << 16
# Runs an action on one process, and gives its result to all.
Once = Callable[[Callable[[], Path]], Path]


class Corpus:
    """Implements `Examples`. A sequence never spans two documents, and a document's short remainder is kept.

    For the masked objective, each sequence stands between the tokenizer's special tokens. For the causal one, each
    document begins as the tokenizer begins a text and closes with the end token.
    """

    def __init__(self, folder: Path, schema: Schema, tokenizer: Any, causal: bool) -> None:
        assert schema.max_length is not None
        self.is_causal = causal
        self.before, self.after = special_tokens(tokenizer)
        if self.is_causal:
            if (end := tokenizer.eos_token_id) is None and not self.after:
                raise InputError("the causal objective ends each document with the end token, and this model has none.")
            self.after = self.after[-1:] if end is None else [end]
        specials = len(self.before) + len(self.after)
        self.width, added = (schema.max_length, specials) if self.is_causal else (schema.max_length - specials, 0)
        if self.width < 1:
            raise InputError(f"--max-length {schema.max_length} leaves no room for text; give {specials + 1} or more.")

        self.tokens = np.memmap(folder / "tokens", TOKEN, mode="r")
        self.starts = np.memmap(folder / "documents", OFFSET, mode="r")
        index = build_once(folder / f"cut-{self.width}-{added}", lambda draft: self._index(draft, added))
        self.first_rows = np.memmap(index / "rows", OFFSET, mode="r")
        self.fingerprint = _digest(folder.name, schema.task, self.width, self.before, self.after)

    def __len__(self) -> int:
        return int(self.first_rows[-1])

    def __getitem__(self, row: int, /) -> Example:
        row = range(len(self))[row]
        document = int(np.searchsorted(self.first_rows, row, side="right")) - 1
        text = self.tokens[self.starts[document] : self.starts[document + 1]]
        start = (row - int(self.first_rows[document])) * self.width
        if not self.is_causal:
            return Example(row, (Tokens(_joined(self.before, text[start : start + self.width], self.after)),), None)

        lead, length = len(self.before), len(self.before) + len(text) + 1
        stop = min(start + self.width, length)
        # A sequence's first token is no target, so an end token that would stand alone takes the one before it along.
        start = min(start, length - 2)
        closing = self.after if stop == length else []
        ids = _joined(self.before[start:], text[max(start - lead, 0) : stop - lead], closing)
        return Example(row, (Tokens(ids, read=np.arange(len(ids) - 1)),), ids[1:])

    def _index(self, folder: Path, added: int) -> None:
        """Write the row of each document's first sequence, and at the end the number of rows."""
        rows = np.zeros(1, OFFSET)
        with (folder / "rows").open("wb") as file:
            file.write(rows.tobytes())
            for first in range(0, len(self.starts) - 1, _DOCUMENTS_AT_ONCE):
                lengths = np.diff(self.starts[first : first + _DOCUMENTS_AT_ONCE + 1]) + added
                rows = rows[-1] + np.cumsum(-(-lengths // self.width))
                file.write(rows.tobytes())


class Part:
    """The `held` rows of a corpus, or all the others. It takes memory for the held ones alone."""

    def __init__(self, corpus: Corpus, held: Integers, *, others: bool) -> None:
        self.corpus, self.held, self.others = corpus, held, others
        self.others_before = held - np.arange(len(held))
        self.fingerprint = _digest(corpus.fingerprint, held.tobytes(), others)

    def __len__(self) -> int:
        return len(self.corpus) - len(self.held) if self.others else len(self.held)

    def __getitem__(self, row: int, /) -> Example:
        row = range(len(self))[row]
        place = row + np.searchsorted(self.others_before, row, side="right") if self.others else self.held[row]
        return self.corpus[int(place)]._replace(row=row)


class Joined:
    """Several sets of examples as one."""

    def __init__(self, parts: Sequence[Examples]) -> None:
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)]).tolist()
        self.fingerprint = _digest(*(part.fingerprint for part in parts))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, row: int, /) -> Example:
        at = bisect_right(self.starts, row := range(len(self))[row]) - 1
        return self.parts[at][row - self.starts[at]]._replace(row=row)


@dataclass(frozen=True)
class CorpusSplits:
    train: Examples
    evals: dict[str, Examples]  # The first decides the best model. There may be none.
    test: Examples | None
    corpora: list[tuple[str, Corpus]]  # What they were taken from, by name.
    shares: Sequence[Share] = ()  # Of a mixture.


def read_corpus(documents: Documents, schema: Schema, tokenizer: Any, *, causal: bool, once: Once = call) -> Corpus:
    """The examples, of at most `schema.max_length` tokens."""
    folder = once(partial(tokenised, documents, tokenizer))
    if not folder.exists():  # This machine does not share the first one's cache.
        folder = tokenised(documents, tokenizer)
    corpus = Corpus(folder, schema, tokenizer, causal)
    empty = int((folder / "empty").read_text())
    say(
        f"{documents.name}: {plural(len(corpus.starts) - 1, 'document')}, {plural(len(corpus.tokens), 'token')}, "
        f"{plural(len(corpus), 'sequence')} of up to {schema.max_length}"
        + (f"; left out {plural(empty, 'document')} with no text." if empty else ".")
    )
    return corpus


def load_corpus(
    settings: CorpusSettings, schema: Schema, tokenizer: Any, seed: int, *, causal: bool, once: Once = call
) -> CorpusSplits:
    """Read all corpora that the settings name."""

    def find(sources: Sequence[Source]) -> Documents:
        return Documents(sources, next(iter(settings.text), None), settings.encoding)

    def read(documents: Documents) -> Corpus:
        corpus = read_corpus(documents, schema, tokenizer, causal=causal, once=once)
        corpora.append((documents.name, corpus))
        return corpus

    corpora: list[tuple[str, Corpus]] = []
    # All are found first, so that a wrong name shows before a long wait.
    own_evals, own_test = other_splits(
        settings.train, evals=not settings.eval and settings.holdout is None, test=settings.test is None
    )
    tested = own_test or settings.test
    sources = [[source] for source in settings.train] if settings.mix else [settings.train]
    trainings, testing = list(map(find, sources)), None if tested is None else find([tested])
    evaluation = {name: find([source]) for name, source in named_sets(settings.eval or own_evals).items()}
    if settings.text and not any(found and found.has_tables for found in (*trainings, testing, *evaluation.values())):
        raise InputError("--text names a table's column, and all of these files are plain text; leave it out.")

    evals: dict[str, Examples] = {name: read(found) for name, found in evaluation.items()}
    test = None if testing is None else read(testing)
    most = DEFAULT_MOST / len(trainings)
    holds_out = not evals and settings.holdout != 0
    divided = [
        _divided(read(one), one.name, settings, seed, most) if holds_out else (read(one), None) for one in trainings
    ]
    parts, held = zip(*divided, strict=True)
    if not settings.mix:
        return CorpusSplits(parts[0], evals if held[0] is None else {"holdout": held[0]}, test, corpora)
    own = {name: one for name, one in zip(holdout_names(settings.train), held, strict=True) if one is not None}
    train = Joined(parts)
    shares = shares_of(settings.train, settings.mix, lambda at: range(*train.starts[at : at + 2]))
    return CorpusSplits(train, {"holdout": Joined([*own.values()]), **own} if own else evals, test, corpora, shares)


def _divided(
    corpus: Corpus, name: str, settings: CorpusSettings, seed: int, most: float
) -> tuple[Examples, Examples | None]:
    """Return a corpus's part for training, and its hold-out if it has room for one."""
    if len(corpus) == 1:
        if settings.holdout:
            raise InputError(f"{name} is one sequence, too few to hold any out. Give --eval, or --holdout 0.")
        warn(f"{name} is one sequence, too few to hold any out, so there is no evaluation.")
        return corpus, None
    wanted = settings.holdout * len(corpus) if settings.holdout else min(DEFAULT_SHARE * len(corpus), most)
    count = min(max(round(wanted), 1), len(corpus) - 1)
    held = _whole_documents(corpus, count, seed) if settings.group == "document" else None
    if held is None:
        held = np.sort(generator(seed, "holdout").choice(len(corpus), count, replace=False))
    count = len(held)
    say(f"Holding out {plural(count, 'sequence')} for evaluation and training on {len(corpus) - count:,} (--holdout).")
    return Part(corpus, held, others=True), Part(corpus, held, others=False)


def _whole_documents(corpus: Corpus, count: int, seed: int) -> Integers | None:
    """Draw documents that fit in `count` sequences, and return their rows. None if they fill less than half of that."""
    documents, rows = len(corpus.first_rows) - 1, list[int]()
    for document in generator(seed, "holdout").choice(documents, min(count, documents), replace=False):
        own = range(*corpus.first_rows[document : document + 2].tolist())
        if len(rows) + len(own) <= count:
            rows += own
    if 2 * len(rows) >= count:
        return np.sort(rows)
    say("The documents are too long to be held out whole, so the hold-out has parts of them. --eval is stricter.")
    return None


def _joined(*runs: Any) -> Integers:
    return np.concatenate([np.asarray(run, dtype=np.int64) for run in runs])


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
