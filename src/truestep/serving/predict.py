"""`truestep predict`: a model's answers beside a file's rows. Both stream, except for queries to search with."""

from collections.abc import Iterator
from itertools import tee
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record
from truestep.core.messages import plural, say, warn
from truestep.core.settings import flag
from truestep.models.loading import Pretrained
from truestep.models.settings import GenerationSettings
from truestep.readers.formats.cells import listing
from truestep.readers.passages import read_passages
from truestep.readers.qrels import files_of_texts
from truestep.readers.reading import read_unlabelled
from truestep.readers.settings import ColumnSettings
from truestep.serving.outputs import is_json, output_path, row_writer
from truestep.serving.predictor import Predictor
from truestep.serving.search import best_passages, ranking_task
from truestep.serving.settings import SearchSettings
from truestep.tasks.parts.predictor import Prediction


def predict(
    model: str,
    file: str,
    out: str,
    columns: ColumnSettings,
    *,
    probabilities: bool,
    device: str = "auto",
    min_confidence: float | None = None,
    generation: GenerationSettings | None = None,
    search: SearchSettings | None = None,
) -> int:
    """Write the predictions, and return their number. A file at `out` is replaced only once all are written."""
    target = output_path("--out", out, file, *files_of_texts([file, columns.corpus], columns.corpus))
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise InputError(f"--min-confidence must lie between 0 and 1, as 0.9 does; got {min_confidence:g}.")
    pretrained = Pretrained(model)
    predictor = Predictor(pretrained, device, generation, ranking_task(pretrained, file, columns, None, labelled=False))
    task, part = predictor.task, predictor.rows
    if min_confidence is not None and "confidence" not in part.columns:
        raise InputError(f"--min-confidence has no effect: this {task.name} model gives no confidence.")
    search = search or SearchSettings()
    if (searches := columns.corpus is not None or search.changed()) and not task.has_vectors:
        raise InputError(f"{model} cannot search a corpus, since it is no embedding model.")
    if searches and (columns.corpus is None or probabilities):
        idle = "--probabilities" if probabilities else flag(search.changed()[0])
        raise InputError(f"{idle} has no effect {'with' if probabilities else 'without'} --corpus.")
    table, found, rows = read_unlabelled(file, predictor.reader, columns)
    originals, inputs, again = tee(rows, 3)
    count = empty = unsure = 0

    def predictions() -> Iterator[list[dict[str, Any]]]:
        nonlocal unsure
        if is_json(target):
            with_cells = (([row.cells.get(name, "") for name in found.text], record) for row, record in inputs)
            answers = part.annotated(predictor, with_cells)
        else:
            answers = ((prediction, {}) for prediction in predictor.stream(record for _, record in inputs))
        for (prediction, more), (_, record) in zip(answers, again, strict=True):
            answer = _columns(prediction, probabilities, predictor) | more
            if min_confidence and _has_text(record) and (prediction.confidence or 0) < min_confidence:
                answer, unsure = answer | dict.fromkeys([*part.cells(prediction), *more]), unsure + 1
            yield [answer]

    by_row = predictions()
    if searches:
        corpus = read_passages(columns.corpus, columns.encoding)
        by_row = best_passages(predictor, [record for _, record in inputs], corpus, search, device)
    names: dict[str, str] = {}
    taken, late = {*table.columns, *(name.partition(".")[0] for name in table.columns)}, set[str]()
    with row_writer(target, file) as write:
        for (row, record), answers in zip(originals, by_row, strict=True):
            names = names or _free_names(list(answers[0]), taken)
            if not _has_text(record):
                answers, empty = [{}], empty + 1
            if is_json(target):
                given = row.original or row.cells
            else:
                given = {name: part.input_cell(row.cells[name]) for name in table.columns}
                late.update(name for name in row.cells.keys() - given if row.cells[name])
            for answer in answers:
                write(given | {new: answer.get(name) for name, new in names.items()})
            count += 1
        if not count:
            raise InputError(f"{table.name} has a header and no rows.")
    if min_confidence is not None:
        say(f"{unsure:,} of {plural(count, 'row')} left unanswered, with a confidence below {min_confidence:g}.")
    if late:
        warn(f"{out} lacks {listing(sorted(late))}, which the first rows do not have. A .jsonl file keeps every field.")
    if empty:
        warn(f"{table.name}: {empty:,} of the rows have no text, and their prediction is left empty.")
    return count


def _has_text(record: Record) -> bool:
    return any(text.strip() for text in record.texts)


def _columns(prediction: Prediction, probabilities: bool, predictor: Predictor) -> dict[str, Any]:
    columns = predictor.rows.cells(prediction)
    if "confidence" in predictor.rows.columns:
        columns["confidence"] = prediction.confidence
    if probabilities and prediction.probabilities is None:
        raise InputError(f"--probabilities has no effect: this {predictor.schema.task} model gives none.")
    if probabilities and prediction.probabilities and predictor.labels:
        columns |= {f"probability_{label}": value for label, value in prediction.probabilities.items()}
    elif probabilities and prediction.probabilities:
        # One cell, because the number of choices may differ from row to row.
        columns["probabilities"] = list(prediction.probabilities.values())
    return columns


def _free_names(wanted: list[str], taken: Any) -> dict[str, str]:
    """Name our columns so that none replaces one of the input's."""
    names = {}
    for name in wanted:
        names[name] = name
        while names[name] in taken:
            names[name] = f"new_{names[name]}"
    if renamed := [new for name, new in names.items() if new != name]:
        warn(f"the input already has columns with the names of ours, so ours are {', '.join(renamed[:3])}.")
    return names
