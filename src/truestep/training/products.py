"""The model and the adapter that a run leaves."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.core.transformers_patches import patched
from truestep.engine.engine import Engine
from truestep.models.saving import save_description, save_model
from truestep.models.streaming import stream_model
from truestep.runs.checkpoints import Checkpoint, Checkpoints
from truestep.tasks.parts.scorer import Thresholds
from truestep.tasks.task import Task
from truestep.training.allocator import freed_memory_returned
from truestep.training.spec import Products

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MODEL = "model/"


def save_own_model(products: Products, model: Any, draft: Path) -> None:
    """Save the caller's model, which is whole and may be any module."""
    if products.lora is not None:
        products.lora.save(model, dict(model.named_parameters()), draft / "adapter")
        products.lora.merge(model)
    save_model(model, products.tokenizer, None, draft / "model")


def save_in_parts(products: Products, task: Task, model: Any, weights: Mapping[str, Tensor], draft: Path) -> None:
    """Save a model block by block. `model` is a copy on the meta device, and `weights` has the values."""
    Thresholds.write(model.config, task.schema)
    if products.has_model:
        with freed_memory_returned():
            stream_model(model, weights, products.tokenizer, task.schema, draft / "model", _TYPES[products.save_dtype])
        task.head.write_files(draft / "model", weights)
    if products.lora is None or products.base is None:
        return
    products.lora.save(model, weights, draft / "adapter")
    model.config.architectures = [type(model).__name__]
    replace(products.base, config=json.loads(model.config.to_json_string())).write(draft / "adapter")
    save_description(products.tokenizer, task.schema, draft / "adapter")
    task.head.write_files(draft / "adapter", weights)
    if model.can_generate():
        with patched("saving"):
            model.generation_config.save_pretrained(draft / "adapter")


@contextmanager
def whole_weights(engine: Engine, run_folder: Path, *, frozen: bool) -> Iterator[Mapping[str, Tensor]]:
    """Give the first process all weights by name. Where the model is split, they pass through the disk."""
    strategy, world = engine.strategy, engine.world
    if not strategy.alters_model:
        yield {name: tensor.detach() for name, tensor in strategy.model_tensors(frozen=True).items()}
        return
    parts = Checkpoints(run_folder / ".parts")
    world.on_main(lambda: shutil.rmtree(parts.folder, ignore_errors=True))
    try:
        world.on_main(parts.begin)
        state = {key.removeprefix(_MODEL): part for key, part in strategy.state(frozen=frozen, optimizer=False).items()}
        checksums = world.on_each(lambda: parts.write_part(0, world.rank, state))
        state.clear()
        world.on_main(lambda: parts.commit(0, checksums, {}))
        yield Checkpoint(parts.path(0)) if world.is_main else {}
    finally:
        if world.is_main:
            shutil.rmtree(parts.folder, ignore_errors=True)
