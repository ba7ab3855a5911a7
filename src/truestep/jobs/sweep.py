"""`truestep sweep`: a run for each combination of a grid, and a table of which settings win."""

import gc
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from truestep.core.errors import InputError, RunError, file_error, first_line
from truestep.core.messages import aligned, plural, say, show
from truestep.jobs.grid import Combination, read_sweep
from truestep.jobs.launch import launch
from truestep.jobs.saved_settings import with_defaults
from truestep.jobs.settings import CompressSettings, JobSettings
from truestep.lowrank.settings import CONVERSIONS
from truestep.readers.formats.hub import is_on_hub
from truestep.runs.files import to_json, write_whole
from truestep.runs.folder import FORMAT_VERSION, RunFolder
from truestep.runs.migrate import sweep_defaults, sweep_run
from truestep.runs.reports.pages import setting
from truestep.runs.reports.ranking import Ranking, Trial, rank, write_results
from truestep.runs.reports.saved import read_json
from truestep.runs.scores import lower_is_better
from truestep.training.fingerprint import UNCHECKED_SETTINGS

# A single run may change how it picks its model when it resumes. A sweep's runs have to stay comparable.
MAY_CHANGE = UNCHECKED_SETTINGS - {"metric", "select", "patience", "eval_every"}


def sweep(file: str, out: str) -> bool:
    """Run what is not finished yet, print the rankings, and return whether no run failed."""
    combinations, folder = read_sweep(file), Path(out).expanduser()
    for combination in combinations:
        _check_files(combination, file)
    with RunFolder(folder).locked():
        header, values, notes = sweep_defaults(read_json(folder / "sweep.json"))
        show(notes)
        combinations = [replace(one, settings=with_defaults(one.settings, values)) for one in combinations]
        _claim(folder, combinations, header)
        trials = [_trial(combination, folder) for combination in combinations]
        waiting = [place for place, trial in enumerate(trials) if not trial.result]
        say(f"{plural(len(trials), 'run')}, of which {len(trials) - len(waiting):,} finished earlier.")
        rankings = _publish(trials, folder)
        for place in waiting:
            combination = combinations[place]
            say(f"\n[{place + 1}/{len(trials)}] {combination.name}")
            settings = sweep_run(combination.settings, header)
            try:
                error = _run(settings.replace(out=str(folder / combination.name), resume=True))
            except (KeyboardInterrupt, SystemExit):
                say("To continue the whole sweep, give the same sweep command again.")
                raise
            trials[place] = _trial(combination, folder, error)
            rankings = _publish(trials, folder)
            gc.collect()  # The last run's model sits in reference cycles, and the next one needs its memory.
    _print(trials, rankings, folder)
    return not any(trial.error for trial in trials)


def _check_files(combination: Combination, file: str) -> None:
    values = combination.settings.to_dict()
    for name in ("train", "eval", "test", "data"):
        for path in filter(None, values[name] if isinstance(values.get(name), list) else [values.get(name)]):
            if not is_on_hub(path) and not Path(str(path)).expanduser().exists():
                raise InputError(f'{file}: {name} "{path}" does not exist. Paths start from the current folder.')


def _claim(folder: Path, combinations: Sequence[Combination], header: dict[str, Any]) -> None:
    """Note what each run is asked to be, so that an edited sweep never takes an old run for a new one."""
    earlier = read_json(folder / "sweep.json").get("runs")
    for path in (folder / "report.html", folder / "results.csv") if earlier is None else ():
        if path.exists():
            raise InputError(f"{path} is not a sweep's and would be replaced. Choose another --out.")
    runs: dict[str, dict[str, Any]] = earlier or {}
    for combination in combinations:
        name, settings = combination.name, combination.settings
        values = settings.to_dict() | ({"keep": settings.kept} if isinstance(settings, CompressSettings) else {})
        asked = {key: value for key, value in values.items() if key not in MAY_CHANGE}
        asked = {key: setting(value) for key, value in ({"job": settings.job} | asked).items()}
        if (folder / name / "run.json").exists():
            if name not in runs:
                raise InputError(f"{folder / name} holds a run that is not this sweep's. Choose another --out.")
            # A conversion that the run does not record is one that it did not have.
            for key, was in (dict.fromkeys(CONVERSIONS, setting(None)) | runs[name]).items():
                if asked.get(key, was) != was:
                    raise InputError(
                        f"{folder / name} was run with {key} {was}, and the sweep now has {asked[key]}. "
                        "Change it back, delete that run, or choose another --out."
                    )
        runs[name] = asked
    content = {"format_version": FORMAT_VERSION, **header, "runs": runs}
    write_whole(folder / "sweep.json", to_json(content, indent=2) + "\n")


def _run(settings: JobSettings) -> str | None:
    """What went wrong, if anything did."""
    try:
        launch(settings)
    except (InputError, RunError, OSError) as raised:
        error = file_error(raised) if isinstance(raised, OSError) else raised
        say(f"error: {error}")
        return str(error)
    except Exception as unexpected:  # Whatever stops one run, the others are still worth having.
        say(traceback.format_exc())
        return f"{type(unexpected).__name__}: {first_line(unexpected)}"
    return None


def _trial(combination: Combination, folder: Path, error: str | None = None) -> Trial:
    result = RunFolder(folder / combination.name).result() or {}
    return Trial(combination.name, combination.choices, combination.question, result, error)


def _publish(trials: Sequence[Trial], folder: Path) -> list[Ranking]:
    rankings = rank(trials, lower_is_better)
    write_results(trials, rankings, folder.resolve().name, folder)
    return rankings


def _print(trials: Sequence[Trial], rankings: Sequence[Ranking], folder: Path) -> None:
    for ranking in rankings:
        print(f"\n{ranking.title}", *aligned(ranking.table(), to_the_left=True), sep="\n")
    print(f"\n{sum(bool(trial.result) for trial in trials):,} of {plural(len(trials), 'run')} finished.")
    for trial in trials:
        if trial.error:
            print(f"Failed:  {trial.name}: {trial.error}")
    print(f"Table:   {folder / 'results.csv'}\nReport:  {folder / 'report.html'}")
