"""Files that a model may or may not have, in its folder or on the hub."""

import json
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from truestep.core.errors import InputError

HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_PAUSE = 60  # Seconds without a request after one has failed, since the library tries each for many.
_failures: dict[str, float] = {}  # By model, when its pause ends.


def optional_file(name: str, file: str, *, matters: bool = False) -> Path | None:
    """Find a model's file, or None. If its absence `matters`, not knowing whether the hub has it is an error."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    if (found := _on_hub(name, file)) or not matters or _is_known_absent(name, file):
        return found
    raise InputError(
        f'the hub cannot be reached, and the cache does not tell whether "{name}" has {file}, which would change '
        "how it is used. Run this once with the network and without HF_HUB_OFFLINE, or give a local model's folder."
    )


def _on_hub(name: str, file: str) -> Path | None:
    has_just_failed = time.monotonic() < _failures.get(name, 0)
    try:
        return _fetched(name, file, constants.HF_HUB_CACHE, has_just_failed)
    except LocalEntryNotFoundError:
        if not (has_just_failed or constants.HF_HUB_OFFLINE):
            _failures[name] = time.monotonic() + _PAUSE
        return None


@lru_cache(maxsize=256)  # Each look is a request.
def _fetched(name: str, file: str, cache: str, stays_local: bool) -> Path | None:
    try:
        return Path(hf_hub_download(name, file, cache_dir=cache, local_files_only=stays_local))
    except LocalEntryNotFoundError:
        raise
    except EntryNotFoundError:
        # The library leaves this mark itself, except behind a mirror whose 404 names no commit.
        with suppress(OSError):
            if snapshot := _snapshot(name):
                mark = snapshot.parents[1] / ".no_exist" / snapshot.name / file
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return None


def _is_known_absent(name: str, file: str) -> bool:
    """Look for the mark of an earlier request, or in the list of files that a whole download leaves."""
    if try_to_load_from_cache(name, file) is not None:
        return True
    with suppress(OSError, ValueError, KeyError):
        if snapshot := _snapshot(name):
            listed = json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())
            return file not in listed["files"]
    return False


def _snapshot(name: str) -> Path | None:
    found = (try_to_load_from_cache(name, file) for file in ("config.json", "adapter_config.json"))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)
