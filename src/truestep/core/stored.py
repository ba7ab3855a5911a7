"""truestep's value types as JSON, with their arrays in files beside it. Reading them back runs no code."""

import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

_FILE = "values.json"
_IN_A_FILE_FROM, _MAPPED_FROM = 2**16, 2**20  # Bytes.


class Unstorable(TypeError):
    pass


def store(value: Any, folder: Path) -> None:
    """Write numbers, texts, containers, arrays, and truestep's own dataclasses and named tuples."""
    names = (f"array-{number}" for number in count())

    def plain(value: Any) -> Any:
        kind = type(value)
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            if value.nbytes < _IN_A_FILE_FROM and not isinstance(value, np.memmap):
                return {"numbers": [value.ravel().tolist(), value.dtype.str, value.shape]}
            if (path := getattr(value, "filename", None)) is None or Path(path).parent != folder.resolve():
                value.tofile(path := folder / next(names))
            return {"array": [Path(path).name, value.dtype.str, value.shape]}
        if fields := _fields(kind):
            return {"object": [kind.__module__, kind.__name__, [plain(getattr(value, name)) for name in fields]]}
        if isinstance(value, Mapping):
            return {"dict": [[plain(key), plain(item)] for key, item in value.items()]}
        if isinstance(value, Sequence) and kind is not bytes:
            return {"tuple": list(map(plain, value))} if kind is tuple else list(map(plain, value))
        raise Unstorable(kind.__name__)

    (folder / _FILE).write_text(json.dumps(plain(value)), encoding="utf-8")


def restored(folder: Path) -> Any:
    """Read what `store` has written. Large arrays are mapped, and cannot be changed."""

    def typed(tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        if tag == "numbers":
            return np.array(content[0], content[1]).reshape(content[2])
        if tag == "array":
            path, dtype, shape = folder / Path(content[0]).name, np.dtype(content[1]), tuple(content[2])
            is_large = path.stat().st_size >= _MAPPED_FROM
            return np.memmap(path, dtype, "r", shape=shape) if is_large else np.fromfile(path, dtype).reshape(shape)
        return _made(*content) if tag == "object" else dict(content) if tag == "dict" else tuple(content)

    return json.loads((folder / _FILE).read_text(encoding="utf-8"), object_hook=typed)


def _fields(kind: Any) -> Sequence[str]:
    if not getattr(kind, "__module__", "").startswith("truestep."):
        return ()
    is_dataclass = dataclasses.is_dataclass(kind)
    return [field.name for field in dataclasses.fields(kind)] if is_dataclass else getattr(kind, "_fields", ())


def _made(module: str, name: str, values: list[Any]) -> Any:
    if module.startswith("truestep."):
        __import__(module)
    if not (fields := _fields(kind := getattr(sys.modules.get(module), name, None))):
        raise ValueError(f"{module}.{name} is none of truestep's value types")
    assert kind is not None
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    made = object.__new__(kind)
    for field, value in zip(fields, values, strict=True):
        object.__setattr__(made, field, value)
    return made
