"""Readers for pictures with a class, several labels or a number. A record's text is its picture's mark."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cell, Cells, Embedded, as_cell, listing, quote
from truestep.readers.formats.pictures import Album, pictures_in
from truestep.readers.labelled import ClassReader, LabelSetReader, NumberReader
from truestep.readers.layouts.chat_columns import PROMPTS, caption_column, holds_conversations
from truestep.readers.layouts.columns import Clues, find_texts
from truestep.readers.layouts.shown import shown_columns
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, LeftOut, Reader, RowParser

OF_PICTURES = "image-"  # How the names of these readers' tasks begin.


class PictureReader(Reader):
    """Comes before a reader of texts among a class's bases, and has it read the column of pictures as its text."""

    adds_texts = False

    def recognises(self, clues: Clues) -> bool:
        """For a model of pictures, any table with some. Otherwise one that has nothing else to go by."""
        is_meant = clues.known.task.startswith(OF_PICTURES) or _has_only_labels(clues)
        return is_meant and super().recognises(clues)

    def columns(self, clues: Clues) -> Schema:
        table = clues.survey.table
        found = clues.asked.text or clues.known_columns(clues.known.text) or shown_columns(clues.asked, table.pictures)
        if len(found) > 1:
            raise InputError(f"{table.name}: the picture could be in {listing(found)}. Name one with --text.")
        if not found or not (found[0] in table.pictures or pictures_in(clues.survey.last.get(found[0], ""))):
            raise InputError(
                f"{table.name}: no picture is found in {listing(found or table.columns)}. "
                "Give paths that start from this file's folder, or a folder with a subfolder for each class."
            )
        return super().columns(replace(clues, asked=replace(clues.asked, text=tuple(found))))

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        labelled: Any = super().parser(survey, index_of)

        def parse(cells: Cells) -> Record:
            if not (record := self.inputs(cells)).pictures:
                raise LeftOut("with no picture")
            return record._replace(target=labelled(cells).target)

        return parse

    def inputs(self, cells: Cells) -> Record:
        return _record(cells[self.schema.text[0]])

    def is_one_input(self, value: Any) -> bool:
        return isinstance(value, str | os.PathLike | bytes | Mapping) or hasattr(value, "getbands")

    def record(self, value: Any) -> Record | str:
        cell = as_cell(os.fspath(value) if isinstance(value, os.PathLike) else value)
        fits = isinstance(cell, Embedded) or isinstance(value, str | os.PathLike)
        return _record(Album().cell(cell)) if fits and cell else "a picture: its path, its bytes or a PIL image"


class PictureClassReader(PictureReader, ClassReader):
    pass


class PictureLabelSetReader(PictureReader, LabelSetReader):
    pass


class PictureNumberReader(PictureReader, NumberReader):
    pass


def _record(cell: Cell) -> Record:
    if len(cells := [one for one in pictures_in(cell) if one]) > 1:
        raise InputError(f"the row has several pictures ({quote(cells[0])} and more), and this task takes one.")
    pictures = tuple(one.picture for one in cells)
    return Record(tuple(picture.mark for picture in pictures) or ("",), pictures=pictures)


def _has_only_labels(clues: Clues) -> bool:
    """Tell whether the table has pictures, and beside them no text to read or write."""
    pictures = clues.survey.table.pictures
    if clues.asked.text or not pictures:
        return bool(pictures) and set(clues.asked.text) <= set(pictures) and not caption_column(clues)
    others = [column for column in clues.columns(pictures) if not column.is_bookkeeping]
    is_text = any(
        one.last_key in (*names.TEXT, *names.LIKELY_TEXT, *PROMPTS) or holds_conversations(one) for one in others
    )
    has_no_other = len(others) <= 1
    with suppress(InputError):
        has_no_other |= set(find_texts(clues)) <= set(pictures)  # A classifier of texts would learn their names.
    return has_no_other and not (is_text or caption_column(clues))
