"""Maps the files of earlier releases to today's terms. No other module knows that there were any.

What a setting can express, a resumed run keeps. In all else it goes on from its checkpoint in today's way, and says so.
"""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from truestep.core.messages import Note
from truestep.core.settings import Settings
from truestep.core.yaml_file import read_mapping
from truestep.runs.config import derived_in
from truestep.runs.reports.saved import read_json

REVISION = 2  # Rises with each release that reads data or trains otherwise. The first recorded none, and is 0.
THIS_RELEASE = {"revision": REVISION}  # For a new run.json.

# What the first release did, where its files do not say.
_FIRST = {"head_init": "random", "pooling": "stock", "select": "best"}
# Likewise for both releases before revision 2. They inferred some settings by other rules, and recorded the outcome.
_SECOND = {"group": "none", "exact_labels": True, "new_classes": "replace"}
_INFERRED = ("task", "text", "label", "choices", "max_length")
_TARGET_LENGTH = 512
_CHECKSUM_LENGTH = 8
_FROZEN = "model's frozen weights"
_GOES_ON = (
    "an earlier release began this run. It goes on from its checkpoint with the settings that it had, and in today's "
    "way where no setting gives the old one. CHANGELOG.md lists what has changed."
)
_READ_OTHERWISE = (
    " If the file is as it was: an earlier release began this run, and this one may read the file differently. "
    "`truestep inspect FILE` shows how it is read now."
)


def recorded_in(out: str | Path) -> dict[str, Any]:
    """Read the settings that the run in this folder began with. Empty if there is none."""
    recorded = _manifest(out).get("settings", {})
    return _FIRST | recorded if recorded and "head_init" not in recorded else recorded


def read_config(path: Path, kind: type[Settings]) -> tuple[dict[str, Any], set[str]]:
    """Read a settings file's values, and which of them were derived."""
    saved, marked = read_mapping(path), derived_in(path)
    if marked is not None or not path.with_name("run.json").exists():
        return saved, marked or set()
    # The first release marked none, so a value counts as derived if it is what that release would have derived.
    saved = {name: value for name, value in _FIRST.items() if name in kind.names()} | saved
    rank = saved.get("lora_rank")
    usual = _FIRST | {"epochs": 3, "batch_size": 32, "lr": 2e-4 if rank else 5e-5, "lora_alpha": rank and 2 * rank}
    derivable = (name for name in usual if name in kind.names() and kind.typed(name, None) in (None, "auto"))
    return saved, {name for name in derivable if saved.get(name) == usual[name]}


def sweep_defaults(saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], list[Note]]:
    """Keep a sweep's runs comparable. Return its sweep.json's header, the defaults that it began with, and notes."""
    derives, revision = saved.get("derives", not saved), saved.get("revision", 1) if saved else REVISION
    values = ({} if derives else _FIRST | {"batch_size": 32}) | (_SECOND if revision < 2 else {})
    kept = Note("As an earlier release began this sweep, its runs all keep that release's hold-out and labels.")
    return {"derives": derives, "revision": revision}, values, [kept] if values else []


def sweep_run(settings: Any, header: Mapping[str, Any]) -> Any:
    """Fix the epochs and the rate of a run in a sweep that began before they were derived from the data."""
    return settings if header["derives"] else settings.completed()


def advice_on_changed_data(manifest: Mapping[str, Any]) -> str:
    return _READ_OTHERWISE if manifest.get("revision", 0) < REVISION else ""


def is_digest_of_files(digest: str | None, files: Sequence[Path]) -> bool:
    """Verify a digest from the time when a model was known by its files' bytes."""
    if len(digest or "") != _CHECKSUM_LENGTH:
        return False
    checksum = 0
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return digest == f"{checksum:08x}"


def is_digest_of_config(digest: str | None, config: Mapping[str, Any]) -> bool:
    """Likewise for a config, whose weights' type used to count."""
    values = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
    return digest == f"{zlib.crc32(repr(json.dumps(values, sort_keys=True)).encode()):08x}"


