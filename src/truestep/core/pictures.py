"""A picture that is known by its content and decoded only when it is needed, and the pictures of an example."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.core.errors import InputError, first_line, require
from truestep.core.examples import Example, Integers, Record

PICTURES = "pictures"  # An extra input: the `View`s of each sequence, in order.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # For some others, Pillow would run a program.
_THUMBNAIL, _MOST_SHOWN = 160, 3


@dataclass(frozen=True)
class Picture:
    digest: str  # Of its file.
    size: tuple[int, int]  # Its width and height when it is upright.
    source: str | bytes = field(repr=False, compare=False)  # A path, or the file's content.
    name: str = field(repr=False, compare=False)  # As the row has it.

    @property
    def mark(self) -> str:
        """What stands for it in a text, so that rows with other pictures are other rows."""
        return f"<picture {self.digest}>"

    def open(self, longest: int | None = None) -> Any:
        """Decode it upright and in RGB, with no side above `longest`."""
        pillow, operations = require("PIL.Image", "vision"), require("PIL.ImageOps", "vision")
        source = io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source
        try:
            with pillow.open(source, formats=FORMATS) as file:
                image = operations.exif_transpose(file)
        except OSError as error:
            raise InputError(f"the picture {self.name} can no longer be read: {first_line(error)}.") from error
        if image.mode.startswith("I;16"):  # Pillow would cut all above 255 off.
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:  # What lies under it is often as black as the writing on it.
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB").resize(capped(image.size, longest), pillow.Resampling.LANCZOS)

    def thumbnail(self) -> str:
        """Make a small JPEG, in base64."""
        self.open(_THUMBNAIL).save(stream := io.BytesIO(), "JPEG")
        return base64.b64encode(stream.getvalue()).decode()


@dataclass(frozen=True)
class View:
    """A picture as one model takes it."""

    picture: Picture
    processor: Any = field(repr=False, compare=False)  # A `PictureProcessor`.
    tokens: int = 0  # How many of a sequence's placeholder tokens stand for it.


def capped(size: tuple[int, int], longest: int | None) -> tuple[int, int]:
    scale = min(1, (longest or max(size)) / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def views_of(example: Example) -> Sequence[Sequence[View]]:
    return example.extras.get(PICTURES) or [()] * len(example.sequences)


def placeholders(ids: Integers, views: Sequence[View]) -> list[Integers]:
    """Find the places of each picture's tokens in a sequence."""
    places = np.flatnonzero(ids == views[0].processor.token) if views else ids[:0]
    return np.split(places, np.cumsum([view.tokens for view in views], dtype=int))[:-1]


def identities(ids: Integers, views: Sequence[View]) -> Integers:
    """Give each picture's tokens a number of their own, since all pictures have the same placeholder."""
    if views:
        places, ids = placeholders(ids, views), ids.astype(np.int64)
        for view, own in zip(views, places, strict=True):
            ids[own] = -1 - int(view.picture.digest[:15], 16)
    return ids


def first_pictured(*sets: Any) -> list[Example]:
    """Find an example with a picture in these sets, if there is one."""
    found = (example for examples in sets if examples is not None for example in _with_extras(examples))
    return next(([example] for example in found if any(views_of(example))), [])


def _with_extras(examples: Any) -> Iterable[Example]:
    return (examples[row] for row in getattr(examples, "rows_with_extras", range(len(examples))))


def named(text: str, pictures: Iterable[Picture]) -> str:
    """Write a text for people to read, with each picture's name in place of its mark."""
    for picture in pictures:
        text = picture.name if text == picture.mark else text.replace(picture.mark, f"<{picture.name}>")
    return text


def described(record: Record) -> dict[str, Any]:
    """Describe a row for the report: its text, and thumbnails of its first pictures."""
    thumbnails = [picture.thumbnail() for picture in record.pictures[:_MOST_SHOWN]]
    return {"text": named(" | ".join(record.texts), record.pictures)} | (
        {"thumbnails": thumbnails} if thumbnails else {}
    )
