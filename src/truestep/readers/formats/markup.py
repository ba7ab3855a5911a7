"""XML, such as TMX, as rows for --map."""

import re
from collections import Counter
from typing import Any
from xml.etree import ElementTree

from truestep.core.errors import InputError
from truestep.readers.formats.cells import MAX_NESTING, TOO_DEEP
from truestep.readers.formats.files import File


def markup_of(file: File, start: str) -> str | None:
    """Name the file's kind of XML, if it is any."""
    if re.match(r"\s*<", start) and (file.suffix == ".tmx" or "<tmx" in start):
        return "TMX"
    return "XML" if re.match(r"\s*<\?xml\s", start) or (file.suffix == ".xml" and "<" in start) else None


def elements_in(file: File) -> list[dict[str, Any]]:
    """Read the outermost elements that recur, such as TMX's <tu>."""
    with file.binary() as stream:
        try:
            level = [ElementTree.parse(stream).getroot()]
        except ElementTree.ParseError as error:
            raise InputError(f"{file.name} is not valid XML: {error}.") from None
    outermost = level
    while level := [child for element in level for child in element]:
        ((tag, count),) = Counter(element.tag for element in level).most_common(1)
        if count > 1:
            return [_fields(element, 0) for element in level if element.tag == tag]
    return [_fields(element, 0) for element in outermost]


def _fields(element: ElementTree.Element, depth: int) -> dict[str, Any]:
    """Give an element's attributes, all its `text`, and a list for each kind of child."""
    if depth > MAX_NESTING // 2:
        raise InputError(TOO_DEEP)
    fields: dict[str, Any] = {name.rpartition("}")[2]: value for name, value in element.items()}
    children: dict[str, list[Any]] = {}
    for child in element:
        children.setdefault(child.tag.rpartition("}")[2], []).append(_fields(child, depth + 1))
    return {"text": "".join(element.itertext()).strip()} | fields | children
