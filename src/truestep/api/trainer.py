"""`Trainer`: the commands' run, for any nn.Module and any map-style data set."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from truestep.api.collate import choose_collate
from truestep.api.evaluator import TensorEvaluator
from truestep.api.stock import Unpadding, shifts_labels, stock_task, unpadded
from truestep.api.stream import Streamed, head_of, is_stream
from truestep.api.supervised import Supervised
from truestep.core.callbacks import Callback
from truestep.core.errors import InputError
from truestep.core.examples import Example
from truestep.core.messages import Note, say, show, warn
from truestep.core.weights import frozen_checksum
from truestep.data.sources import BatchSource
from truestep.engine.engine import Engine
from truestep.engine.example_loss import ExampleLoss
from truestep.engine.loader import Collate, Fetch
from truestep.engine.tensor_loss import CountFunction, LossFunction, TensorLoss
from truestep.models.architectures import find_blocks
from truestep.models.choose import if_it_sees_padding
from truestep.models.dropout import dropout_rate
from truestep.models.loading import Loaded
from truestep.models.lora import Lora
from truestep.parallel.join import join
from truestep.parallel.strategies.base import OptimizerFactory
from truestep.runs.folder import RunFolder
from truestep.runs.migrate import Migration
from truestep.tasks.settings import MethodSettings
from truestep.tasks.task import Task
from truestep.training.evaluation import Evaluation
from truestep.training.fingerprint import fingerprint, optimizer_checksum, shapes_checksum
from truestep.training.result import RunResult
from truestep.training.run import Run
from truestep.training.settings import TrainerSettings
from truestep.training.spec import Products, Resuming, RunSpec, Scheduler
from truestep.training.task_loss import own_loss_differs, task_loss


class Trainer:
    """Trains a model in place, with the commands' settings as keywords: `epochs=2`, `precision="bf16"`, `out=...`.

    A batch is a dict of the model's keyword arguments and `labels`, or a tuple `(*inputs, labels)`. The loss is the
    model's own if it returns one; else cross-entropy for integer labels and squared error for real ones. `loss_fn`
    and `count` replace it, as in `Engine.step`. `eval_dataset` may be a dict of data sets, of which the first decides.
    `compute_metrics` takes `(logits, labels)` as NumPy arrays, in one argument or two. `optimizer` and `scheduler`
    may be objects or functions that make them. Files are written only if `out` is given.
    """

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *,
        test_dataset: Any = None,
        tokenizer: Any = None,
        collate_fn: Collate | None = None,
        loss_fn: LossFunction | None = None,
        count: CountFunction | None = None,
        optimizer: str | Optimizer | OptimizerFactory | None = None,
        scheduler: Scheduler | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> None:
        if isinstance(optimizer, str):  # The commands' setting of the same name.
            settings, optimizer = settings | {"optimizer": optimizer}, None
        self.settings = TrainerSettings.parse(settings)
        self.model, self.tokenizer, self.compute_metrics = model, tokenizer, compute_metrics
        self.train_dataset, self.test_dataset = train_dataset, test_dataset
        self.eval_datasets = _by_name(eval_dataset)
        self._refuse_conflicts(collate_fn, optimizer, scheduler)
        self.settings = options = self.settings.completed()
        world = join(options)
        if options.out is not None and train_dataset is not None:
            world.on_main(lambda: RunFolder(options.out or "").admit(options))

        # What the task is told from, and the data is known by.
        self._rows = head_of(train_dataset, options) if is_stream(train_dataset) else train_dataset
        supervised = Supervised(model)
        own_collate = collate_fn or getattr(train_dataset, "collate_fn", None)
        self._collate = collate = choose_collate(model, own_collate, tokenizer, options.max_length)
        self._task: Task | None
        stock = self._stock_loss(supervised) if loss_fn is None and count is None else None
        self._task, example_loss, lora, notes = (None, None, None, []) if stock is None else stock
        if self._task is None or example_loss is None:
            methods = {*MethodSettings.names(), "lora_rank"} - {"ortho_weight"}
            self._refuse_idle(True, sorted(methods), "a model or a loss that is not a stock Hugging Face one")
        elif self._task.head.pooled and example_loss.runner.name == "packed":
            supervised = Unpadding(example_loss.runner, self._task)
        count = count or (None if loss_fn else supervised.count)
        recomputed = find_blocks(model) if options.gradient_checkpointing else []
        tensor_loss = TensorLoss(model, loss_fn or supervised.loss, count, world.device, recomputed)
        budget = example_loss.runner.token_budget if example_loss else None
        self._evaluator = TensorEvaluator(tensor_loss, supervised, options.batch_size, collate, options.seed, budget)
        migration = world.on_main(lambda: Migration.of(options.out, options.resume))
        details = {"job": "trainer", "execution": example_loss.runner.name if example_loss else "as written"}
        spec = RunSpec(
            model,
            (Streamed if is_stream(train_dataset) else _Batches)(train_dataset, self._collate, options, self._task),
            example_loss or tensor_loss,
            lambda dataset, _: Evaluation(self.evaluate(dataset)),  # A subclass may add metrics there.
            options,
            Resuming(self._contents(has_own_optimizer=optimizer is not None), migration=migration),
            Products(tokenizer, lora, details=details),
            self._task,
            range((options.steps or 0) * options.batch_size) if is_stream(train_dataset) else train_dataset,
            self.eval_datasets,
            test_dataset,
            optimizer=optimizer,
            scheduler=scheduler,
            in_place=True,
            notes=notes,
        )
        self._run = Run(spec, callbacks)
        self.engine = self._run.engine

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl so far."""
        return self._run.loop.log.lines

    def train(self) -> RunResult:
        """Train to the end, or to `stop_after`. At the end the model holds the weights that `select` chose."""
        return self._train(None)

    def train_epoch(self) -> float:
        """Train to the end of the current epoch, on the whole run's schedule, and return its mean loss."""
        if self._run.result is not None:
            warn("the run is complete, so train_epoch has nothing left to train. Give the Trainer more epochs.")
            return math.nan
        with self._run.loop.opened():
            start, epoch = self._run.loop.state.step, self._run.loop.state.steps_per_epoch
        self._train((start // epoch + 1) * epoch)
        lines = self.engine.world.on_main(lambda: self.history)
        updates = [line for line in lines if line["step"] > start and line.get("skipped") is False]
        examples = sum(line["examples"] for line in updates)
        return sum(line["loss"] * line["examples"] for line in updates) / examples if examples else math.nan

    def evaluate(self, dataset: Any = None) -> dict[str, float]:
        """The `loss` and the metrics on `dataset`, or on the first evaluation set."""
        dataset = next(iter(self.eval_datasets.values()), None) if dataset is None else dataset
        if dataset is None:
            raise InputError("there is nothing to evaluate on. Pass a data set, here or as eval_dataset.")
        self._evaluator.compute_metrics = self.compute_metrics
        return self._evaluator(dataset, self.engine).metrics

    def predict(self, dataset: Any) -> Tensor:
        """The model's logits for each example, in order, on the CPU."""
        return self._evaluator.predict(dataset, self.engine)

    def _train(self, until: int | None) -> RunResult:
        with dropout_rate(self.model, self.settings.dropout):
            return self._run.train(until)

    def _contents(self, *, has_own_optimizer: bool) -> Callable[[Engine], dict[str, str]]:
        of_model = {}
        if self.settings.out is not None:  # Taken now, while the model is whole.
            of_model["model's frozen weights"] = frozen_checksum(self.model)
            of_model["model's shapes"] = shapes_checksum(self.model)

        def contents(engine: Engine) -> dict[str, str]:
            sets = {"training": self._rows, **self.eval_datasets}
            of_optimizer = {"optimizer's settings": optimizer_checksum(engine.optimizer)} if has_own_optimizer else {}
            return {f"{name} data": fingerprint(dataset) for name, dataset in sets.items()} | of_model | of_optimizer

        return contents

    def _stock_loss(self, supervised: Supervised) -> tuple[Task, ExampleLoss, Lora | None, list[Note]] | None:
        """Build our own loss for a stock Hugging Face model, if its loss is that of one of our tasks."""
        if self._rows is None or not hasattr(self.model, "config") or not len(self._rows):
            return None
        fetch, rows = Fetch(self._rows, self._collate, self.settings.seed), range(len(self._rows))
        if (task := stock_task(self.model, self.tokenizer, fetch[0, rows[:3]], supervised)) is None:
            return None

        def examples() -> Iterator[Example]:
            return (example for row in rows for example in unpadded(fetch[0, [row]], [row], task))

        samples = list(islice(examples(), 3))
        if difference := own_loss_differs(self.model, task, samples[0]):
            say(f"Running the model as it is written: {difference}.")
            show(if_it_sees_padding(self.model, samples))
            supervised.shifted = supervised.shifted and shifts_labels(self.model, samples[0])
            return None
        targets = (example.target for example in examples())
        weighted = replace(task, objective=task.objective.for_training(self.settings, targets))
        return task, *task_loss(Loaded(self.model, frozenset()), weighted, samples, self.settings, examples())

    def _refuse_conflicts(self, collate_fn: Collate | None, optimizer: Any, scheduler: Any) -> None:
        of_optimizer = ("lr", "optimizer", "adam_betas", "adam_eps", "weight_decay")
        self._refuse_idle(optimizer is not None, of_optimizer, "your own optimizer")
        self._refuse_idle(scheduler is not None, ("schedule", "warmup"), "your own scheduler")
        tokenises = self.tokenizer is not None and collate_fn is None
        self._refuse_idle(not tokenises, ("max_length",), "texts that are tokenised elsewhere")
        self._refuse_idle(isinstance(optimizer, Optimizer), ("lora_rank",), "an optimizer made before the adapters")
        datasets = (self.train_dataset, self.test_dataset, *self.eval_datasets.values())
        if any(isinstance(dataset, DataLoader) for dataset in datasets):
            raise InputError("Trainer makes its own batches. Give the DataLoader's dataset, batch_size and collate_fn.")

    def _refuse_idle(self, applies: bool, names: Sequence[str], reason: str) -> None:
        for name in names if applies else ():
            if name in self.settings.changed():
                raise InputError(f"{name} has no effect with {reason}; leave it out.")


class _Batches(BatchSource):
    """A data set's batches, from the engine's loader. A stock model's are taken apart into examples."""

    def __init__(self, dataset: Any, collate: Collate | None, settings: TrainerSettings, task: Task | None) -> None:
        self.dataset, self.collate, self.settings, self.task = dataset, collate, settings, task
        self.steps_per_epoch = math.ceil((0 if dataset is None else len(dataset)) / settings.batch_size)

    def batches(self, steps: range, model: Any) -> Iterator[Any]:
        size, workers = self.settings.batch_size, self.settings.num_workers
        loader = model.engine.loader(self.dataset, size, collate_fn=self.collate, num_workers=workers)
        for step, batch in zip(steps, loader.batches(steps), strict=True):
            yield batch if self.task is None else unpadded(batch, loader.rows(step), self.task)


def _by_name(datasets: Any) -> dict[str, Any]:
    return {} if datasets is None else dict(datasets) if isinstance(datasets, Mapping) else {"dev": datasets}
