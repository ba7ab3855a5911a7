"""From `TrainingArguments` to the settings of a step. transformers itself acts on the rest."""

from typing import Any

import torch
import transformers

from truestep.core.errors import InputError
from truestep.core.messages import warn
from truestep.core.weights import HALF
from truestep.training.settings import TrainerSettings

_SHARDS = "it shards the model. truestep.Trainer does that with strategy="
_REFUSED = {
    "fsdp": f'{_SHARDS}"fsdp"',
    "deepspeed": f'{_SHARDS}"deepspeed"',
    "parallelism_config": f'{_SHARDS}"fsdp" or tensor_parallel',
    "use_liger_kernel": "its kernels replace the layers that truestep packs",
    "torch_compile": "truestep compiles the model's blocks by itself where that pays",
    "torch_empty_cache_steps": "truestep frees memory when it runs out, and takes the update again",
    "ddp_bucket_cap_mb": "truestep sums the gradients itself",
}
_STEPS_IN_BACKWARD = ("lomo", "layerwise")


def refuse_arguments(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise InputError(f"truestep.hf cannot honour {name}: {reason}. Leave it out.")
    checkpointing = getattr(args, "activation_checkpointing_kwargs", None) or args.gradient_checkpointing_kwargs or {}
    if others := checkpointing.keys() - {"use_reentrant"}:
        raise InputError(f"truestep.hf cannot honour {min(others)}: it checkpoints every block alike. Leave it out.")
    if args.ddp_broadcast_buffers is False and args.world_size > 1:
        raise InputError("truestep.hf cannot honour ddp_broadcast_buffers: all processes follow the first one's.")
    if (name := args.optim.value).endswith(_STEPS_IN_BACKWARD):
        raise InputError(f"truestep.hf cannot honour optim={name}, which steps before the gradient is whole.")
    if args.n_gpu > 1:
        raise InputError(
            f"truestep.hf takes one GPU for each process, and this one sees {args.n_gpu}. "
            "Start the script with torchrun, or choose a GPU with CUDA_VISIBLE_DEVICES."
        )


def refuse_trainer(trainer: Any, own_class: type) -> None:
    """Refuse what a launcher, the model or a subclass brings."""
    if type(trainer).training_step is not own_class.training_step:  # type: ignore[attr-defined]
        raise InputError("truestep.hf cannot honour your training_step, which it replaces. Override compute_loss.")
    sharded = {"FSDP": trainer.is_fsdp_enabled, "DeepSpeed": trainer.is_deepspeed_enabled}
    sharded["a device_map over several devices"] = trainer.is_model_parallel
    for name in filter(sharded.get, sharded):
        raise InputError(f'truestep.hf cannot honour {name}: {_SHARDS}"fsdp".')


def step_settings(trainer: transformers.Trainer, loaded_in: set[torch.dtype]) -> TrainerSettings:
    """`loaded_in` are the types that the model's weights came in. It goes on computing in a half one."""
    args = trainer.args
    halves = loaded_in if args.device.type == "cuda" else types_of(trainer.model)
    halves = {torch.bfloat16 if args.bf16 else torch.float16} if args.bf16 or args.fp16 else halves
    precision = "bf16" if torch.bfloat16 in halves else "fp16" if torch.float16 in halves else "fp32"
    device = args.device.type if args.world_size > 1 else str(args.device)
    return TrainerSettings(seed=args.seed, device=device, precision=precision, clip="none").completed()  # type: ignore[arg-type]


def types_of(model: Any) -> set[torch.dtype]:
    return {weight.dtype for weight in model.parameters()}


def widen_trained(model: Any) -> None:
    if half := {weight.dtype for weight in model.parameters() if weight.requires_grad} & {*HALF}:
        warn(f"small updates round to nothing in {half.pop()}, so truestep holds and saves this model in fp32.")
        model.float()
