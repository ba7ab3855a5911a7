"""How a Hugging Face model trains on a task: its adapters, its runner, and what the settings add to the loss."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from truestep.core.errors import InputError
from truestep.core.examples import Example
from truestep.core.forward import Objective, Request
from truestep.core.messages import Note
from truestep.core.patching import assigned, in_mode
from truestep.core.pictures import View, first_pictured, views_of
from truestep.data.tokens.picture_processor import MAX_IMAGE_SIZE, processor_for
from truestep.engine.example_loss import ExampleLoss
from truestep.models.choose import choose_runner, draws_own_masks
from truestep.models.dropout import dropout_rate, has_dropout
from truestep.models.loading import Loaded, Pretrained
from truestep.models.lora import Lora
from truestep.models.probe import abridged
from truestep.models.quantized import is_quantized
from truestep.models.runner import Runner
from truestep.models.saving import quietly
from truestep.models.unlearnt import unlearnt_tokens
from truestep.parallel.join import join
from truestep.readers.formats.cells import listing
from truestep.tasks.balance import Balance, Balanced
from truestep.tasks.methods import Distillation, Method, method_for
from truestep.tasks.sampled.answers import Taught
from truestep.tasks.table import stock_schema, task_named, trained_for
from truestep.tasks.task import Task
from truestep.training.settings import TaskRunSettings

_PROBE_LENGTH = 12


class Teacher(NamedTuple):
    model: str
    hidden_weight: float | None


def task_loss(
    loaded: Loaded,
    task: Task,
    samples: Sequence[Example],
    settings: TaskRunSettings,
    train: Any = (),
    teacher: Teacher | None = None,
) -> tuple[ExampleLoss, Lora | None, list[Note]]:
    """Add the adapters, choose the runner and build the objective.

    `samples` are for the start-up comparison, and `train` has all training examples.
    """
    model = loaded.model
    if task.head.encoder_decoder:
        _refuse_split_blocks(settings)
    if settings.teacher and not task.has_vectors:  # Else its scores are in the examples.
        teacher = teacher or Teacher(settings.teacher, settings.teacher_hidden_weight)
    is_taught = isinstance(task.objective, Taught)
    method = _method(task, settings) if settings.method or (teacher and not is_taught) else None
    world, lora, notes = join(settings), None, list[Note]()
    if is_quantized(model) and settings.lora_rank is None:
        raise InputError("this model's weights are in 4 bits, and cannot be trained. Add adapters: --lora-rank 16.")
    if settings.lora_rank is not None:
        # A model that sees has learnt its template with that, though its pictures' tokens look unlearnt.
        tokens, notes = ([], []) if first_pictured(samples) else _rows_to_train(model, task, train)
        lora = Lora(model, settings, settings.seed, loaded.new, task.head, tokens, loaded.adapter)
        notes += lora.notes
    options = {"seed": settings.seed, "recompute": settings.gradient_checkpointing}
    runner = choose_runner(model, samples, world.device, packing=not settings.no_packing, **options)
    runner.alone_on_cpu = world.device.type == "cpu" and world.size == 1
    notes += [*runner.notes, *_on_dropout(runner, samples, settings)]
    objective: Objective = method or task.objective
    taught = _teacher(teacher, model, task, samples, settings) if teacher else None
    if temperature := task.schema.options.get("temperature"):
        for one in filter(None, (runner, taught)):
            one.sample_at(temperature)
    if teacher and taught:
        notes += taught.notes
        if isinstance(objective, Taught):
            objective = objective.with_teacher(taught, samples)
        elif method:
            objective = Distillation(method, taught, teacher.hidden_weight, settings)
    if task.head.causal and (balance := Balance.of(model.config)):
        if settings.pipeline_stages > 1:
            raise InputError(
                "the balance loss needs every block's routing, which a pipeline's last stage lacks. "
                "Use --strategy fsdp, or set output_router_logits to false in the model's config."
            )
        objective = Balanced(objective, balance)
    return ExampleLoss(runner, objective), lora, notes


def _rows_to_train(model: Any, task: Task, train: Iterable[Example]) -> tuple[list[int], list[Note]]:
    """List the tokens whose rows train beside adapters, which cannot make a model read or write an unlearnt one."""
    tokens, notes = task.head.untrained_tokens(model), []
    more = unlearnt_tokens(model, task.tokenizer, train) if task.tokenizer else []
    for own, lack in ((tokens, "to end a turn"), (more := [one for one in more if one not in tokens], "some tokens")):
        if own:
            names = listing(task.tokenizer.convert_ids_to_tokens(own))
            notes.append(Note(f"The model has not learnt {lack}, so the rows of {names} train with the adapters."))
    return [*tokens, *more], notes


def _method(task: Task, settings: TaskRunSettings) -> Method:
    if not task.divergence:
        given, reason = "--method" if settings.method else "--teacher", task.divergence.reason
        raise InputError(f"{given} does not combine with the {task.name} task: {reason}. Leave it out.")
    return method_for(task.objective, task.divergence, settings)


def _on_dropout(runner: Runner, samples: Sequence[Example], settings: TaskRunSettings) -> Iterator[Note]:
    with dropout_rate(runner.model, settings.dropout):
        if settings.method == "rdrop" and not has_dropout(runner.model):
            same = "R-Drop's two passes are the same and its term is 0"
            yield Note(f"the model's dropout is 0, so {same}. Set --dropout.", "warning")
        if draws_own_masks(runner, samples):
            yield Note("Some of this model's randomness cannot be keyed, so it depends on how a batch is split.")


def _refuse_split_blocks(settings: TaskRunSettings) -> None:
    if settings.pipeline_stages > 1:
        raise InputError(
            "a pipeline passes one tensor from stage to stage, and each of a decoder's blocks also needs the "
            "encoder's output. Use --strategy fsdp."
        )
    if settings.tensor_parallel > 1:
        raise InputError("--tensor-parallel has no plan for an encoder-decoder's attention. Use --strategy fsdp.")


def own_loss_differs(model: Any, task: Task, sample: Example) -> str | None:
    """Say how the loss that the model computes for itself differs from the task's, where they should be the same."""
    stock = stock_schema(model.config, type(model).__name__)
    if stock is None or not isinstance(task.objective, type(task_named(stock.task).objective)):
        return None
    ids = torch.as_tensor(sample.sequences[0].ids[:_PROBE_LENGTH], dtype=torch.long, device=model.device)[None]
    decoder_inputs = {}
    if task.head.encoder_decoder:  # Given its labels, it shifts them itself.
        labels = torch.as_tensor(sample.target[:_PROBE_LENGTH], device=model.device)[None]
        read: Any = 0
        targets, decoder_inputs = labels[0], {"labels": labels}
    elif task.head.pooled:
        read = slice(None)
        labels = torch.as_tensor(task.objective.targets([sample]), device=model.device)
        targets = labels
    else:
        labels = ids.clone() if task.head.vocabulary else torch.zeros_like(ids)
        read, targets = (0, slice(-1 if task.head.causal else None)), labels[0, int(task.head.causal) :]
    # A stock model fills in its problem type when it first sees labels.
    problem_type = assigned(model.config, "problem_type", model.config.problem_type)
    with torch.no_grad(), in_mode(model, training=False), problem_type, quietly(), abridged(model, model.device):
        output = model(input_ids=ids, **decoder_inputs, return_dict=True)
        ours = task.objective.losses(output.logits[read].float(), targets).mean().item()
        if task.head.causal and (balance := Balance.of(model.config)):
            routing = torch.stack([logits.flatten(0, -2) for logits in output.router_logits]).float()
            ours += balance.token_sum(routing, balance.counts(routing)).item() / ids.numel()
        own = model(input_ids=ids, labels=labels, return_dict=True).loss.item()
    if not math.isfinite(ours + own) or math.isclose(ours, own, rel_tol=1e-3, abs_tol=1e-5):
        return None
    kind = model.config.model_type
    return f"on a sample, this {kind} model's own loss is {own:.4g} and the {task.name} loss {ours:.4g}"


