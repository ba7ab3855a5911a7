"""Layouts in which a tool keeps its labels, brought to one column that a task can read."""

from collections.abc import Collection

from truestep.core.errors import InputError
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cells
from truestep.readers.formats.tables import Table
from truestep.readers.layouts.class_columns import from_class_columns
from truestep.readers.layouts.label_studio import from_label_studio
from truestep.readers.layouts.objects import with_whole_answers
from truestep.readers.layouts.prodigy import from_prodigy
from truestep.readers.layouts.rows import rewritten
from truestep.readers.layouts.search_columns import with_whole_passages
from truestep.readers.layouts.spans import SUFFIX, span_columns
from truestep.readers.layouts.squad import offset_column
from truestep.readers.layouts.survey import Survey


def as_meant(survey: Survey, label: str | None, named: Collection[str], is_written: bool) -> Survey:
    """The survey of the table as its tool meant it.

    `label` and the `named` columns are those that are asked for. A label that `is_written` by the model stays text.
    """
    if table := from_label_studio(survey, set(filter(None, map(survey.table.find, named)))):
        survey = Survey(table)
    if table := from_prodigy(survey, label) or with_whole_answers(survey.table, named, is_written):
        survey = Survey(table)
    if is_written:
        return survey
    if table := with_whole_passages(survey.table):
        return Survey(table)
    if table := _with_spans_named(survey) or from_class_columns(survey, label):
        return Survey(table)
    return survey


def _with_spans_named(survey: Survey) -> Table | None:
    renamed = {name: name + SUFFIX for name in span_columns(survey) if survey[name].key not in names.OTHER_TARGETS}

    def spans(cells: Cells) -> Cells:
        return {new: cells[old] for old, new in renamed.items()}

    return rewritten(survey.table, [renamed.get(name, name) for name in survey.columns], spans) if renamed else None


def refuse_extractive_questions(survey: Survey) -> None:
    """Their titles or their answers would pass for classes."""
    if offset_column(survey):
        raise InputError(
            f"{survey.table.name} holds extractive questions in SQuAD's layout. Leave out --task and --text to learn "
            'to find their answers. To learn to write them, give each row a "question", a "context" and an "answer".'
        )
