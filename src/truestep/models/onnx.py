"""A model as an ONNX graph: writing one, and running one where a PyTorch model would run."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_outputs import SequenceClassifierOutput

from truestep.core.errors import InputError, RunError, first_line, require
from truestep.core.examples import POOLER
from truestep.lowrank.layer import LowRankLinear
from truestep.models.compressed import is_converted
from truestep.models.padded import PaddedBatch, PaddedRunner, stock_arguments
from truestep.models.runner import logits_of

GRAPH = "model.onnx"
_VECTORS, _POOLED = "sentence_embedding", "pooling_mask"
_LARGEST_FILE = 2**31 - 2**27  # Protocol buffers end at 2 GiB; larger weights go in a file beside the graph.


def is_onnx_folder(path: str | Path) -> bool:
    """Folders that also hold PyTorch weights, as many on the hub do, are read by those."""
    return Path(path, GRAPH).is_file() and not any(Path(path).glob("*.safetensors"))


class OnnxModel(nn.Module):
    """An ONNX Runtime session on the CPU, with as much of a transformers model's interface as truestep uses."""

    device = torch.device("cpu")

    def __init__(self, folder: str | Path, config: Any) -> None:
        super().__init__()
        runtime, path = require("onnxruntime", "onnx"), Path(folder, GRAPH)
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self.session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no common base class.
            raise InputError(f"{path} cannot be read ({first_line(error)}). Export it again.") from error
        self.config = config
        self.gives_vectors = [port.name for port in self.session.get_outputs()] == [_VECTORS]
        generates = Path(folder, "generation_config.json").is_file()
        self.generation_config = GenerationConfig.from_pretrained(folder) if generates else None

    def forward(self, **inputs: Any) -> Any:
        if "input_ids" in inputs:  # A lone text may come without token types.
            inputs.setdefault("token_type_ids", torch.zeros_like(inputs["input_ids"]))
        if "pixel_values" in inputs.keys() - (names := [port.name for port in self.session.get_inputs()]):
            raise InputError("this ONNX graph has the language model alone, and takes no pictures.")
        feed = {name: inputs[name].numpy() for name in names}
        return SequenceClassifierOutput(
            logits=torch.from_numpy(self.session.run([_VECTORS if self.gives_vectors else "logits"], feed)[0])
        )

    def get_input_embeddings(self) -> None:
        return None

    def get_output_embeddings(self) -> None:
        return None


class VectorRunner(PaddedRunner):
    """Runs a graph that pools by itself."""

    def call_model(self, inputs: PaddedBatch) -> Any:
        pooled = torch.zeros_like(inputs.input_ids)
        pooled.view(-1)[inputs.read] = 1
        return self.model(**stock_arguments(inputs), **{_POOLED: pooled})

    def rows_read(self, values: Tensor, inputs: PaddedBatch) -> Tensor:
        return values


def save_onnx(model: Any, example: dict[str, Tensor], folder: Path, *, int8: bool) -> None:
    """Write a graph from batches like the `example`, of any size and length, to the logits or the texts' vectors.

    The model is used up.
    """
    if (pooler := getattr(model, POOLER, None)) and pooler.skips_prompts:
        example = example | {_POOLED: example["attention_mask"].clone()}
    require("onnxscript", "onnx")
    quantization = require("onnxruntime.quantization", "onnx")
    if not is_converted(model):  # Eager attention knows neither shared heads in an encoder nor our window.
        model.set_attn_implementation("eager")
    model.config.use_cache = False
    for name, layer in list(model.named_modules()):
        if isinstance(layer, LowRankLinear):
            model.set_submodule(name, _two_matrices(layer))
    large = sum(parameter.nbytes for parameter in model.parameters()) > _LARGEST_FILE
    axes = {name: {0: "batch"} | ({1: "length"} if value.ndim == 2 else {}) for name, value in example.items()}
    with _quiet():
        try:
            program = torch.onnx.export(
                _Logits(model).eval(),
                kwargs={"inputs": example},
                input_names=list(example),
                output_names=["logits" if pooler is None else _VECTORS],
                dynamic_shapes={"inputs": axes},
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise RunError(f"PyTorch cannot export this {model.config.model_type} model to ONNX: {cause}") from error
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
        if not int8:
            program.save(folder / GRAPH, external_data=large)
            return
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            program.save(Path(scratch, GRAPH), external_data=True)
            quantization.quantize_dynamic(
                Path(scratch, GRAPH),
                folder / GRAPH,
                per_channel=True,
                # Without VNNI, x86 sums pairs of products in 16 bits, which full-range weights overflow.
                reduce_range=True,
                use_external_data_format=large,
            )


@torch.no_grad()
def _two_matrices(layer: LowRankLinear) -> nn.Module:
    """The same product, arranged for int8.

    Between the factors the first few channels dwarf the others, which one shared scale would round away.
    A rotation spreads them evenly.
    """
    rotation = nn.init.orthogonal_(torch.empty(layer.rank, layer.rank), generator=torch.Generator().manual_seed(0))
    root = layer.s.abs().sqrt()
    down = nn.Linear(layer.in_features, layer.rank, bias=False)
    up = nn.Linear(layer.rank, layer.out_features, bias=False)
    down.weight.copy_((rotation.T * root) @ layer.v)
    up.weight.copy_((layer.u * root * layer.s.sign()) @ rotation)
    up.bias = layer.bias  # type: ignore[assignment]
    return nn.Sequential(down, up)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        logits = logits_of(self.model(**{name: inputs[name] for name in inputs if name != _POOLED}, return_dict=True))
        pooler = getattr(self.model, POOLER, None)
        return logits if pooler is None else pooler.of_padded(logits, inputs.get(_POOLED, inputs["attention_mask"]))


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantizer warn of much that does not apply. The comparison of outputs is the check."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)
