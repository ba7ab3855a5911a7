"""Label Studio's exports: JSON, with a list of annotations in each task, and the flat JSON-MIN and CSV."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from truestep.core.messages import plural, say, warn
from truestep.readers.formats.cells import Cell, Cells, list_of, listing, object_of, quote, text_of
from truestep.readers.formats.tables import Table
from truestep.readers.layouts.rows import rewritten
from truestep.readers.layouts.spans import SUFFIX, span_columns
from truestep.readers.layouts.survey import Survey

_BOOKKEEPING = {"annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}
_WHOLE_TEXT = ("choices", "taxonomy", "rating", "number", "text")  # The fields in which a control gives its answer.

Answers = dict[str, list[Cell]]  # By the name of the control.


def from_label_studio(survey: Survey, named: Collection[str]) -> Table | None:
    """The tasks' data, with a column for each control. The tool's own columns stay only if they are `named`."""
    table = survey.table
    data = [name for name in table.columns if name.startswith("data.")]
    source = next((name for name in ("annotations", "completions") if name in table.columns), None)
    if data and source and all(value == "[]" or '"result":' in value for value in survey[source].values):
        return _from_tasks(table, source, [name for name in table.columns if name in data or name in named])
    if {"annotator", "annotation_id", "lead_time"} <= set(table.columns):
        return _from_flat(survey, [name for name in table.columns if name not in _BOOKKEEPING or name in named])
    return None


def _from_tasks(table: Table, source: str, kept: list[str]) -> Table:
    listed: dict[str, bool] = {}  # Whether each control's cells are lists.
    disputed = defaultdict(list)
    unread = set()
    for row in table:
        annotations = _annotations(row.cells[source])
        unread |= {text_of(item.get("type", "")) for results in annotations for item in results if not _answer(item)}
        answers = list(map(_answers, annotations))
        for name in dict.fromkeys(name for answer in answers for name in answer):
            has_several = any(len(answer.get(name, ())) > 1 for answer in answers)
            listed[name] = listed.get(name, False) or has_several or name.endswith(SUFFIX)
            if _agreed(answers, name) is None:
                disputed[name].append(row.place)
    if unread:
        say(f"{table.name}: results of the type {listing(sorted(unread))} are not used.")
    for name, places in disputed.items():
        warn(
            f"{table.name}: annotators disagree on {quote(name)} in {plural(len(places), 'row')} "
            f"({listing(places, 3)}), so those have no label. Mark one annotation in each as ground truth."
        )

    def controls(cells: Cells) -> Cells:
        answers = list(map(_answers, _annotations(cells[source])))
        return {name: _cell(_agreed(answers, name), is_list) for name, is_list in listed.items()}

    return replace(rewritten(table, [*kept, *listed], controls), label_columns=tuple(listed), sources=(source,))


def _annotations(cell: Cell) -> list[list[Cells]]:
    """The results of each annotation that counts: none that was skipped, and the ground truth alone if there is one."""
    done = [item for item in list_of(cell) or () if isinstance(item, dict) and item.get("was_cancelled") != "true"]
    done = [item for item in done if item.get("ground_truth") == "true"] or done
    return [list(map(object_of, list_of(item.get("result", "")) or ())) for item in done]


def _answers(results: list[Cells]) -> Answers:
    answers: Answers = defaultdict(list)
    for result in results:
        for name, items in _answer(result).items():
            answers[name] += items
    return answers


def _answer(result: Cells) -> Answers:
    name, value = text_of(result.get("from_name", "label")), object_of(result.get("value", ""))
    if "start" in value:
        is_span = "labels" in value and "startOffset" not in value  # Those in HTML count from an element's start.
        span = {key: value.get(key, "") for key in ("start", "end", "labels", "text")}
        return {name + SUFFIX: [span]} if is_span else {}
    return {name: items} if (items := _items(value)) else {}


def _items(value: Cells) -> list[Cell]:
    """A taxonomy's answers are paths."""
    answer: Cell = next((value[key] for key in _WHOLE_TEXT if key in value), [])
    items = answer if isinstance(answer, list) else [answer]
    return ["/".join(map(text_of, item)) if isinstance(item, list) else item for item in items]


def _agreed(answers: list[Answers], name: str) -> list[Cell] | None:
    distinct = {frozenset(map(text_of, answer.get(name, ()))) for answer in answers}
    return answers[0].get(name, []) if len(distinct) == 1 else None


def _cell(items: list[Cell] | None, is_list: bool) -> Cell:
    return "" if items is None else items if is_list else next(iter(items), "")


def _from_flat(survey: Survey, kept: list[str]) -> Table:
    """One choice is written by itself and several as {"choices": [...]}. With no choice or span, nothing is."""
    spans = span_columns(survey)
    nested = {name.removesuffix(".choices") for row in survey.table for name in row.cells if name.endswith(".choices")}
    several = nested | {name for name in kept if any("choices" in object_of(value) for value in survey[name].values)}

    def controls(cells: Cells) -> Cells:
        nothing: Cell = [] if text_of(cells["annotation_id"]) else ""
        found = {name: cells[name] or nothing for name in spans}
        for name in several:
            cell = cells.get(name, "")
            found[name] = cells.get(f"{name}.choices") or _items(object_of(cell)) or ([cell] if cell else nothing)
        return found

    columns = [name.removesuffix(".choices") for name in kept]
    return rewritten(survey.table, [*columns, *sorted(several)], controls)
