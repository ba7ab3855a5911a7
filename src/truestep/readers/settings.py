"""Which columns to read, and how to take their labels."""

from typing import Literal

from truestep.core.errors import InputError
from truestep.core.settings import Settings, Source, setting


class ColumnSettings(Settings, title="columns"):
    text: tuple[str, ...] = setting((), "The text column, or two for pairs. Inferred if not given.", metavar="COL")
    label: str | None = setting(None, "The label column. Inferred if not given.", metavar="COL")
    choices: tuple[str, ...] = setting((), "The columns that hold a question's choices.", metavar="COL")
    negatives: tuple[str, ...] = setting((), "For a search model, the columns of wrong passages.", metavar="COL")
    corpus: Source = setting(None, "For a search model, a file of further passages to search.", metavar="FILE")
    source_lang: str | None = setting(None, "For a translator, the sources' language, as in eng_Latn.", metavar="CODE")
    target_lang: str | None = setting(None, "The targets' language. The columns may tell both.", metavar="CODE")
    map: Source = setting(
        None, "A function that turns each raw row into none, one or several.", metavar="FILE.py:FUNCTION", code=True
    )
    task: str | None = setting(None, "The kind of task. Inferred from the labels if not given.")
    encoding: str | None = setting(None, "The files' text encoding, such as cp1252. Detected if not given.")

    def check(self) -> None:
        if len(self.text) > 2:
            raise InputError(f"--text takes one column or two; got {len(self.text)}.")


class LabelSettings(Settings, title="columns"):
    exact_labels: bool = setting(False, "Take every label as it is written: merge no spellings, and skip no markers.")
    new_classes: Literal["add", "replace"] = setting(
        "add", "Where a file has some of a model's classes and new ones: add those to its head, or replace the head."
    )
