"""`truestep predict`: one row out for each row in, without holding either file in memory."""

import csv
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import tee
from pathlib import Path
from typing import Any

from truestep.core.errors import InputError
from truestep.core.messages import warn
from truestep.core.spreadsheet import as_text
from truestep.data.settings import ColumnSettings
from truestep.data.splits import read_unlabelled
from truestep.jobs.predictor import Predictor, load
from truestep.objectives.task import Prediction

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def predict(
    model: str, file: str, out: str, columns: ColumnSettings, *, probabilities: bool, device: str = "auto"
) -> int:
    """Returns the number of rows written. A file at `out` is replaced only once all of them are."""
    target = Path(out)
    if target.suffix.lower() not in (*_DELIMITERS, ".jsonl") or target.is_dir():
        raise InputError(f"--out must be a file that ends in .csv, .tsv or .jsonl; got {out}.")
    if target.resolve() == Path(file).resolve():
        raise InputError(f"--out would replace the input file, {file}. Choose another name.")
    predictor = load(model, device=device)
    table, rows = read_unlabelled(file, predictor.schema, columns)
    originals, inputs = tee(rows)
    count = empty = 0
    names: dict[str, str] = {}
    with _writer(target) as write:
        for (row, record), prediction in zip(originals, predictor.stream(record for _, record in inputs), strict=True):
            answer = _columns(prediction, probabilities, predictor)
            names = names or _free_names(list(answer), table.columns)
            if not any(text.strip() for text in record.texts):
                answer, empty = {}, empty + 1
            write(
                {name: row.cells.get(name, "") for name in table.columns}
                | {new: answer.get(name) for name, new in names.items()}
            )
            count += 1
    if empty:
        warn(f"{table.name}: {empty:,} of the rows have no text, and their prediction is left empty.")
    return count


def _columns(prediction: Prediction, probabilities: bool, predictor: Predictor) -> dict[str, Any]:
    columns = {"prediction": prediction.value}
    if prediction.confidence is not None:
        columns["confidence"] = prediction.confidence
    if probabilities and prediction.probabilities is None:
        raise InputError(f"--probabilities has no effect: a {predictor.schema.task} model gives none.")
    if probabilities and prediction.probabilities and predictor.labels:
        columns |= {f"probability_{label}": value for label, value in prediction.probabilities.items()}
    elif probabilities and prediction.probabilities:
        # One cell, because the number of choices may differ from row to row.
        columns["probabilities"] = list(prediction.probabilities.values())
    return columns


def _free_names(wanted: list[str], taken: Any) -> dict[str, str]:
    """Our columns keep their names unless the input has them, since the input's own cells are never replaced."""
    names = {}
    for name in wanted:
        names[name] = name
        while names[name] in taken:
            names[name] = f"new_{names[name]}"
    if renamed := [new for name, new in names.items() if new != name]:
        warn(f"the input already has columns with the names of ours, so ours are {', '.join(renamed[:3])}.")
    return names


@contextmanager
def _writer(target: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    draft = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if (delimiter := _DELIMITERS.get(target.suffix.lower())) is None:
                yield lambda row: print(json.dumps(row, ensure_ascii=False), file=file)
            else:
                table, header_written = csv.writer(file, delimiter=delimiter), False

                def write(row: dict[str, Any]) -> None:
                    nonlocal header_written
                    table.writerows(
                        map(_cell, cells) for cells in ([row.values()] if header_written else [row, row.values()])
                    )
                    header_written = True

                yield write
        draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, list) and all(isinstance(item, str | float) and "," not in str(item) for item in value):
        return as_text(",".join(item if isinstance(item, str) else _cell(item) for item in value))
    return as_text(value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False))
