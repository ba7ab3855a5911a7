"""From a `RunSpec` to its result: the engine, the loop, the final scores and the saved model."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from torch import nn

from truestep.core.callbacks import Callback
from truestep.core.errors import RunError
from truestep.core.examples import Examples
from truestep.core.messages import plural, say, show, warn
from truestep.engine.engine import Engine
from truestep.engine.example_loss import ExampleLoss
from truestep.engine.factors import orthogonality_terms
from truestep.engine.optimizers import make_optimizer
from truestep.runs.folder import RunFolder
from truestep.tasks.scores.intervals import intervals
from truestep.tasks.task import Task
from truestep.training.advice import compared, likely_cure
from truestep.training.evaluation import Current, Evaluation, FiniteCheck, TaskEvaluator, unseen_scores
from truestep.training.loop import Loop
from truestep.training.planning import PlannedEngine
from truestep.training.products import save_in_parts, save_own_model, whole_weights
from truestep.training.result import RunResult, describe, write_products
from truestep.training.selection import SetMetrics
from truestep.training.spec import RunSpec
from truestep.training.thresholds import output_bias, tune_thresholds

_CHECKED_EXAMPLES = 8


def run(spec: RunSpec, callbacks: Sequence[Callback] = ()) -> RunResult:
    """Train to the end, or to --stop-after."""
    started = Run(spec, callbacks)
    try:
        return started.train()
    finally:
        started.engine.release()


class Run:
    """A run that its caller takes in parts, as `Trainer` does."""

    def __init__(self, spec: RunSpec, callbacks: Sequence[Callback] = ()) -> None:
        self.spec, self.callbacks, settings = spec, callbacks, spec.settings
        show(spec.notes)
        # Found before the engine may shard the model.
        penalties = {"ortho": orthogonality_terms(spec.model, settings.ortho_weight)} if settings.ortho_weight else {}
        self._output_bias = output_bias(spec.model)
        optimizer = spec.optimizer or partial(make_optimizer, settings, spec.model)
        self.engine = PlannedEngine(spec, optimizer)
        self.engine.updater.reducer.penalties = penalties
        self.result: RunResult | None = None  # Once the run is complete.
        self._before = spec.before
        self._latest: tuple[int, dict[str, Evaluation]] | None = None

    @cached_property
    def loop(self) -> Loop:
        evaluate = (lambda: _metrics(self._evaluations(self.engine.steps))) if self.spec.evals else None
        return Loop(self.engine, replace(self.spec, begin=self._begin), evaluate, self.callbacks)

    def _begin(self, engine: Engine, folder: RunFolder | None, steps: int) -> None:
        """Score the starting model. A resumed run does so again, before it loads its checkpoint."""
        spec = self.spec
        spec.begin(engine, folder, steps)
        if spec.scores_start and steps and (spec.evals or spec.test):
            evaluations = {name: spec.evaluator(dataset, engine).metrics for name, dataset in spec.evals.items()}
            self._before = {"evaluations": evaluations, "test": spec.test and spec.evaluator(spec.test, engine).metrics}

    def train(self, until: int | None = None) -> RunResult:
        loop = self.loop
        if self.result is None:
            with loop.opened():
                self.result = self._continue(until)
        return self.result or RunResult(loop.state.out, loop.state.step, complete=False)

    def _continue(self, until: int | None) -> RunResult | None:
        spec, loop = self.spec, self.loop
        if loop.earlier_result is not None:
            if spec.in_place:
                loop.select()
            return RunResult.of(loop.state.out, loop.earlier_result)
        if spec.started is not None:
            updates = f"{plural(loop.state.total_steps, 'update')} of {spec.settings.batch_size}"
            examples = plural(len(spec.train or ()), "example")
            say(f"{updates} over {examples}, {spec.products.details['execution']}, into {loop.state.out}.")
            loop.seconds["setup"] = time.perf_counter() - spec.started
        with spec.loss.installed():
            loop.train(until)
        return self._finish() if loop.finished else None

    def _evaluations(self, step: int) -> dict[str, Evaluation]:
        """Evaluate the weights in the model, which are those of `step`, unless that has just been done."""
        if self._latest is None or self._latest[0] != step:
            sets = self.spec.evals.items()
            self._latest = step, {name: self.spec.evaluator(dataset, self.engine) for name, dataset in sets}
        return self._latest[1]

    def _finish(self) -> RunResult:
        spec, loop, engine = self.spec, self.loop, self.engine
        step = loop.select()
        if not spec.evals and not self._has_finite_loss():
            raise RunError(f"after step {step} the model's outputs are not finite, so no model is saved. Lower --lr.")
        scores, analysis = loop.selection.evaluations.get(step, {}), {}
        evaluations: dict[str, Evaluation] = {}
        with loop.timing("evaluation"):
            thresholds = self._tune_thresholds(step)
            spec = self.spec
            if spec.products.analyse is not None and spec.evals:
                evaluations = self._evaluations(step)
                scores, analysis = (
                    _metrics(evaluations),
                    spec.products.analyse(next(iter(evaluations.values())).outcomes),
                )
            analysis |= spec.products.illustrate(engine)
            test = None if spec.test is None else spec.evaluator(spec.test, engine)
            findings = {"test": test and test.metrics, "thresholds": thresholds, **self._judge(evaluations, test)}
            findings |= self._unseen() | compared(self._before, scores, test and test.metrics, loop.selection.metric)
        model, sets = engine.whole_model() if spec.in_place else engine.outline(), {**spec.evals, "train": spec.train}
        trained = {f"model/{name}" for name in engine.strategy.parameters}
        own_parts = (part.values for key, part in engine.strategy.state(optimizer=False).items() if key in trained)
        if any(engine.world.gather(any(values.isnan().any().item() for values in own_parts))):
            raise RunError(f"after step {step} some of the model's weights are NaN, so no model is saved. Lower --lr.")
        if spec.test is not None:
            sets["test"] = spec.test
        examples = {name: len(dataset) for name, dataset in sets.items() if dataset is not None}
        task = spec.task and spec.task.name
        details = describe(loop, model, step, scores, **findings, **spec.products.details, task=task, examples=examples)
        if (folder := loop.folder) is not None:
            details = self._save(folder, model, details, analysis)
        if spec.in_place and spec.products.lora is not None and not engine.strategy.alters_model:
            spec.products.lora.merge(model)
        return RunResult.of(loop.state.out, details)

    def _tune_thresholds(self, step: int) -> dict[str, Any] | None:
        """Tune the task's thresholds on the first evaluation set, and describe them. A caller's model is left alone."""
        spec, loop, metric = self.spec, self.loop, self.loop.selection.metric
        evaluator = spec.evaluator  # That of a caller's model is none of ours.
        if not (spec.evals and metric and step and isinstance(evaluator, TaskEvaluator) and evaluator.task.thresholds):
            return None
        name, examples = next(iter(spec.evals.items()))
        before = (loop.selection.evaluations.get(step) or _metrics(self._evaluations(step)))[name][metric]
        if not (tuned := tune_thresholds(evaluator, cast(Examples, examples), self.engine, metric, self._output_bias)):
            return None
        task, description = tuned
        self.spec, self._latest = replace(spec, task=task, evaluator=TaskEvaluator(evaluator.runner, task)), None
        return {"tuned_on": name, "metric": metric, "untuned_score": before, **description}

    def _judge(self, evaluations: dict[str, Evaluation], test: Evaluation | None) -> dict[str, Any]:
        """Compute the scores' intervals, and warn if training has come to little."""
        task, loop = self.spec.task, self.loop
        first_name, first = next(iter(evaluations.items()), ("test", test))
        if task is None or first is None:
            return {}
        ranges = {
            "evaluations": {key: intervals(task.scorer, one.outcomes, one.metrics) for key, one in evaluations.items()},
            "test": test and intervals(task.scorer, test.outcomes, test.metrics),
        }
        warning = task.scorer.shortcoming(first.outcomes) if loop.state.step else None
        if warning is not None:
            cure = self.engine.world.on_main(lambda: likely_cure(loop.log.lines))
            warn(warning := f"on {first_name}, {warning} {cure}")
        return {"intervals": ranges, "warning": warning}

    def _unseen(self) -> dict[str, Any]:
        spec = self.spec
        if not spec.unseen or spec.task is None:
            return {}
        found = {key: unseen_scores(spec.evaluator, spec.task, rows, self.engine) for key, rows in spec.unseen.items()}
        return {"unseen": {"test": found.pop(None, None), "evaluations": found}}

    def _has_finite_loss(self) -> bool:
        """Try the last weights, which no update has. A user's own loss or source may only work in training."""
        spec, engine = self.spec, self.engine
        if spec.task is None or not isinstance(spec.loss, ExampleLoss) or spec.source.needs_current_weights:
            return True
        (share,) = spec.source.batches(range(1), Current(engine, spec.loss, spec.task))
        with_targets = [example for example in share if spec.task.objective.units([example])][:_CHECKED_EXAMPLES]
        examples = max(engine.world.gather(with_targets), key=len)
        return not examples or FiniteCheck(spec.loss.runner, spec.task).passes(examples, engine)

    def _save(
        self, folder: RunFolder, model: nn.Module, details: dict[str, Any], analysis: dict[str, Any]
    ) -> dict[str, Any]:
        spec, products, engine = self.spec, self.spec.products, self.engine
        with ExitStack() as stack:
            write = partial(save_own_model, products, model)
            if not spec.in_place:
                engine.release()
                weights = stack.enter_context(whole_weights(engine, folder.path, frozen=products.has_model))
                write = partial(save_in_parts, products, cast(Task, spec.task), model, weights)

            def save(draft: Path) -> dict[str, Any] | None:
                write(draft)
                return spec.addendum and spec.addendum(details, draft / ("model" if products.has_model else "adapter"))

            return engine.world.on_main(partial(write_products, folder, details, analysis, save, spec))


def _metrics(evaluations: dict[str, Evaluation]) -> SetMetrics:
    return {name: evaluation.metrics for name, evaluation in evaluations.items()}
