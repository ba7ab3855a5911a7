"""Training curves. Figures are made without pyplot, so they need no display and leave no global state."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.runs.reports.history import History, Line, read_history

COLORS = ("#2563b0", "#d9711a", "#2e8b6a", "#8b5cb8", "#c2414b", "#8a6d3b", "#d070ad", "#5b6470", "#a3a323", "#22a5b8")
INK, MUTED, RULE = "#1c2430", "#667080", "#e3e6eb"
MOST_POINTS = 200  # A longer series is drawn as the means of at most this many stretches.
BOOKKEEPING = ("step", "epoch", "examples", "tokens", "seconds", "skipped", "loss_scale")
OPTIMIZER_PANELS = {"lr": "Learning rate", "grad_norm": "Gradient norm, before clipping"}
ANSWER_PANELS = {
    "(eval_)?reward(_.*)?": "Rewards",
    "(eval_)?length": "Tokens in an answer",
    "(eval_)?(cut_off|no_spread)": "Answers cut off, and groups with no spread",
    "(eval_)?entropy": "Entropy",
}


class Series(NamedTuple):
    steps: NDArray[np.float64]
    values: NDArray[np.float64]  # NaN where the value was not finite, which leaves a gap.


Panels = Mapping[str, Mapping[str, Series]]  # By title, then by the label in the legend.


def plot_training_curves(history: History, path: str | os.PathLike[str]) -> Path:
    """Draw loss, metrics, learning rate and gradient norm against the step, and return the path.

    `history` is anything that `save_training_history` takes. Each evaluation stands at the step at which it was
    made. A long series is drawn as local means, in a band that spans its values. The suffix of `path` chooses the
    format: .png, .svg, .pdf and the others that matplotlib writes.
    """
    path = Path(path)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{path}: curves are saved as a picture, such as .png, .svg or .pdf.")
    if not (panels := panels_of(read_history(history))):
        raise InputError("the history holds no numbers to draw.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draw(panels).savefig(path)
    return path


def series_of(lines: Sequence[Line]) -> dict[str, Series]:
    points = defaultdict(list)
    for line in lines:
        for name, value in line.items():
            if name not in BOOKKEEPING and not isinstance(value, str):
                points[name].append((line["step"], value))
    series = {name: Series(*np.array(pairs, dtype=float).T) for name, pairs in points.items()}
    return {name: one for name, one in series.items() if np.isfinite(one.values).any()}


def panels_of(lines: Sequence[Line]) -> Panels:
    """Losses share a panel, and so do scores; anything on a scale of its own gets a panel of its own."""
    panels: dict[str, dict[str, Series]] = defaultdict(dict, {"Loss": {}, "Evaluation": {}})
    series = series_of(lines)
    # Training first, so that it keeps its colour when an evaluation stands at step 0.
    for name in sorted(series, key=lambda name: (name in OPTIMIZER_PANELS, name.startswith("eval_"))):
        if name in OPTIMIZER_PANELS:
            title = OPTIMIZER_PANELS[name]
        elif name.startswith("loss_"):
            title = "Terms of the training loss"
        elif name == "eval_mse" and _same(series[name], series.get("eval_loss")):
            continue
        elif answers := next((title for key, title in ANSWER_PANELS.items() if re.fullmatch(key, name)), None):
            title = answers
        elif "loss" in name:
            title = "Loss"
        elif name.endswith(("mse", "perplexity")) or np.nanmax(np.abs(series[name].values)) > 1:
            title = re.sub(r"^eval_", "Evaluation ", name)
        else:
            title = "Evaluation" if name.startswith("eval_") else "Metrics"
        label = {"loss": "training", "eval_loss": "evaluation"}.get(name, name)
        panels[title][label.removeprefix("eval_") if title == "Evaluation" else label] = series[name]
    return {title: panel for title, panel in panels.items() if panel}


def draw(panels: Panels, *, selected_step: int | None = None, shared_legend: bool = False) -> Figure:
    """With `shared_legend`, a label has one colour in all panels, and the legend stands below them."""
    columns = min(2, len(panels))
    rows = math.ceil(len(panels) / columns)
    labels = list(dict.fromkeys(label for panel in panels.values() for label in panel))
    legend_height = 0.2 * math.ceil(len(labels) / columns) if shared_legend else 0
    figure = Figure(figsize=(10 if columns > 1 else 7, 2.7 * rows + legend_height), dpi=160, layout="constrained")
    last_step = max(1, *(one.steps.max() for panel in panels.values() for one in panel.values()))
    handles: dict[str, Line2D] = {}
    for place, (title, panel) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        order = labels if shared_legend else list(panel)
        drawn = {label: _plot(axes, one, order.index(label), band=not shared_legend) for label, one in panel.items()}
        handles |= drawn
        if selected_step is not None and selected_step < last_step:
            axes.axvline(selected_step, color=MUTED, linewidth=0.8, linestyle=":")
        if not shared_legend and (len(panel) > 1 or title in ("Loss", "Evaluation", "Metrics")):
            _legend(axes, drawn, loc="best", frameon=True, edgecolor="none")
        _style(axes, title, last_step)
    if shared_legend:
        _legend(figure, handles, loc="outside lower left", ncols=columns, frameon=False)
    return figure


def _same(one: Series, other: Series | None) -> bool:
    return other is not None and len(one.steps) == len(other.steps) and np.allclose(one, other, rtol=1e-4)


def _plot(axes: Axes, series: Series, index: int, *, band: bool) -> Line2D:
    color, dashes = COLORS[index % len(COLORS)], ("-", "--", ":")[index // len(COLORS) % 3]
    steps, values = series
    if len(steps) > MOST_POINTS:
        starts = np.linspace(0, len(steps), min(MOST_POINTS, len(steps) // 5), endpoint=False).astype(int)
        finite = np.isfinite(values)
        steps = np.add.reduceat(steps, starts) / np.diff(starts, append=len(steps))
        if band:
            low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
            axes.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
        with np.errstate(invalid="ignore"):
            values = np.add.reduceat(np.where(finite, values, 0), starts) / np.add.reduceat(finite, starts, dtype=int)
    marker = "o" if len(steps) <= 30 else None
    return axes.plot(steps, values, color=color, linestyle=dashes, linewidth=1.3, marker=marker, markersize=3.5)[0]


def _legend(owner: Axes | Figure, handles: Mapping[str, Line2D], **options: Any) -> None:
    legend = owner.legend(list(handles.values()), list(handles), fontsize=8, labelcolor=INK, **options)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _tick(value: float, _: float) -> str:
    value = round(value, 15)
    return np.format_float_scientific(value, 3, trim="-", exp_digits=1) if 0 < abs(value) < 0.01 else f"{value:g}"


def _style(axes: Axes, title: str, last_step: float) -> None:
    axes.set_title(title, loc="left", fontsize=10, color=INK, parse_math=False)
    axes.set_xlabel("step", fontsize=8, color=MUTED)
    axes.set_xlim(-0.02 * last_step, 1.02 * last_step)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if last_step >= 10_000 else "{x:.0f}")
    axes.yaxis.set_major_formatter(_tick)
    axes.tick_params(labelsize=8, colors=MUTED, length=0)
    axes.grid(axis="y", color=RULE, linewidth=0.7)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(MUTED)
