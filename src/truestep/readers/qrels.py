"""Judgements that name their passages, and perhaps their queries, by id."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice

from truestep.core.errors import InputError
from truestep.core.settings import Source, sources_in
from truestep.readers.formats.beir import file_beside
from truestep.readers.formats.cells import Cells, name_key, quote, text_of
from truestep.readers.formats.tables import HEAD, Row, Table
from truestep.readers.layouts.rows import rewritten
from truestep.readers.layouts.search_columns import DOCUMENTS, PASSAGE_IDS, QUERIES
from truestep.readers.passages import corpus_for, open_corpus, passages_of


def with_texts_for_ids(table: Table, source: Source, corpus: Source, encoding: str | None) -> Table:
    """Put the texts in the ids' place. Any other table stays as it is."""

    def column(*keys: str) -> str | None:
        return next((name for key in keys for name in table.columns if name_key(name) == key), None)

    passage_id, query_id = column(*PASSAGE_IDS), None if column(*QUERIES) else column("queryid", "qid")
    if corpus is not None and not passage_id and _holds_ids(table, held := column("positive"), corpus, encoding):
        passage_id = held
    elif column("positive", *DOCUMENTS):
        return table
    if not passage_id or not (query_id or column(*QUERIES)):
        return table
    wanted = {"passage": (passage_id, corpus_for(source, corpus))}
    if query_id:
        wanted = {"query": (query_id, file_beside(source, "queries"))} | wanted
    elif wanted["passage"][1] is None:
        return table
    if lacking := [role for role, (_, file) in wanted.items() if file is None]:
        cure = "Put it in qrels/, beside queries.jsonl and corpus.jsonl." if "query" in lacking else "Give --corpus."
        raise InputError(f"{table.name} names each {lacking[0]} by an id, and no file has their texts. {cure}")
    files = {role: open_corpus(file, encoding) for role, (_, file) in wanted.items()}
    ids = {role: name for role, (name, _) in wanted.items()}
    texts = {role: _texts(files[role], _ids_in(table, name), name) for role, name in ids.items()}

    def text_for(role: str, name: str) -> str:
        text = next((texts[role][one] for one in _spellings(name) if one in texts[role]), None) if name else ""
        if text is None:
            raise InputError(f"the {role} {quote(name)} is not in {files[role].name}. Add it, or remove this row.")
        return text

    def found(cells: Cells) -> Cells:
        return {role: text_for(role, text_of(cells[name])) for role, name in ids.items()}

    columns = [*ids, *(name for name in table.columns if name not in ids.values())]
    return replace(rewritten(table, columns, found), sources=tuple(ids.values()), is_qrels=query_id is not None)


def files_of_texts(sources: Sequence[Source], corpus: Source) -> tuple[Source, ...]:
    """List the other files that these sources' ids may be looked up in."""
    beside = (file_beside(source, name) for source in sources for name in ("queries", "corpus"))
    return *filter(None, beside), *(() if corpus is None else sources_in(corpus))


def _spellings(name: str) -> list[str]:
    """List an id, and its other form: pandas writes 101 as 101.0 in a column that has gaps."""
    whole = name.removesuffix(".0")
    return [name, whole, f"{whole}.0"] if whole.isdecimal() else [name]


def _ids_in(rows: Iterable[Row], column: str) -> set[str]:
    return {one for row in rows for one in _spellings(text_of(row.cells[column]))} - {""}


def _holds_ids(table: Table, column: str | None, corpus: Source, encoding: str | None) -> bool:
    first = _ids_in(islice(table, HEAD), column) if column else set()
    if not first or any(" " in value for value in first):
        return False
    return any(one.id in first and one.id != one.text for _, one in passages_of(open_corpus(corpus, encoding)))


def _texts(table: Table, wanted: Collection[str], column: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    has_ids = False
    for place, passage in passages_of(table, id_key=name_key(column)):
        has_ids |= bool(passage.id)
        if passage.id and passage.id in wanted and texts.setdefault(passage.id, passage.text) != passage.text:
            raise InputError(f"{table.name}, {place}: an earlier row has the id {quote(passage.id)} too. Change one.")
    if not has_ids:
        raise InputError(f'{table.name} has no ids, by which the judgements name its rows. Call their column "id".')
    return texts
