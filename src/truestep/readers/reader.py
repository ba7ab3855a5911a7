"""The part of a task that recognises a table and parses its rows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from truestep.core.errors import InputError
from truestep.core.examples import Part, Record, Schema
from truestep.readers.formats.cells import Cells
from truestep.readers.formats.tables import Row, Table
from truestep.readers.layouts import labels
from truestep.readers.layouts.columns import Clues, find_texts_and_label
from truestep.readers.layouts.exports import refuse_extractive_questions
from truestep.readers.layouts.rows import label_in, label_values, texts_in
from truestep.readers.layouts.survey import Column, Survey

OPTIONS = ("negatives", "corpus", "source_lang", "target_lang")  # These reach a reader in `Clues.asked.options`.
IndexOf = Callable[[str], int]
RowParser = Callable[[Cells], Record | list[Record]]


class LeftOut(Exception):
    """Raised by a parser for a row that is not to be used. The message is the reason, as in "marked as false"."""


class Reader(Part):
    """Reads a text or a pair, and one label cell, from each row. Other layouts override what differs."""

    takes_choices: ClassVar[bool] = False
    fixed_texts: ClassVar[bool] = True  # Whether it reads the columns that its schema names, and as many in every file.
    adds_texts: ClassVar[bool] = True  # Whether --text could add another column of sentences to the input.
    writes: ClassVar[Literal["turns", "targets"] | None] = None  # What the labels are, if the model writes them.
    reads_words: ClassVar[bool] = False  # Whether a row is a list of words, as in CoNLL.
    takes: ClassVar[tuple[str, ...]] = ()  # Which of the `OPTIONS` it honours.
    fewest_classes: ClassVar[int] = 0  # In a training file.

    def arranged(self, table: Table, named: Collection[str]) -> Table:
        """Bring a table into this reader's form, where the task is given and not inferred."""
        return table

    def recognises(self, clues: Clues) -> bool:
        """Tell whether to take a table for this task when none is given."""
        return False

    def columns(self, clues: Clues) -> Schema:
        """Find the table's columns. The label is None if there is none, or none is wanted."""
        if clues.labelled and not clues.asked.label and not clues.known_columns(filter(None, [clues.known.label])):
            refuse_extractive_questions(clues.survey)
        return Schema(self.schema.task, *find_texts_and_label(clues))

    def class_names(self, survey: Survey) -> Collection[str]:
        """List the classes that occur in the table."""
        return ()

    def markers(self, names: Collection[str], known: Sequence[str]) -> set[str]:
        """Pick out the names that stand for a missing label, such as #N/A."""
        return labels.markers(names, known)

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        """Make the function from a row's cells to its record, or to several.

        A row without a label gets the target None. An `InputError` need not name the row: the caller adds that.
        """
        read = self.label_reader(label_values(survey, self.schema), index_of)

        def parse(cells: Cells) -> Record:
            label = label_in(cells, self.schema)
            return Record(texts_in(cells, self.schema), read(label) if label else None)

        return parse

    def label_reader(self, values: Collection[str], index_of: IndexOf) -> Callable[[str], Any]:
        """Make the function from a label cell to its target. `values` are all the cells of that column."""
        return index_of

    def objection(self, unused: Column) -> str | None:
        """Say why the table cannot be read without this column, if it would change what the rows mean."""
        return None

    def inputs(self, cells: Cells) -> Record:
        """Read a row without its target."""
        return Record(texts_in(cells, self.schema))

    def placed(self, record: Record, row: Row) -> Record:
        """Add to a parsed record what its row has beside the cells."""
        return record._replace(place=row.place)

    def classes(self, record: Record) -> Sequence[int]:
        """List the classes that a record counts towards. The hold-out leaves some of each for training."""
        return ()

    def scored_apart(self, records: Sequence[Record], others: Sequence[Record]) -> Sequence[Record]:
        """Prepare some of a file's rows to be scored without the `others`, as they would be scored among them."""
        return records

    def shown_target(self, record: Record) -> Any:
        """Give the target as `inspect` prints it."""
        return record.target

    def shown_details(self, record: Record) -> dict[str, list[Any]]:
        """Give what else `inspect` prints of a row."""
        return {}

    def is_one_input(self, value: Any) -> bool:
        """Tell whether `Predictor.predict` was given one input, and not a list of them."""
        for name in (*self.schema.text, "text") if isinstance(value, Mapping) else ():
            if isinstance(value.get(name), list | tuple):
                raise InputError(f'a dict is one row, and "{name}" holds a list. Give a list of texts or of dicts.')
        return isinstance(value, str | Mapping)

    def record(self, value: Any) -> Record | str:
        """Read an input that Python code gives without column names. If it does not fit, say what would."""
        expected = (len(self.schema.text),) if self.schema.text else (1, 2)
        texts = tuple(value) if isinstance(value, list | tuple) else (value,)
        fits = len(texts) in expected and all(isinstance(text, str) for text in texts)
        return Record(texts) if fits else "a pair of texts" if expected == (2,) else "a text"

    def records(self, inputs: Sequence[Any]) -> Iterator[Record]:
        for place, value in enumerate(inputs):
            if isinstance(record := self.record(value), str):
                raise InputError(f"input {place} is {value!r:.60}, and this model takes {record}.")
            yield record._replace(place=f"input {place}")