def _teacher(asked: Teacher, model: Any, task: Task, samples: Sequence[Example], settings: TaskRunSettings) -> Runner:
    teacher, schema, device = Pretrained(name := asked.model), task.schema, join(settings).device
    if task.tokenizer is None or teacher.tokenizer.get_vocab() != task.tokenizer.get_vocab():
        raise InputError(f"--teacher {name} has another vocabulary than the model. They must share a tokenizer.")
    taught = trained_for(teacher)
    if not task.head.vocabulary and (taught and (taught.task, taught.labels)) != (schema.task, schema.labels):
        raise InputError(f"--teacher {name} was not trained for this task with these labels. Fine-tune it first.")
    teacher.max_length(schema.max_length)
    for example in first_pictured(samples):
        _refuse_other_pixels(teacher, next(view for views in views_of(example) for view in views))
    network = teacher.load_trained(task.head, narrow=True).requires_grad_(False).to(device)
    runner = choose_runner(network, samples, device, packing=not settings.no_packing).install()
    if asked.hidden_weight:
        with torch.no_grad():
            width = runner(samples, Request(("states",))).states.shape[-1]
        if width != model.config.get_text_config().hidden_size:
            raise InputError(f"--teacher {name} has another width than the model. Give --teacher-hidden-weight 0.")
    return runner


def _refuse_other_pixels(teacher: Pretrained, view: View) -> None:
    """Refuse a teacher that takes a picture otherwise than the model, since it gets the model's pixels and tokens."""
    teacher.tokenizer.init_kwargs[MAX_IMAGE_SIZE] = view.processor.longest
    processors = view.processor, processor_for(teacher.tokenizer)
    own, theirs = ((one.placeholder(view.picture).text, one.pixels(view.picture)["pixel_values"]) for one in processors)
    if own[0] != theirs[0] or not own[1].equal(theirs[1]):
        raise InputError(
            f"--teacher {teacher.name} has another processor of pictures than the model. They must share one."
        )
