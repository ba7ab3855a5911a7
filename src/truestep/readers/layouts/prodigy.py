"""Prodigy's exports, which keep the tasks that the annotator turned down, and say so in `answer`."""

from dataclasses import replace

from truestep.core.messages import plural, say
from truestep.readers.formats.cells import Cells
from truestep.readers.formats.tables import Table
from truestep.readers.layouts.rows import rewritten
from truestep.readers.layouts.spans import span_columns
from truestep.readers.layouts.survey import Survey

_TURNED_DOWN = ("reject", "ignore")


def from_prodigy(survey: Survey, label: str | None) -> Table | None:
    """The table in which those rows have no label, unless the answer itself is the `label` that is asked for."""
    table = survey.table
    answers = survey["answer"].values if "answer" in table.columns else {}
    labels = [name for name in ("label", "accept", *span_columns(survey)) if name in table.columns] if answers else []
    if not labels or not set(answers) <= {"accept", *_TURNED_DOWN} or table.find(label or "") == "answer":
        return None
    if count := sum(answers.get(answer, 0) for answer in _TURNED_DOWN):
        say(f'{table.name}: in {plural(count, "row")} the "answer" is reject or ignore, so the label does not count.')

    def accepted(cells: Cells) -> Cells:
        return dict.fromkeys(labels, "") if cells["answer"] in _TURNED_DOWN else {}

    if "accept" not in labels:
        return replace(rewritten(table, table.columns, accepted), sources=("answer",))
    # The options are the same classes in every row, and `accept` names those that were ticked.
    columns = [name for name in table.columns if name not in ("options", "answer")]
    return replace(rewritten(table, columns, accepted), label_columns=("accept",), sources=("answer",))