@dataclass(frozen=True)
class Migration:
    """Translates for one resumed run. For a run of this release, or a new one, every method leaves things alone."""

    manifest: Mapping[str, Any] = field(default_factory=dict)  # Empty unless an earlier release wrote it.
    has_eval_files: bool = False
    digests: Mapping[str, str] = field(default_factory=dict)  # As the run took them, whichever release began it.

    @classmethod
    def of(cls, out: str | None, resume: bool, has_eval_files: bool = False) -> Self:
        manifest = _manifest(out) if resume and out else {}
        is_earlier = manifest.get("revision", 0) < REVISION
        return cls(manifest if is_earlier else {}, has_eval_files, manifest.get("contents", {}))

    @property
    def settings(self) -> dict[str, Any]:
        """The values that stand in for today's defaults."""
        recorded = self.manifest.get("settings", {})
        return _SECOND | {name: recorded[name] for name in _INFERRED if name in recorded} if recorded else {}

    @property
    def announcement(self) -> list[Note]:
        return [Note(_GOES_ON, "warning")] if self.manifest else []

    def schema(self, schema: Any, tokenizer: Any) -> Any:
        """Cut answers at the length wherever it falls and a target after 512 tokens, and compare unit vectors."""
        if not self.manifest:
            return schema
        target = schema.max_target_length
        if target and not self.manifest["settings"].get("max_target_length"):
            target = min(target, _TARGET_LENGTH, tokenizer.model_max_length)
        options = {name: value for name, value in schema.options.items() if name != "whole_answers"}
        if "encoding" in options:
            options["encoding"] |= {"similarity": "cosine", "normalize": True}
        return replace(schema, max_target_length=target, options=options)

    def accepted(self, notes: Iterable[Note]) -> list[Note]:
        """Make warnings of the refusals of rows that the run has trained on already."""
        waived = {"level": "warning", "rewrites": True} if self.manifest else {}
        return [note._replace(**waived) if note.level == "refusal" else note for note in notes]  # type: ignore[arg-type]

    def contents(self, digests: dict[str, str], notes: Sequence[Note], model: Any) -> dict[str, str]:
        """Restate today's digests as the run took them. Those of the data may differ only where the notes say why."""
        from truestep.core.weights import frozen_checksum

        recorded = self.manifest.get("contents", {})
        excused = {name for name in recorded if name.endswith(" data") and any(note.rewrites for note in notes)}
        if self._searched_hold_out_alone:
            excused.add("evaluation data")
        if _FROZEN in recorded and model.config.get_text_config() is not model.config:
            excused.add(_FROZEN)  # It loaded a model without its towers, or left them trainable.
        elif _FROZEN in recorded:  # It knew the model by these, and not by its files.
            digests = digests | {_FROZEN: frozen_checksum(model)}
        return digests | {name: recorded[name] for name in excused}

    def identity(self, identity: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Leave out the target length where the run filled it in without recording it. The digests cover it."""
        unrecorded = self.manifest and not self.manifest["settings"].get("max_target_length")
        return identity | {"settings": identity["settings"] | {"max_target_length": None}} if unrecorded else identity

    def progress(self, progress: dict[str, Any]) -> dict[str, Any]:
        """Drop scores that today's cannot be compared with, and give a checkpoint its batch source's state."""
        if "batches" in progress:
            return progress
        return progress | {"batches": {}} | ({"evaluations": []} if self._searched_hold_out_alone else {})

    def tensors(self, saved: Mapping[str, Any], strategy: Any) -> Mapping[str, Any]:
        """Give a checkpoint today's names, and the first values of the weights and the rows that it kept frozen."""
        if not self.manifest:
            return saved
        fresh = strategy.whole_state(optimizer=False)
        # A model's text part used to be loaded by itself.
        names = {key.removeprefix("model/").replace("language_model.", ""): key.removeprefix("model/") for key in fresh}
        tensors = dict(fresh)
        for key in saved:
            kind, _, name = key.rpartition("/")
            value, whole = saved[key], fresh.get(f"model/{(name := names.get(name, name))}")
            if whole is not None and value.ndim == 2 and len(value) < len(whole) and "trainable_tokens" in name:
                longer = whole.clone() if kind == "model" else whole.new_zeros(whole.shape)
                longer[: len(value)], value = value, longer
            tensors[f"{kind}/{name}"] = value
        return tensors

    @property
    def _searched_hold_out_alone(self) -> bool:
        """Whether the run is a search model's whose held-out queries did not search the training passages."""
        settings = self.manifest.get("settings", {})
        return settings.get("task") == "embedding" and not self.has_eval_files


def _manifest(out: str | Path) -> dict[str, Any]:
    return read_json(Path(out, "run.json").expanduser())
