"""The run folder: who may write to it, and which of its files are ours."""

import json
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from truestep.core.errors import InputError
from truestep.core.messages import say
from truestep.core.settings import flag
from truestep.runs.changes import refuse_changes
from truestep.runs.checkpoints import Checkpoints
from truestep.runs.config import derived_in, write_config
from truestep.runs.files import follow_umask, remove_if_empty, sync, to_json, write_whole, writing
from truestep.runs.migrate import THIS_RELEASE
from truestep.runs.reports.saved import read_json
from truestep.runs.reports.trackers import TRACKER_FILES
from truestep.runs.settings import RunSettings

FORMAT_VERSION = 1
_MANIFEST = "run.json"
SEEN_FILE = "seen.json"
NEGATIVES_FILE, TEACHER_FILE = "hard-negatives.jsonl", "teacher-scores.jsonl"
_RECORDS = (SEEN_FILE, "result.json", "config.yaml", "metrics.jsonl", "analysis.json", "curves.png", "report.html")
_FILES = (*_RECORDS, NEGATIVES_FILE, TEACHER_FILE)
_FOLDERS = ("model", "adapter", "checkpoints")
_MODEL_FOLDERS = ("model/", "adapter/")
BASE_FILE = "base.json"  # In adapter/.
_CARDS = {"model/README.md", "adapter/README.md"}
_SAVED_FORM = {"save_dtype": "fp32", "no_merge": False}  # As in a run that records neither.
_REPLACED = ".replaced"  # The records of the run whose model is still in model/, while --overwrite trains the next.


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.log = self.path / "metrics.jsonl"

    def admit(self, settings: RunSettings) -> None:
        """Refuse a folder that this run may not use. Nothing is changed, so it can be called before any slow work."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        if not (self.path / _MANIFEST).exists():
            for path in (self.path / name for name in (*_FILES, *_FOLDERS)):
                if path.is_file() or any(path.glob("*")):
                    raise InputError(f"{path} was not written by truestep and would be replaced. Choose another --out.")
        elif not (settings.resume or settings.overwrite):
            raise InputError(
                f"{self.path} already holds a run. Continue it with --resume, replace it with --overwrite, "
                "or choose another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system holds the lock for this process, so a run that is killed leaves none behind."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"another run is using {self.path}. Wait for it, or choose another --out.") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        try:
            yield
        finally:
            lock.release()

    def claim(
        self,
        settings: RunSettings,
        config: dict[str, Any],
        derived: Collection[str],
        identity: dict[str, dict[str, Any]],
    ) -> None:
        """Start, replace or continue the folder's run. `identity` is what must not change for the last of these."""
        self.admit(settings)
        identity = json.loads(to_json(identity))
        if (self.path / _MANIFEST).exists() and settings.resume:
            saved = self._read(_MANIFEST)
            saved["contents"] |= {name: identity["contents"].get(name) for name in saved.pop("may_change", ())}
            refuse_changes(self.path, saved, identity)
            if (result := self.result()) is not None and not self._reopen_if_model_is_gone(result):
                self._refuse_other_form(config)
                return
            self.write_json(_MANIFEST, saved)
            if (self.path / "config.yaml").exists():  # A resume takes them from there, as if they were given.
                derived = derived_in(self.path / "config.yaml") or derived
        else:
            with writing(self.path):
                kept = self._clear() if (self.path / _MANIFEST).exists() else []
            header = {"format_version": FORMAT_VERSION, **THIS_RELEASE}
            self.write_json(_MANIFEST, {**header, **identity, "files": kept})
        manifest = self._read(_MANIFEST)
        trackers = {
            *manifest.get("trackers", ()),
            *(name for name in settings.track if not (self.path / name).exists()),
        }
        self.write_json(_MANIFEST, manifest | {"trackers": sorted(trackers)})
        write_config(self.path / "config.yaml", config, derived)

    def allow_change(self, digest: str) -> None:
        """Let the next resume record this digest anew."""
        self.write_json(_MANIFEST, self._read(_MANIFEST) | {"may_change": [digest]})

    @property
    def keeps_replaced_model(self) -> bool:
        """Whether model/ is still that of the complete run which this one is to replace."""
        return (self.path / _REPLACED / "result.json").is_file()

    @property
    def model_folder(self) -> Path:
        base = read_json(self.path / "adapter" / BASE_FILE)
        return self.path / ("adapter" if base and not base.get("has_model") else "model")

    @property
    def seen_file(self) -> Path:
        """The record of the rows behind the model that is in the folder now."""
        return (self.path / _REPLACED if self.keeps_replaced_model else self.path) / SEEN_FILE

    def result(self) -> dict[str, Any] | None:
        return self._read("result.json") if (self.path / "result.json").exists() else None

    def fold_path(self, fold: int) -> Path:
        """Where a fold of cross-validation trains, until it is scored. Folds count from 0."""
        return self.checkpoints.folder / f"fold-{fold + 1}"

    def fold_scores(self) -> list[dict[str, Any]]:
        return self._read(_MANIFEST).get("folds", [])

    def finish_fold(self, scores: dict[str, Any]) -> None:
        """Note the next fold's scores, and remove all else of it."""
        self.write_json(_MANIFEST, self._read(_MANIFEST) | {"folds": [*self.fold_scores(), scores]})
        self._remove_folds()

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        write_whole(self.path / name, to_json(content, indent=2) + "\n")

    def publish(self, write: Callable[[Path], Any]) -> Any:
        """Have `write` fill a draft of the folder with model/ and the like, then move its files in and note them."""
        draft = self.path / ".partial"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            with writing(self.path / "model"):
                draft.mkdir()
                outcome = write(draft)
                self._move_in(draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return outcome

    def _move_in(self, draft: Path) -> None:
        files = {path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()}
        for name in files:  # All are on the disk before the first takes an old one's place.
            follow_umask(draft / name)
            sync(draft / name)
        manifest = self._read(_MANIFEST)
        card = f"{RunFolder(draft).model_folder.name}/README.md"
        ours = {*manifest["files"], *files, card}
        self.write_json(_MANIFEST, manifest | {"files": sorted(ours)})
        if has_model := RunFolder(draft).model_folder.exists():
            shutil.rmtree(self.path / _REPLACED, ignore_errors=True)
        for name in files:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(self.path / name)
        if has_model:
            outdated = {name for name in ours - files - {card} if name.startswith(_MODEL_FOLDERS)}
            self._remove(outdated)
            self.write_json(_MANIFEST, manifest | {"files": sorted(ours - outdated)})

    def _reopen_if_model_is_gone(self, result: dict[str, Any]) -> bool:
        """Make a complete run without its model an unfinished one, whose last step is to write the model."""
        listed = self._read(_MANIFEST)["files"]
        folder = "adapter" if f"adapter/{BASE_FILE}" in listed and "model/config.json" not in listed else "model"
        files = [name for name in listed if name.startswith(f"{folder}/") and name not in _CARDS]
        if not (missing := [name for name in files if not (self.path / name).exists()]):
            return False
        steps = {result["steps"], result["selected_step"]} - {0}
        if any(map(self.checkpoints.damage, steps)):
            raise InputError(
                f"{self.path / missing[0]} is gone, and so is the checkpoint to write it from. "
                "Put it back, or train anew with --overwrite."
            )
        if missing != files:  # The others may have been edited.
            raise InputError(
                f"{self.path / missing[0]} is gone. Put it back, or move {self.path / folder} away, "
                "and --resume writes the model again."
            )
        say(f"{self.path / folder} is gone, so it is written again from the run's checkpoint.")
        (self.path / "result.json").unlink()
        return True

    def _refuse_other_form(self, config: dict[str, Any]) -> None:
        """The saved model is not simply replaced, since its files may have been edited."""
        path = self.path / "config.yaml"
        saved = _SAVED_FORM | (yaml.safe_load(path.read_bytes()) if path.exists() else config)
        for name in _SAVED_FORM.keys() & config.keys():
            if config[name] != saved[name]:
                raise InputError(
                    f"the run in {self.path} is complete, and was saved with another {flag(name)}. "
                    f"Move {self.model_folder} away, and this command writes the model again."
                )

    def _clear(self) -> list[str]:
        """Make room for a new run, and return the files of the model, which stays until there is a new one."""
        manifest = self._read(_MANIFEST)
        if (self.path / "result.json").exists():
            (self.path / _REPLACED).mkdir(exist_ok=True)
            for name in (name for name in _FILES if (self.path / name).exists()):
                (self.path / name).replace(self.path / _REPLACED / name)
        kept = [name for name in manifest["files"] if name.startswith(_MODEL_FOLDERS)]
        self.checkpoints.keep_only(())
        self.checkpoints.abandon()
        self._remove_folds()
        for name in set(manifest.get("trackers", ())) & set(TRACKER_FILES):
            shutil.rmtree(self.path / name, ignore_errors=True)
        self._remove({*_FILES, *manifest["files"]} - {*kept})
        return kept

    def _remove_folds(self) -> None:
        for manifest in self.checkpoints.folder.glob(f"fold-*/{_MANIFEST}"):
            shutil.rmtree(manifest.parent, ignore_errors=True)

    def _remove(self, names: Collection[str]) -> None:
        for path in (self.path / name for name in names):
            if path.resolve().is_relative_to(self.path.resolve()):
                path.unlink(missing_ok=True)
        for name in _FOLDERS:
            remove_if_empty(self.path / name)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.path / name).read_bytes())
            version = content["format_version"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.path / name} is damaged, or not truestep's. Choose another --out.") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer truestep. Upgrade truestep to read it.")
        return content
