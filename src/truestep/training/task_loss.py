"""How a Hugging Face model trains on a task: its adapters, its runner, and what the settings add to the loss."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch

from truestep.core.errors import InputError
from truestep.core.examples import Example
from truestep.core.forward import Forward, Request
from truestep.core.messages import say, warn
from truestep.core.patching import assigned, in_mode
from truestep.engine.example_loss import ExampleLoss
from truestep.models.choose import choose_runner, draws_own_masks
from truestep.models.dropout import dropout_rate, has_dropout
from truestep.models.loading import Pretrained
from truestep.models.lora import TOKEN_ROWS, Lora
from truestep.models.probe import abridged
from truestep.models.quantized import is_quantized
from truestep.models.rotary import fixed_rotary_length
from truestep.models.runner import Runner
from truestep.models.saving import quietly
from truestep.parallel.join import join
from truestep.runs.checkpoints import Checkpoint
from truestep.runs.folder import RunFolder
from truestep.tasks.balance import Balance, Balanced
from truestep.tasks.language import LanguageModel
from truestep.tasks.methods import with_methods
from truestep.tasks.table import stock_schema, task_class, trained_for
from truestep.tasks.task import Task
from truestep.training.settings import TaskRunSettings

_PROBE_LENGTH = 12
_FIRST_PACKED = "bert distilbert roberta xlm-roberta electra modernbert gpt2 llama qwen2 qwen3".split()  # noqa: SIM905


def task_loss(
    model: Any,
    task: Task,
    samples: Sequence[Example],
    settings: TaskRunSettings,
    new_weights: Collection[str] = (),
) -> tuple[ExampleLoss, Lora | None]:
    """`samples` are for the start-up comparison."""
    if task.against_methods and (settings.method or settings.teacher):
        given = "--method" if settings.method else "--teacher"
        raise InputError(f"{given} does not combine with the {task.name} task: {task.against_methods}. Leave it out.")
    if task.head.encoder_decoder:
        _refuse_split_blocks(settings)
    world, lora = join(settings), None
    if is_quantized(model) and settings.lora_rank is None:
        raise InputError("this model's weights are in 4 bits, and cannot be trained. Add adapters: --lora-rank 16.")
    if settings.lora_rank is not None:
        lora = Lora(model, settings, settings.seed, new_weights, task.head, _tokens_to_train(model, task, settings))
    is_old = settings.out is not None and world.on_main(lambda: RunFolder(settings.out or "").revision(settings)) == 0
    with dropout_rate(model, settings.dropout):
        drops = has_dropout(model)
    # A run goes on with the masks that it began with, and the first release keyed those of ten architectures alone.
    drew_masks = is_old and drops and (settings.no_packing or model.config.model_type not in _FIRST_PACKED)
    if drew_masks:
        say("This run began with the model's own dropout masks, and goes on padded, with those.")
    runner = choose_runner(
        model,
        samples,
        world.device,
        packing=not (settings.no_packing or drew_masks),
        keyed=not drew_masks,
        seed=settings.seed,
        recompute=settings.gradient_checkpointing,
    )
    runner.alone_on_cpu = world.device.type == "cpu" and world.size == 1
    if settings.out is not None and world.on_main(lambda: RunFolder(settings.out or "").began_earlier(settings)):
        _say_what_changes(runner, drew_on_gpu=drops and world.device.type == "cuda" and not settings.deterministic)
    if settings.method == "rdrop" and not drops:
        warn("the model's dropout is 0, so R-Drop's two passes are the same and its term is 0. Set --dropout.")
    with dropout_rate(model, settings.dropout):
        if runner.name == "padded" and not drew_masks and draws_own_masks(runner, samples):
            say("Some of this model's randomness cannot be keyed, so it depends on how a batch is split.")
    teacher = None if settings.teacher is None else _teacher(settings.teacher, model, task, samples, settings)
    objective = with_methods(task, settings, teacher)
    if task.head.causal and (balance := Balance.of(model.config)):
        if settings.pipeline_stages > 1:
            raise InputError(
                "the balance loss needs every block's routing, which a pipeline's last stage lacks. "
                "Use --strategy fsdp, or set output_router_logits to false in the model's config."
            )
        if is_old:
            warn("this run began without the balance loss that the model's config asks for. From here on it is added.")
        objective = Balanced(objective, balance)
    return ExampleLoss(runner, objective), lora


def _say_what_changes(runner: Runner, *, drew_on_gpu: bool) -> None:
    """Name what a run of an earlier release computes otherwise from here on. No setting brings it back."""
    changes = {
        "attention's dropout is keyed on a GPU too": drew_on_gpu and runner.name == "packed",
        "each sequence gets its own rotary frequencies": math.isfinite(fixed_rotary_length(runner.model)),
    }
    for change in filter(changes.get, changes):
        warn(f"an earlier release began this run, which goes on from its checkpoint in today's way: {change}.")


def _refuse_split_blocks(settings: TaskRunSettings) -> None:
    if settings.pipeline_stages > 1:
        raise InputError(
            "a pipeline passes one tensor from stage to stage, and each of a decoder's blocks also needs the "
            "encoder's output. Use --strategy fsdp."
        )
    if settings.tensor_parallel > 1:
        raise InputError("--tensor-parallel has no plan for an encoder-decoder's attention. Use --strategy fsdp.")


def _tokens_to_train(model: Any, task: Task, settings: TaskRunSettings) -> list[int]:
    """Adapters cannot make a model write a token whose row was never trained, so such rows train with them."""
    if not isinstance(task, LanguageModel) or not (tokens := task.untrained_tokens(model)):
        return []
    names = ", ".join(task.tokenizer.convert_ids_to_tokens(tokens))
    if settings.resume and settings.out and join(settings).on_main(lambda: _began_without_rows(settings.out or "")):
        warn(f"this run began with the rows of {names} frozen, and goes on so. If its model never stops, start anew.")
        return []
    say(f"The model has not learnt to end a turn, so the rows of {names} train with the adapters.")
    return tokens


def _began_without_rows(out: str) -> bool:
    checkpoints = RunFolder(out).checkpoints
    whole = next((step for step in checkpoints.steps() if not checkpoints.damage(step)), None)
    return whole is not None and not any(TOKEN_ROWS in key for key in Checkpoint(checkpoints.path(whole)))


def own_loss_differs(model: Any, task: Task, sample: Example) -> str | None:
    """How the loss that the model computes for itself differs from the task's, where the two should be the same."""
    stock = stock_schema(model.config, type(model).__name__)
    if stock is None or task_class(stock.task).head.auto_class != task.head.auto_class or task.has_choices:
        return None
    ids = torch.as_tensor(sample.sequences[0].ids[:_PROBE_LENGTH], dtype=torch.long, device=model.device)[None]
    decoder_inputs = {}
    if task.head.encoder_decoder:  # Given its labels, it shifts them itself.
        labels = torch.as_tensor(sample.target[:_PROBE_LENGTH], device=model.device)[None]
        read: Any = 0
        targets, decoder_inputs = labels[0], {"labels": labels}
    elif task.head.pooled:
        read = slice(None)
        labels = torch.as_tensor(task.targets([sample]), device=model.device)
        targets = labels
    else:
        labels = ids.clone() if task.head.vocabulary else torch.zeros_like(ids)
        read, targets = (0, slice(-1 if task.head.causal else None)), labels[0, int(task.head.causal) :]
    # A stock model fills in its problem type when it first sees labels.
    problem_type = assigned(model.config, "problem_type", model.config.problem_type)
    with torch.no_grad(), in_mode(model, training=False), problem_type, quietly(), abridged(model, model.device):
        output = model(input_ids=ids, **decoder_inputs, return_dict=True)
        ours = task.losses(output.logits[read].float(), targets).mean().item()
        if task.head.causal and (balance := Balance.of(model.config)):
            routing = torch.stack([logits.flatten(0, -2) for logits in output.router_logits]).float()
            ours += balance.token_sum(routing, balance.counts(routing)).item() / ids.numel()
        own = model(input_ids=ids, labels=labels, return_dict=True).loss.item()
    if not math.isfinite(ours + own) or math.isclose(ours, own, rel_tol=1e-3, abs_tol=1e-5):
        return None
    return (
        f"on a sample, this {model.config.model_type} model's own loss is {own:.4g} and the {task.name} loss {ours:.4g}"
    )


def _teacher(name: str, model: Any, task: Task, samples: Sequence[Example], settings: TaskRunSettings) -> Forward:
    teacher, schema, device = Pretrained(name), task.schema, join(settings).device
    if task.tokenizer is None or teacher.tokenizer.get_vocab() != task.tokenizer.get_vocab():
        raise InputError(f"--teacher {name} has another vocabulary than the model. They must share a tokenizer.")
    taught = trained_for(teacher)
    if not task.head.vocabulary and (taught and (taught.task, taught.labels)) != (schema.task, schema.labels):
        raise InputError(f"--teacher {name} was not trained for this task with these labels. Fine-tune it first.")
    teacher.max_length(schema.max_length)
    network = teacher.load_trained(task.head, narrow=True).requires_grad_(False).to(device)
    runner = choose_runner(network, samples, device, packing=not settings.no_packing).install()
    if settings.teacher_hidden_weight:
        with torch.no_grad():
            width = runner(samples, Request(("states",))).states.shape[-1]
        if width != model.config.get_text_config().hidden_size:
            raise InputError(f"--teacher {name} has another width than the model. Give --teacher-hidden-weight 0.")
    return runner
