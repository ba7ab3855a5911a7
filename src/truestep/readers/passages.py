"""A corpus: passages to search, which wait on the disk and are known by their digests."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError, located
from truestep.core.messages import plural, say
from truestep.core.settings import Source, sources_in
from truestep.core.spool import Mapped, Spool, where
from truestep.core.texts import digest
from truestep.readers.formats import names
from truestep.readers.formats.beir import file_beside
from truestep.readers.formats.cells import listing, quote, text_of
from truestep.readers.formats.joined import joined
from truestep.readers.formats.shards import is_path, shards_of
from truestep.readers.formats.tables import HEAD, Table, open_table
from truestep.readers.layouts.columns import Clues, find_texts
from truestep.readers.layouts.prose import BODIES
from truestep.readers.layouts.rows import is_header
from truestep.readers.layouts.search_columns import DOCUMENTS, PASSAGE_IDS, passages_in, positive_columns
from truestep.readers.layouts.survey import Survey


class Passage(NamedTuple):
    body: str
    title: str = ""
    id: str = ""

    @property
    def text(self) -> str:
        return " ".join(filter(None, (self.title, self.body)))


@dataclass(frozen=True)
class Passages:
    """Distinct passages."""

    items: Sequence[Passage] = ()
    digests: NDArray[np.uint64] | None = None  # Of each one's text, and of its body alone.

    @classmethod
    def of(cls, passages: Iterable[Passage], kept: list[Passage] | Spool[Passage]) -> "Passages":
        numbers = array("Q")
        for passage in passages:
            kept.append(passage)
            numbers.extend((digest(passage.text), digest(passage.body)))
        digests = np.asarray(numbers, dtype=np.uint64).reshape(-1, 2)
        is_first = np.zeros(len(digests), dtype=bool)
        is_first[np.unique(digests[:, 0], return_index=True)[1]] = True
        return cls(where(kept, is_first), digests[is_first])

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"" if self.digests is None else self.digests.tobytes()).hexdigest()[:16]

    def after(self, own: Sequence[str]) -> Sequence[str]:
        """List some texts, and then the passages that are not among them, with or without their titles."""
        if self.digests is None:
            return own
        is_own = np.isin(self.digests, np.fromiter(map(digest, own), np.uint64, len(own))).any(axis=1)
        places = np.concatenate([np.arange(-len(own), 0), np.flatnonzero(~is_own)])
        return Mapped(lambda place: own[place] if place < 0 else self.items[place].text, places)


def corpus_for(source: Source, given: Source) -> Source:
    """Give the corpus that is named, or else the one that belongs to a source in BEIR's layout."""
    return file_beside(sources_in(source)[0], "corpus") if given is None else given


def read_passages(source: Source, encoding: str | None) -> Passages:
    table, rows, empty = open_corpus(source, encoding), 0, list[str]()

    def filled() -> Iterator[Passage]:
        nonlocal rows
        for place, passage in passages_of(table, announce=True):
            rows += bool(passage.text)
            if passage.text:
                yield passage
            else:
                empty.append(place)

    passages = Passages.of(filled(), Spool())
    if not rows:
        raise InputError(f"{table.name} has no passages.")
    reasons = [f"{len(empty):,} with no text ({listing(empty, 3)})"] * bool(empty)
    reasons += [f"{copies:,} that repeat another"] if (copies := rows - len(passages.items)) else []
    left_out = f"; left out {', '.join(reasons)}" if reasons else ""
    say(f"{table.name}: {plural(len(passages.items), 'passage')} to search{left_out}.")
    return passages


def open_corpus(source: Source, encoding: str | None) -> Table:
    tables = [open_table(shard, encoding=encoding) for shard in shards_of(_corpus_in(source))]
    return joined(tables, [0] * len(tables))


def _corpus_in(source: Source) -> Source:
    return (file_beside(source, "corpus") or source) if is_path(source) and Path(source).is_dir() else source


def passages_of(table: Table, *, announce: bool = False, id_key: str = "id") -> Iterator[tuple[str, Passage]]:
    """Yield each passage with its place. Of several columns of ids, the one with `id_key` counts."""
    clues = Clues(survey := Survey(table, HEAD), labelled=False)
    if not survey.rows:
        return
    name, title = clues.named((id_key, "id", *PASSAGE_IDS, "queryid", "qid")), clues.named(sorted(names.TITLE))
    named = (one.name for one in clues.columns(()) if one.key in (*DOCUMENTS, *BODIES, "article", "abstract"))
    body = next(iter(positive_columns(survey)), None) or max(named, key=lambda one: survey[one].words, default=None)
    try:
        body = body or find_texts(clues, [one for one in (name, title) if one and len(table.columns) > 1])[-1]
    except InputError:
        if not title:
            raise InputError(
                f'{table.name}: which of {listing(table.columns)} holds the passages? Call that column "text".'
            ) from None
    body, title = body or title, title if body and body != title else None
    if announce and len(table.columns) > 1:
        used = " + ".join(quote(one) for one in (title, body) if one)
        unused = [one for one in table.columns if one not in (name, title, body)]
        say(f"{table.name}: passages in {used}{f'; not used: {listing(unused)}' * bool(unused)}.")
    for row in survey.table:
        if not is_header(row.cells):
            with located(table.name, row.place):
                beside, texts = [text_of(row.cells[one]) if one else "" for one in (title, name)], row.cells[body or ""]
                found = [Passage(text, *beside) for text in passages_in(texts) or [""]]
            yield from ((row.place, passage) for passage in found)
