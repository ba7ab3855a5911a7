"""Puts a row's pictures into its messages: at their placeholders, or else at the start of the user's first turn."""

import re
from collections.abc import Collection, Sequence

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.core.messages import plural
from truestep.readers.conversation import Message
from truestep.readers.formats.cells import Cells, name_key
from truestep.readers.formats.pictures import pictures_in

PLACEHOLDER = "\ue000picture\ue000"  # For a typed part whose picture is in another column.
_TAG = "<image>"  # Beside a column of pictures. Elsewhere it is text.


def shown_columns(schema: Schema, columns: Collection[str]) -> list[str]:
    """Choose among the columns of pictures: those that --text names, else the usual one, else all but the answers."""
    free = [name for name in columns if name not in (schema.label, *schema.choices)]
    usual = [name for name in free if name_key(name) in ("image", "images")]
    return [name for name in free if name in schema.text] or usual or free


def with_row_pictures(messages: Sequence[Message], schema: Schema, cells: Cells) -> list[Message]:
    columns = shown_columns(schema, [name for name, cell in cells.items() if pictures_in(cell)])
    given = [one for name in columns for one in pictures_in(cells[name])]
    pattern = re.compile(f"{PLACEHOLDER}|{_TAG}" if given else PLACEHOLDER)
    pictures, filled = [one.picture for one in given if one and one != "false"], list(messages)
    if not (asking := [at for at, message in enumerate(messages) if message.role == "user"]):
        return filled
    counts = [len(pattern.findall(messages[at].content)) for at in asking]
    if not any(counts):
        inline = {picture for message in messages for picture in message.pictures}
        pictures = [picture for picture in pictures if picture not in inline]  # Some files have them in both places.
        first, counts[0] = messages[asking[0]], len(pictures)
        filled[asking[0]] = first._replace(content=PLACEHOLDER * len(pictures) + first.content)
    if sum(counts) != len(pictures):
        raise InputError(
            f"the row has {plural(len(pictures), 'picture')} and {plural(sum(counts), 'placeholder')} in the user's "
            f"turns. Give one {_TAG} or one image part for each picture, or none at all."
        )
    coming = iter(pictures)
    for at in (at for at, count in zip(asking, counts, strict=True) if count):
        content = pattern.sub(lambda _: next(coming).mark, filled[at].content)
        by_mark = {picture.mark: picture for picture in (*filled[at].pictures, *pictures)}
        own = [by_mark[mark] for mark in re.findall("|".join(by_mark), content)]
        filled[at] = filled[at]._replace(content=content, pictures=own)
    return filled
