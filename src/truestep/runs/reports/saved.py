"""A run as its folder tells it, finished or not."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from truestep.core.errors import InputError, first_line
from truestep.core.yaml_file import read_mapping
from truestep.runs.reports.history import Line, read_history
from truestep.runs.scores import ScoredSet, scored_sets


@dataclass(frozen=True)
class SavedRun:
    folder: Path
    settings: dict[str, Any]
    lines: list[Line]
    result: dict[str, Any]  # Empty until the run is complete.

    @classmethod
    def read(cls, folder: Path, result: dict[str, Any] | None = None) -> Self:
        """`result` stands in for result.json, which is the last file that a run writes."""
        if not (folder / "config.yaml").is_file():
            raise InputError(f"{folder} is not a run folder: it has no config.yaml. Give the --out folder of a run.")
        return cls(
            folder=folder,
            settings=read_mapping(folder / "config.yaml"),
            lines=read_history(folder) if (folder / "metrics.jsonl").exists() else [],
            result=read_json(folder / "result.json") if result is None else result,
        )

    @property
    def name(self) -> str:
        return Path(os.path.normpath(self.folder.absolute())).name

    @property
    def steps(self) -> int:
        return self.result["steps"] if self.result else max((line["step"] for line in self.lines), default=0)

    @property
    def sets(self) -> list[ScoredSet]:
        """The saved model's scores; of an unfinished run, those of its latest evaluation."""
        if self.result:
            return scored_sets(self.result)
        for line in reversed(self.lines):
            if scores := {name[5:]: value for name, value in line.items() if name.startswith("eval_")}:
                return [ScoredSet(f"step {line['step']:,}", scores, {})]
        return []

    @property
    def headline(self) -> tuple[str, ScoredSet] | None:
        """The deciding metric, and the set that says most about it: the test set, which has decided nothing."""
        if not (self.result and self.sets):
            return None
        chosen = self.sets[-1] if self.sets[-1].is_test else self.sets[0]
        chosen = chosen.unseen if chosen.unseen and chosen.unseen.metrics else chosen
        own = next((name for name in chosen.metrics if not name.startswith("loss")), "loss")
        metric = self.result.get("metric") or own
        return (metric, chosen) if metric in chosen.metrics else None

    @property
    def metrics(self) -> dict[str, float | None]:
        """The metrics of the first evaluation set."""
        return self.result.get("metrics", {}) if self.result else next((one.metrics for one in self.sets), {})


def read_json(path: Path) -> dict[str, Any]:
    """An optional file of a run folder; empty when it is not there."""
    if not path.exists():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {first_line(error)}.") from None
