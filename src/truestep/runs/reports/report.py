"""report.html: one run in full, or several side by side. A page is one file, with no scripts and no links out."""

import io
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from truestep.core.settings import Settings
from truestep.runs.files import write_output
from truestep.runs.reports import curves
from truestep.runs.reports.answer import answer_of, next_steps
from truestep.runs.reports.pages import render
from truestep.runs.reports.saved import SavedRun, read_json
from truestep.runs.settings import RunSettings

MOST_POINTS = 2000  # In the plot of predictions against targets.
PLACE_SETTINGS = ("out", "resume", "overwrite")  # They say where a run is kept, and nothing about what it is.


def write_report(run: Path, result: dict[str, Any] | None = None, kind: type[Settings] = RunSettings) -> None:
    """Write curves.png and report.html into a run's folder. `kind` knows which of its settings need others."""
    saved = SavedRun.read(run, result)
    if picture := _curves(saved):
        write_output(run / "curves.png", picture)
    write_output(run / "report.html", _page(saved, picture, kind))


def write_report_to(run: Path, out: Path, kind: type[Settings] = RunSettings) -> None:
    """Write a run's report elsewhere, leaving its folder as it is."""
    saved = SavedRun.read(run)
    write_output(out, _page(saved, _curves(saved), kind))


def write_comparison(runs: Sequence[Path], out: Path) -> None:
    """Write a page with the metrics and curves of several runs, and the settings in which they differ."""
    read = [SavedRun.read(run) for run in runs]
    parent = os.path.commonpath([run.resolve().parent for run in runs])
    saved = {str(run.folder.resolve().relative_to(parent)): run for run in read}
    settings = dict.fromkeys(name for run in read for name in run.settings if name not in PLACE_SETTINGS)
    differing = [name for name in settings if any(run.settings.get(name) != read[0].settings.get(name) for run in read)]
    deciding = [run.result["metric"] for run in read if run.result.get("metric")]
    metrics = list(dict.fromkeys([*deciding, *(name for run in read for name in run.metrics)]))
    metrics = [name for name in metrics if any(name in run.metrics for run in read)]

    titles = {"loss": "Training loss"} | {f"eval_{name}": f"Evaluation {name}" for name in ("loss", *metrics)}
    series = {name: curves.series_of(run.lines) for name, run in saved.items()}
    panels: dict[str, dict[str, curves.Series]] = defaultdict(dict)
    for key, title in list(titles.items())[:4]:
        for name in saved:
            if key in series[name]:
                panels[title][name] = series[name][key]
    picture = _png(curves.draw(panels, shared_legend=True)) if panels else None
    page = render("comparison.html", runs=saved, differing=differing, metrics=metrics, curves=picture)
    write_output(out, page)


def _curves(run: SavedRun) -> bytes | None:
    panels = curves.panels_of(run.lines)
    return _png(curves.draw(panels, selected_step=run.result.get("selected_step"))) if panels else None


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _page(run: SavedRun, picture: bytes | None, kind: type[Settings]) -> str:
    analysis = read_json(run.folder / "analysis.json")
    updates = [line for line in run.lines if "seconds" in line and "loss" in line]
    seconds = sum(line["seconds"] for line in updates)
    return render(
        "run.html",
        run=run,
        result=run.result,
        answer=(answer := answer_of(run, analysis)),
        next_steps=list(next_steps(run, answer, analysis)),
        curves=picture,
        metrics=list(dict.fromkeys(name for one in run.sets for name in one.metrics)),
        settings=shown_settings(run, kind),
        analysis=analysis,
        confusions=_confusions(analysis.get("confusion") or []),
        scatter=_scatter(analysis.get("points") or []),
        skipped=sum(bool(line.get("skipped")) for line in updates),
        tokens_per_second=round(sum(line.get("tokens", 0) for line in updates) / seconds) if seconds else 0,
    )


def _confusions(matrix: list[list[int]]) -> list[tuple[int, int, int]]:
    """The wrong cells as (truth, prediction, count), the fullest first."""
    cells = [(i, j, count) for i, row in enumerate(matrix) for j, count in enumerate(row) if count and i != j]
    return sorted(cells, key=lambda cell: -cell[2])


def _scatter(pairs: list[list[float | None]]) -> dict[str, Any] | None:
    """Points and ticks as shares of one range for both axes, so that right predictions lie on the diagonal."""
    points = np.array(pairs, dtype=float).reshape(-1, 2)
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        return None
    locator = MaxNLocator(6, steps=[1, 2, 5, 10])
    low, high = locator.nonsingular(points.min(), points.max())
    low, high = low - 0.04 * (high - low), high + 0.04 * (high - low)
    shown = points[np.linspace(0, len(points) - 1, min(len(points), MOST_POINTS)).astype(int)]
    ticks = [tick for tick in locator.tick_values(low, high) if low <= tick <= high]
    return {
        "points": ((shown - low) / (high - low)).tolist(),
        "ticks": [((tick - low) / (high - low), f"{tick:g}") for tick in ticks],
        "count": len(points),
    }


def shown_settings(run: SavedRun, kind: type[Settings]) -> dict[str, Any]:
    """List a run's settings, without those that were unset or off, or need something which it did not have."""
    hardware, values = run.result.get("hardware") or {}, run.settings
    # What `auto` came to decides whether there was a loss scale.
    actual = values | {"precision": hardware["precision"]} if "precision" in hardware else values
    idle = {name for name in kind.names() if not kind.acts(name, actual)}
    if hardware.get("processes", values.get("processes") or 1) == 1:
        idle |= {"process_timeout", "strategy"}
    if values.get("pipeline_stages") == 1:
        idle |= {"pipeline_stages", "pipeline_schedule"}
    if not values.get("ortho_weight"):
        idle.add("ortho_weight")
    if run.result and not run.result.get("evaluations"):
        idle.add("select")
    is_off = {name for name, value in values.items() if value is None or value is False or value == []}
    return {name: value for name, value in values.items() if name not in idle | is_off}
