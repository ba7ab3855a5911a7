"""The strategies, and what each combines with. The flag, the refusals and the docs all come from here."""

from typing import NamedTuple

PER_LOSS = "--loss-scale-per-loss"
SYNC_BATCH_NORM = "--sync-batch-norm"
HALF_WEIGHTS = "--precision O2"
OPTIMIZER_OBJECT = "an optimizer object"
TENSOR_PARALLEL = "--tensor-parallel"
FEATURES = (TENSOR_PARALLEL, HALF_WEIGHTS, PER_LOSS, SYNC_BATCH_NORM, OPTIMIZER_OBJECT)


class Row(NamedTuple):
    home: str  # The module and the class.
    splits: str
    lacks: tuple[str, ...] = ()


_SHARDED_LACKS = (PER_LOSS, SYNC_BATCH_NORM, OPTIMIZER_OBJECT)
_DEEPSPEED_LACKS = (TENSOR_PARALLEL, *_SHARDED_LACKS)
_STATE, _GRADIENTS, _WEIGHTS = "optimizer state", "optimizer state, gradients", "optimizer state, gradients, weights"

ROWS = {
    "ddp": Row("ddp.DataParallel", "nothing"),
    "zero1": Row("zero1.Zero1", _STATE),
    "zero2": Row("fsdp.Zero2", _GRADIENTS, _SHARDED_LACKS),
    "fsdp": Row("fsdp.FullySharded", _WEIGHTS, _SHARDED_LACKS),
    "deepspeed stage 1": Row("deepspeed.DeepSpeed", _STATE, _DEEPSPEED_LACKS),
    "deepspeed stage 2": Row("deepspeed.DeepSpeed", _GRADIENTS, _DEEPSPEED_LACKS),
    "deepspeed stage 3": Row("deepspeed.DeepSpeedStage3", _WEIGHTS, (HALF_WEIGHTS, *_DEEPSPEED_LACKS)),
    "horovod": Row("horovod.Horovod", "nothing", (TENSOR_PARALLEL, SYNC_BATCH_NORM)),
    "a pipeline": Row("pipeline.Pipeline", "the blocks, with all that is theirs", (PER_LOSS, SYNC_BATCH_NORM)),
}


def strategy_names() -> list[str]:
    """The choices of --strategy. A pipeline and DeepSpeed's stages have flags of their own."""
    return list(dict.fromkeys(name.split()[0] for name in ROWS if name != "a pipeline"))
