"""seen.json: digests of the rows that a run's model has trained on. It stays out of model/, which gets published."""

import base64
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError, first_line
from truestep.runs.folder import FORMAT_VERSION, SEEN_FILE, RunFolder

_DIGEST = "<u8"


def _nothing() -> NDArray[np.uint64]:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class Seen:
    """What some runs did with their rows."""

    trained: NDArray[np.uint64] = field(default_factory=_nothing)
    held: NDArray[np.uint64] = field(default_factory=_nothing)  # Held out, by one run or another.
    origin: str | None = None  # The model that the first of them started from.

    def __or__(self, other: Self) -> "Seen":
        trained, held = np.union1d(self.trained, other.trained), np.union1d(self.held, other.held)
        return Seen(trained, held, self.origin or other.origin)


def seen_by(model: str) -> Seen | None:
    """Read the rows of a run's model/ or adapter/, and of all runs behind it. Any other model has no record."""
    folder = Path(model).resolve()
    if folder.name not in ("model", "adapter") or not (path := RunFolder(folder.parent).seen_file).is_file():
        return None
    earlier, own = _read(path, folder.parent)
    return earlier | own


def seen_before(run: Path) -> Seen | None:
    """Read what the run in this folder inherited, so that it resumes alike wherever its starting model has moved."""
    return _read(run / SEEN_FILE, run)[0] if (run / SEEN_FILE).is_file() else None


def write_seen(run: Path, earlier: Seen, own: Seen) -> None:
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "origin": earlier.origin}
    if earlier.origin and (folder := Path(earlier.origin).resolve()).is_dir():
        # Relative, so that the two may move together. On Windows, no such path leads to another drive.
        is_near = folder.drive == run.resolve().drive
        content |= {"origin": None, "origin_folder": os.path.relpath(folder, run.resolve()) if is_near else str(folder)}
    for part, seen in (("earlier", earlier), ("own", own)):
        digests = {"trained": seen.trained, "held": seen.held}
        content[part] = {key: base64.b64encode(one.astype(_DIGEST).tobytes()).decode() for key, one in digests.items()}
    RunFolder(run).write_json(SEEN_FILE, content)


def _read(path: Path, run: Path) -> tuple[Seen, Seen]:
    def part(name: str) -> Seen:
        trained, held = (base64.b64decode(content[name][key], validate=True) for key in ("trained", "held"))
        return Seen(np.frombuffer(trained, _DIGEST), np.frombuffer(held, _DIGEST), origin)

    try:
        content = json.loads(path.read_bytes())
        origin = content["origin"]
        if folder := content.get("origin_folder"):
            origin = os.path.normpath(run.resolve() / folder)
        return part("earlier"), part("own")
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}). Put it back, or delete it to have every row count as unseen."
        ) from None
