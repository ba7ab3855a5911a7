"""Results as text for stdout."""

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from truestep.core.messages import aligned, plural
from truestep.runs.scores import ScoredSet, interval_text, scored_sets
from truestep.tasks.table import CORPUS_TASKS

if TYPE_CHECKING:
    from truestep.jobs.verify import Check
    from truestep.training.result import RunResult

_WIDTH = 120  # A wider table of scores is turned, to a line for each metric.


def of_run(result: "RunResult") -> str:
    details, model = result.details, shlex.quote(str(result.model))
    seconds = sum(details["seconds"].values())
    step = details["selected_step"]
    kept = "" if step == result.steps else f", keeping step {step} (best {details['metric']})"
    lines = [f"Finished {plural(result.steps, 'update')} in {seconds:,.0f} s{kept}."]
    if sets := scored_sets(details):
        lines += ["", *_scores(sets)]
    if tuned := details.get("thresholds"):
        before = f"Before, {tuned['metric']} was {_number(tuned['untuned_score'])}."
        lines += [f"  * The thresholds were tuned on these rows, which flatters their scores. {before}"]
    if worse := details.get("worse"):
        lines += ["", worse[0].upper() + worse[1:]]
    if "compression" in details:
        lines += ["", *_compression(details["compression"], details["metric"])]
    if details["task"] in CORPUS_TASKS:
        following = f"truestep finetune --model {model} --train YOUR_LABELLED_FILE"
    else:
        following = f"truestep predict {model} YOUR_FILE --out predictions.csv"
    lines += ["", f"Model:   {result.model}", f"Report:  {result.out}/report.html", f"Next:    {following}"]
    return "\n".join(lines)


def of_evaluation(scores: Mapping[str, Any]) -> str:
    lines, title = [], plural(scores["examples"], "example")
    if scores.get("queries", scores["examples"]) != scores["examples"]:
        title = f"{plural(scores['queries'], 'query', 'queries')} in {title}"
    if unseen := scores.get("unseen"):
        if unseen["metrics"]:
            count = plural(unseen["examples"], "unseen example")
            lines = [f"{count}, which tell how new rows will score", *_metrics(unseen), ""]
        title += f", of which the model has seen {scores['seen']:,} in training"
    if scores.get("truncated"):
        title += f"; {scores['truncated']:,} cut at --max-length"
    lines += [title, *_metrics(scores)]
    if other := scores.get("against"):
        lines += ["", f"{other['model']}, on {plural(other['examples'], 'example')}", *_metrics(other)]
        lines += ["", "The first less that one, prompt by prompt", *_metrics(other["difference"])]
    if baseline := scores.get("baseline"):
        lines += ["", f"Always answering {baseline['label']!r} would give an accuracy of {baseline['accuracy']:.4f}."]
    if classes := scores.get("classes"):
        names = ("precision", "recall", "f1", "support")
        rows = ([row["label"], *(_number(row[key]) for key in names)] for row in classes)
        lines += ["", *aligned([["", *names], *rows])]
    return "\n".join(lines)


def of_checks(checks: Sequence["Check"]) -> str:
    rows = [[one.title, f"{one.distance:.1e}", f"{one.limit:.1e}", "ok" if one.passes else "FAILED"] for one in checks]
    failed = sum(not one.passes for one in checks)
    verdict = f"{failed} of {len(checks)} checks failed." if failed else "All checks passed."
    return "\n".join([*aligned([["", "distance", "limit", ""], *rows]), "", verdict])


def _metrics(scores: Mapping[str, Any]) -> list[str]:
    ranges = scores["intervals"]
    rows = [[name, _number(value), interval_text(ranges.get(name))] for name, value in scores["metrics"].items()]
    return aligned([["", "", "95% interval"], *rows] if ranges else rows)


def _scores(sets: Sequence[ScoredSet]) -> list[str]:
    names = list(sets[0].metrics)
    rows = [["", *names]]
    for one in sets:
        for part in (one.unseen, one) if one.unseen and one.unseen.metrics else (one,):
            rows.append([part.name + " *" * one.is_tuned_on, *(_number(part.metrics.get(name)) for name in names)])
            if part.intervals:
                rows.append(["  95% interval", *(interval_text(part.intervals.get(name)) for name in names)])
        if one.before:
            rows.append(["  before training", *(_number(one.before.get(name)) for name in names)])
    lines = aligned(rows)
    if len(lines[0]) > _WIDTH:
        lines = aligned([[cell.strip() for cell in column] for column in zip(*rows, strict=True)])
    for one in sets:
        if one.unseen and one.examples:
            seen = one.examples - (one.unseen.examples or 0)
            lines.append(f"  The model has trained on {seen:,} of the {one.examples:,} rows of {one.name}.")
    return lines


def _compression(sides: Mapping[str, Any], metric: str | None) -> list[str]:
    titles = {"score": metric or "score", "block_parameters": "parameters in blocks", "latency_ms": "latency, ms"}
    rows = [
        [titles.get(key, key), _number(value), _number(sides["compressed"][key])]
        for key, value in sides["dense"].items()
    ]
    ranks = [[layer, str(rank or "dense")] for layer, rank in sides["ranks"].items()]
    of_ranks = [*aligned([["layer", "rank"], *ranks]), ""] if ranks else []
    return [*of_ranks, *aligned([["", "dense", "compressed"], *rows])]


def _number(value: float | str | None) -> str:
    if isinstance(value, str):
        return value
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
