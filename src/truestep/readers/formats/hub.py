"""Data sets on the Hugging Face hub, named as hf://OWNER/NAME[/CONFIG][:SPLIT]."""

import re
from collections.abc import Sequence
from typing import Any

from truestep.core.errors import InputError, require
from truestep.core.messages import say
from truestep.core.settings import Source, suggestion
from truestep.readers.formats.cells import listing, quote

_SCHEME = "hf://"
# The hub's own addresses have "datasets/" before the owner.
_NAME = r"hf://(?:datasets/)?(?P<name>\w[\w.-]*/\w[\w.-]*)"
_ADDRESS = re.compile(_NAME + r"(?:/(?P<config>[^/:]+))?/?(?::(?P<split>\w+(?:\.\w+)*))?")
_FOR_EVALUATION = re.compile(r"(val|valid|validation|dev|eval)([_.][\w.]+)?")


def is_on_hub(source: Source) -> bool:
    return isinstance(source, str) and source.startswith(_SCHEME)


def open_split(address: str) -> tuple[str, Any]:
    """The address with its split, and that split's `datasets.Dataset`. Unless named, it is train, or the only one."""
    splits, wanted = _load(address), _parse(address)["split"]
    split = wanted or _main_split(splits)
    if split not in splits:
        bare = address.rpartition(":")[0] if wanted else address
        hint = suggestion(split, splits) or f" Name one, as in {bare}:SPLIT."
        raise InputError(f"{address} has no split {quote(split)}. Its splits are {listing(splits)}.{hint}")
    return address if wanted else f"{address}:{split}", splits[split]


def other_splits(sources: Sequence[Source], *, evals: bool, test: bool) -> tuple[tuple[str, ...], str | None]:
    """The evaluation and test splits that are wanted, where training has one data set that names no split."""
    if len(sources) > 1 or not is_on_hub(train := sources[0]) or split_named(train):
        return (), None
    splits = _load(train)
    if (main := _main_split(splits)) not in splits:
        return (), None
    others = [split for split in splits if split != main]
    for_evaluation = [split for split in others if evals and _FOR_EVALUATION.fullmatch(split)]
    for_test = ["test"] if test and "test" in others else []
    if unused := [split for split in others if split not in for_evaluation + for_test]:
        say(f"{train}: not using {listing(unused)}. --eval and --test take a split as {train}:{unused[0]}.")
    return tuple(f"{train}:{split}" for split in for_evaluation), f"{train}:test" if for_test else None


def split_named(source: Source) -> str | None:
    return _parse(source)["split"] if is_on_hub(source) else None


def _main_split(splits: Any) -> str:
    return next(iter(splits)) if len(splits) == 1 else "train"


def _parse(address: str) -> re.Match[str]:
    if not (parts := _ADDRESS.fullmatch(address)):
        raise InputError(f"{quote(address)} is no data set's address. Write it as hf://OWNER/NAME[/CONFIG][:SPLIT].")
    return parts


def _load(address: str) -> Any:
    """`datasets` keeps what it has fetched, and runs no code from a data set."""
    parts, datasets = _parse(address), require("datasets", "datasets")
    try:
        return datasets.load_dataset(parts["name"], parts["config"])
    except Exception as error:  # It raises what the network, the hub and each format's reader raise.
        # Its first two lines list the configs, where one is missing.
        reason = " ".join(str(error.__cause__ or error).strip().splitlines()[:2])
        fix = f" Name a config as in {_SCHEME}{parts['name']}/CONFIG." if "Config" in reason else ""
        raise InputError(f"{address} cannot be loaded: {reason.rstrip('.')}.{fix}") from error
