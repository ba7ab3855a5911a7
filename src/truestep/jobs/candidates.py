"""What models add to a search task's training rows, once: hard negatives, and a reranker's scores.

Both are kept in the run folder, so a resumed run has the same rows on any hardware.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Record, targets_of
from truestep.core.messages import plural, say, warn
from truestep.core.texts import digest
from truestep.jobs.head import own_runner
from truestep.jobs.job import Job
from truestep.jobs.prepared import Data, Prepared
from truestep.jobs.settings import FinetuneSettings
from truestep.parallel.join import join
from truestep.runs.folder import NEGATIVES_FILE, TEACHER_FILE
from truestep.serving.search import corpus_of, open_reranker
from truestep.tasks.parts.searcher import Query
from truestep.training.evaluation import TaskEvaluator

Line = dict[str, Any]


def with_candidates(job: Job[FinetuneSettings], prepared: Prepared) -> Prepared:
    given, task = job.given, prepared.task
    if given.hard_negatives and not task.searcher:
        raise InputError(f"--hard-negatives is for search, and this task is {task.name}. Leave it out.")
    if not (is_taught := given.teacher and task.has_vectors) and not given.hard_negatives:
        return prepared
    if is_taught and given.teacher_hidden_weight:
        raise InputError("--teacher-hidden-weight has no effect, since a reranker gives scores alone. Leave it out.")
    return prepared._replace(data=join(given).on_main(lambda: _with_candidates(given, prepared)))


def _with_candidates(given: FinetuneSettings, prepared: Prepared) -> Data:
    task, data, folder = prepared.task, prepared.data, Path(given.folder(prepared.task.name)).expanduser()
    assert task.searcher and task.encoder
    files: dict[str, list[Line]] = {}

    def kept(name: str) -> list[Line]:
        return _read(folder / name) if given.resume and (folder / name).is_file() else []

    if given.hard_negatives:
        files[NEGATIVES_FILE] = kept(NEGATIVES_FILE) or _mine(given, prepared)
    mined = {line["query"]: line.get("negatives", ()) for line in files.get(NEGATIVES_FILE, ())}
    origins, records = zip(*task.searcher.with_negatives(targets_of(data.train), mined), strict=True)
    if given.teacher and task.has_vectors:
        files[TEACHER_FILE], records = _taught(given, records, kept(TEACHER_FILE))
    rows = np.array(origins)
    return replace(
        data,
        train=task.encoder(records).examples,
        digests=data.digests and data.digests._replace(train=data.digests.train[rows]),
        shares=[share._replace(rows=np.flatnonzero(np.isin(rows, share.rows))) for share in data.shares],
        files={name: _as_text(lines) for name, lines in files.items()},
    )


def _mine(given: FinetuneSettings, prepared: Prepared) -> list[Line]:
    """Search the training passages and the corpus for each training query."""
    task, data, loaded = prepared
    assert task.searcher and given.hard_negatives
    asked, own = _queries(map(task.searcher.judged, targets_of(data.train)))
    passages = corpus_of(task).after(own)
    say(f"Searching {plural(len(passages), 'passage')} for each query's hard negatives.")
    evaluator = TaskEvaluator(own_runner(given, loaded.model, [data.train[0]]), task)
    found = task.searcher.search(
        asked, passages, given.hard_negatives, evaluator.outputs if prepared.can_do_task else None
    )
    loaded.model.cpu()
    if not any(found):
        raise InputError(
            "--hard-negatives has found no passage that is clearly worse than a positive. Give a --corpus."
        )
    if short := sum(len(hits) < given.hard_negatives for hits in found):
        warn(f"{short:,} of the queries have fewer than {given.hard_negatives} passages that are clearly wrong.")
    return [
        {"query": query.text, "positives": [passages[at] for at in query.positives]}
        | {"negatives": [passages[hit.place] for hit in hits]}
        for query, hits in zip(asked, found, strict=True)
    ]


def _queries(rows: Iterable[tuple[str, Iterable[tuple[str, bool]]]]) -> tuple[list[Query], list[str]]:
    """List the distinct queries, and their passages with the positives first. Case and spacing make no new passage."""
    names: dict[str, int] = {}
    judged: dict[int, dict[int, bool]] = defaultdict(dict)
    texts: dict[int, str] = {}
    for query, passages in rows:
        own = judged[names.setdefault(query, digest(query))]
        for text, is_positive in passages:
            texts.setdefault(key := digest(text), text)
            own[key] = is_positive or own.get(key, False)
    positives = {key for own in judged.values() for key in own if own[key]}
    places = {key: place for place, key in enumerate(sorted(texts, key=lambda key: key not in positives))}
    queries = [
        Query(text, [places[key] for key, good in judged[name].items() if good], [places[key] for key in judged[name]])
        for text, name in names.items()
    ]
    return queries, [texts[key] for key in places]


def _taught(given: FinetuneSettings, records: Sequence[Record], kept: list[Line]) -> tuple[list[Line], Any]:
    """Have the reranker score each row's passages. Return its scores by query, and the records with theirs."""
    if all(len(record.target) == 1 for record in records):
        raise InputError("--teacher compares a query's passages, and each row has one. Add --hard-negatives 3.")
    scores: dict[str, dict[str, float]] = defaultdict(dict)
    for line in kept:
        scores[line["query"]] = dict(zip(line.get("passages", ()), line.get("scores", ()), strict=False))
    pairs = dict.fromkeys((one.texts[0], text) for one in records for text in one.target)
    if new := [(query, text) for query, text in pairs if text not in scores[query]]:
        score = open_reranker(given.teacher or "", "--teacher", str(join(given).device))
        say(f"{given.teacher} scores {plural(len(new), 'pair')} of a query and a passage.")
        for (query, text), value in zip(new, score(new).tolist(), strict=True):
            scores[query][text] = round(value, 6)
    lines = [{"query": query, "passages": list(own), "scores": list(own.values())} for query, own in scores.items()]
    return lines, [one._replace(details=tuple(scores[one.texts[0]][text] for text in one.target)) for one in records]


def _as_text(lines: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def _read(path: Path) -> list[Line]:
    try:
        return [{"query": line["query"], **line} for line in map(json.loads, path.read_bytes().splitlines())]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Put it back, or start anew with --overwrite.") from None
