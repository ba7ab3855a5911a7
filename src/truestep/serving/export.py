"""`truestep export`: a model for stock transformers or for ONNX Runtime, checked against its source."""

import gc
import inspect
import tempfile
from pathlib import Path
from typing import Any

import torch

from truestep.core.errors import InputError, RunError
from truestep.core.keys import generator
from truestep.core.messages import say
from truestep.core.transformers_patches import patched
from truestep.core.weights import widen
from truestep.models.compressed import multiply_out
from truestep.models.conversion.window import own_window
from truestep.models.loading import Pretrained
from truestep.models.onnx import is_onnx_folder, save_onnx
from truestep.models.peft_layers import make_stock
from truestep.models.saving import save_model
from truestep.runs.files import writing_output
from truestep.serving.opening import open_model, refuse_non_finite, saved_task, stand_ins, stock_runner
from truestep.tasks.table import trained_for
from truestep.tasks.task import Task

# The largest relative difference from the source's logits. Sound int8 models reach a fifth of theirs, so that
# limit catches only a broken one.
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.5
_CHECKED_LENGTHS = ((9,), (17, 4, 24, 12, 20, 7, 15, 150))  # Neither batch has the shape that the graph is traced with.


def export(model: str, format: str, int8: bool, out: str) -> None:
    """Write the model in another format. `out` appears only once it has been read back and compared."""
    target = Path(out).expanduser()
    if int8 and format != "onnx":
        raise InputError("--int8 is for --format onnx.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
    source = Pretrained(model)
    if is_onnx_folder(source.name):
        raise InputError(f"{model} is an ONNX folder. Export from the model that it was made from.")
    merging = ". To merge it, move adapter/ away and continue its run with --resume --no-merge false"
    merging *= source.is_adapter
    source.refuse_encoder_decoder(f"which is no single graph for ONNX, and needs no export for transformers{merging}")
    task = saved_task(source)
    network = open_model(source, task, "cpu")
    if format == "dense" and own_window(network):
        raise InputError(
            f"a stock {source.config.model_type} model cannot have the window that {model} has. "
            f"Open it with truestep.load, or give --format onnx{merging}."
        )
    source.ensure_padding_token(network, task.head)
    expected = _outputs(network, source, task)
    refuse_non_finite(expected, source.name)
    make_stock(network)
    widen(network.parameters())

    with writing_output(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=target.parent) as scratch:
            draft = Path(scratch, "model")
            _write(network, source, draft, format, int8)
            task.head.write_files(draft, network.state_dict())
            written = Pretrained(draft)
            found = _outputs(open_model(written, task, "cpu"), written, task)
            difference = float((found - expected).norm() / expected.norm())
            if not difference <= (_INT8_TOLERANCE if int8 else _TOLERANCE):
                advice = " Try without --int8." if int8 else ""
                raise RunError(
                    f"the exported logits differ from the source's by {difference:.1%}, so nothing was written.{advice}"
                )
            gc.collect()  # The model that was read back maps its files, and Windows cannot move those.
            draft.replace(target)
    print(f"Wrote {out}. On sample inputs its logits differ from the source's by {difference:.2g} of their size.")
    if int8:
        say(f"Int8 changes some answers. To see how many: truestep evaluate {out} YOUR_LABELLED_FILE")


def _write(network: Any, source: Pretrained, folder: Path, format: str, int8: bool) -> None:
    if format == "dense":
        save_model(multiply_out(network), source.tokenizer, trained_for(source), folder)
        return
    save_model(network.config, source.tokenizer, trained_for(source), folder)
    if network.can_generate():
        with patched("saving"):
            network.generation_config.save_pretrained(folder)
    save_onnx(network, _traced_inputs(network, source), folder, int8=int8)


def _traced_inputs(network: Any, source: Pretrained) -> dict[str, torch.Tensor]:
    if source.sees_only_pictures:
        return {"pixel_values": _made_up_pixels(source, 2)}
    names = ["input_ids", "attention_mask"]
    if "token_type_ids" in source.tokenizer("a") and "token_type_ids" in inspect.signature(network.forward).parameters:
        names.append("token_type_ids")
    return {name: torch.full((2, 5), int(name == "attention_mask")) for name in names}


def _made_up_pixels(source: Pretrained, count: int) -> torch.Tensor:
    blocks = generator("export").integers(256, size=(count, 8, 8, 3), dtype="uint8")
    return source.tokenizer(list(blocks.repeat(32, 1).repeat(32, 2)), return_tensors="pt")["pixel_values"]


def _outputs(network: Any, pretrained: Pretrained, task: Task) -> torch.Tensor:
    if pretrained.sees_only_pictures:
        with torch.no_grad():
            return network(pixel_values=_made_up_pixels(pretrained, 3)).logits
    runner, limit = stock_runner(network), pretrained.max_length(None)
    batches = (stand_ins(pretrained.tokenizer, task, [min(n, limit) for n in lengths]) for lengths in _CHECKED_LENGTHS)
    with runner.inferring():
        return torch.cat([runner(batch).logits for batch in batches])
