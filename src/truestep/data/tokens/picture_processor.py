"""A model's own processor, which makes a picture's pixels and the tokens that stand for it."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from truestep.core.errors import InputError, first_line, require
from truestep.core.examples import Example, Integers
from truestep.core.pictures import Picture, View, capped, views_of

# Among a tokenizer's arguments, so that it is saved with it.
MAX_IMAGE_SIZE = "truestep_max_image_size"
_BYTES_AHEAD = 2**29
_MOST_TILES = 4  # Along a side, as these models are trained.
_OF_TEXT = ("input_ids", "attention_mask")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Placeholder(NamedTuple):
    """What follows from a picture's size alone."""

    text: str  # In place of the template's one token.
    tokens: int  # Of those, the ones that take the picture's features.
    types: tuple[str, ...]  # The model's arguments that mark these tokens.
    grids: dict[str, Any]  # Its arguments that give the picture's shape.


class PictureProcessor:
    """`load` gives transformers' processor: one of pictures alone, or of pictures and text."""

    def __init__(self, load: Callable[[], Any], longest: int | None = None) -> None:
        self._load, self.longest = load, longest
        self.settled: set[str] = set()  # The digests of pictures whose pixels are needed no more.
        self._coming: dict[str, Future[dict[str, Any]]] = {}
        self._placeholders: dict[tuple[int, int], Placeholder] = {}
        self._largest = 2**24  # In bytes, of a picture's pixels.

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureProcessor, (self._load, self.longest)

    @cached_property
    def stock(self) -> Any:
        return self._load()

    @cached_property
    def token(self) -> int:
        """The id of the token that takes a picture's features. Processors differ in what they call that."""
        return int(self._blank((224, 224), "")["input_ids"][0].mode().values)

    def placeholder(self, picture: Picture) -> Placeholder:
        if (size := capped(picture.size, self.longest)) not in self._placeholders:
            made = self._blank(size, picture.name)
            ids = made["input_ids"][0]
            text = self.stock.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            grids = {name: value for name, value in made.items() if "grid" in name}
            types = tuple(name for name in _TOKEN_TYPES if name in made and made[name].any())
            self._placeholders[size] = Placeholder(text, int((ids == self.token).sum()), types, grids)
        return self._placeholders[size]

    def views(self, pictures: Sequence[Picture], ids: Integers) -> tuple[View, ...]:
        """Find those of a row's pictures that this sequence of it holds."""
        views = tuple(View(picture, self, self.placeholder(picture).tokens) for picture in pictures)
        ends = np.cumsum([0, *(view.tokens for view in views)]).tolist()
        if (count := int((ids == self.token).sum())) not in ends:
            raise InputError("a picture's tokens would be cut. Raise --max-length, or lower --max-image-size.")
        return views[: ends.index(count)]

    def pixels(self, *pictures: Picture) -> dict[str, Any]:
        """Make the model's arguments for these pictures, as tensors on the host."""
        coming = self._coming.pop(pictures[0].digest, None) if len(pictures) == 1 else None
        return self._pixels(*pictures) if coming is None else coming.result()

    def begin(self, picture: Picture) -> None:
        """Have another thread decode a picture that is soon needed, unless enough are waiting."""
        is_due = picture.digest not in self.settled and picture.digest not in self._coming
        if is_due and len(self._coming) * self._largest < _BYTES_AHEAD:
            self._coming[picture.digest] = _threads().submit(self._pixels, picture)

    def save(self, folder: Path, tokenizer: Any) -> None:
        """Save it with this tokenizer, in place of the starting model's files."""
        processor = self._load()
        processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
        processor.save_pretrained(folder)

    def _blank(self, size: tuple[int, int], name: str) -> Any:
        return self._processed([require("PIL.Image", "vision").new("RGB", size, "grey")], name)

    def _pixels(self, *pictures: Picture) -> dict[str, Any]:
        made = self._processed([picture.open(self.longest) for picture in pictures], pictures[0].name)
        pixels = {name: value for name, value in made.items() if name not in (*_OF_TEXT, *_TOKEN_TYPES)}
        self._largest = max(2**20, *(value.nbytes for value in pixels.values()))
        return pixels

    def _processed(self, images: list[Any], name: str) -> Any:
        try:
            if not hasattr(self.stock, "tokenizer"):
                return self.stock(images, return_tensors="pt")
            text = self.stock.image_token * len(images)
            return self.stock(images=[images], text=[text], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            raise InputError(f"the model's processor refuses the picture {name}: {first_line(error)}") from error


def decoding_ahead(batch: list[Example]) -> list[Example]:
    """Begin to decode a batch's pictures, and return the batch."""
    views: Iterable[View] = (view for one in batch if one.extras for own in views_of(one) for view in own)
    for view in views:
        view.processor.begin(view.picture)
    return batch


@lru_cache(maxsize=4)
def processor_for(tokenizer: Any) -> PictureProcessor:
    """Give the processor that goes with a tokenizer."""
    longest = tokenizer.init_kwargs.get(MAX_IMAGE_SIZE)
    return PictureProcessor(partial(_load, tokenizer.name_or_path, longest), longest)


def _load(source: str, longest: int | None) -> Any:
    import transformers

    files = [transformers.ProcessorMixin.get_processor_dict, transformers.ImageProcessingMixin.get_image_processor_dict]
    kind: Any = None
    for read in files:
        with suppress(OSError):
            kind = kind or getattr(transformers, read(source)[0].get("processor_class") or "", None)
    if kind is None or "image_processor" not in kind.get_attributes():
        raise InputError(f"{source} has no vision tower, so it cannot see this picture. Choose a model that has one.")
    # A processor of videos would need torchvision.
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    kind = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
    try:
        processor = kind.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"the processor of {source} cannot be loaded: {first_line(error)}") from error
    if longest and (tile := getattr(processor.image_processor, "max_image_size", None)):
        # It would scale the picture up again, to cut it into tiles.
        side = tile["longest_edge"]
        processor.image_processor.size.longest_edge = min(max(longest, side), _MOST_TILES * side)
    return processor


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(8, max(1, (os.cpu_count() or 1) // 2)), "truestep-pictures")
