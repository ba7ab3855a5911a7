"""The files in which sentence-transformers says how a model's token states become a text's vector."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.tasks.hints import Pretrained

MODULES = "modules.json"
_TRANSFORMER = "sentence_bert_config.json"
_MODEL = "config_sentence_transformers.json"
# The first four are the keys that every release of the library reads.
_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PLAIN_TEXT = {
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_UNFOLLOWED = ("query_length", "document_length", "query_expansion", "processing_kwargs", "truncate_dim")


class Encoding(NamedTuple):
    """The defaults are for a model without such files."""

    pooling: str = "mean"
    prompts: dict[str, str] = {}  # noqa: RUF012 (never changed)
    default_prompt_name: str | None = None
    include_prompt: bool = True  # In the pooling.
    lower_case: bool = False
    similarity: str = "cosine"  # Or dot, euclidean or manhattan.
    normalize: bool = True  # Whether the model's vectors have unit length.
    dense: Sequence[tuple[int, int, bool, str]] = ()  # Each layer's inputs, outputs, bias and activation.

    @classmethod
    def of(cls, schema: Schema) -> "Encoding":
        return cls(**schema.options.get("encoding", {}))

    def as_options(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "dense" or value}

    @property
    def temperature(self) -> float:
        """The usual one. Cosines lie within 1, and so need a low one."""
        return 0.05 if self.similarity == "cosine" else 1.0

    def prompt(self, role: str | None) -> str:
        """For a query or a document, as `encode_query` and `encode_document` choose it. Else as `encode` does."""
        return self.prompts.get(role or self.default_prompt_name or "") or ""


def has_pooling(pretrained: Pretrained) -> bool:
    """Whether the model makes one vector of a text. A cross-encoder may have these files too."""
    return "Pooling" in _kinds(pretrained.read_json(MODULES) or [])


def _kinds(modules: list[dict[str, Any]]) -> list[str]:
    """The library's own classes by their bare names, and any other in full."""
    names = (str(module.get("type") if isinstance(module, dict) else module) for module in modules)
    return [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in names]


def read_encoding(pretrained: Pretrained) -> tuple[Encoding, int | None] | None:
    """With the length that the model reads. None if it has no such files."""
    if (modules := pretrained.read_json(MODULES, matters=True)) is None:
        return None
    try:
        return _read(pretrained, modules)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{pretrained.name}: its files for sentence-transformers are damaged ({error!r}).") from error


def _read(pretrained: Pretrained, modules: list[dict[str, Any]]) -> tuple[Encoding, int | None]:
    def refuse(what: str) -> InputError:
        return InputError(f"{pretrained.name} {what}, which truestep cannot follow. Choose another model.")

    kinds = _kinds(modules)
    if not re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", " ".join(kinds)):
        raise refuse(f"makes its vectors with the modules {', '.join(kinds)}")
    pooling, *layers = (_config_in(pretrained, path) for path in (modules[1]["path"], *dense_paths(pretrained)))
    dense = []
    for layer in layers:
        activation = layer.get("activation_function", "torch.nn.Tanh")
        ends = {layer.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
        if layer.get("use_residual") or ends != {"sentence_embedding"}:
            raise refuse("has a Dense module that does more than map one vector to another")
        if not activation.startswith("torch.nn.") or (name := activation.rpartition(".")[2]) not in _ACTIVATIONS:
            raise refuse(f"has a Dense module with {activation}")
        dense.append((layer["in_features"], layer["out_features"], layer.get("bias", True), name))
    transformer, model = (pretrained.read_json(name, matters=True) or {} for name in (_TRANSFORMER, _MODEL))
    if unfollowed := [key for key in _UNFOLLOWED if transformer.get(key) or model.get(key)]:
        raise refuse(f"sets {unfollowed[0]}")
    if "message" in transformer.get("modality_config", ()):
        raise refuse("reads its texts through a chat template")
    modes = pooling.get("pooling_mode") or [mode for mode, key in _POOLING_KEYS.items() if pooling.get(key)] or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLING_KEYS:
        raise refuse(f"pools by {mode}")
    prompts = dict(model.get("prompts") or {})
    if "document" not in prompts and (older := prompts.get("passage") or prompts.get("corpus")):
        prompts["document"] = older
    if (similarity := (model.get("similarity_fn_name") or "cosine").removesuffix("_product")) not in _SIMILARITIES:
        raise refuse(f"compares its vectors by {similarity}")
    encoding = Encoding(mode, prompts, model.get("default_prompt_name"), pooling.get("include_prompt", True))
    encoding = encoding._replace(lower_case=transformer.get("do_lower_case", False))
    encoding = encoding._replace(similarity=similarity, normalize="Normalize" in kinds, dense=dense)
    return encoding, transformer.get("max_seq_length")


def dense_paths(pretrained: Pretrained) -> list[str]:
    modules = pretrained.read_json(MODULES) or []
    return [module["path"] for module, kind in zip(modules, _kinds(modules), strict=True) if kind == "Dense"]


def _config_in(pretrained: Pretrained, path: str) -> Any:
    if (config := pretrained.read_json(file := f"{path}/config.json")) is None:
        raise InputError(f"{pretrained.name} names {file} in its {MODULES}, and that file cannot be had.")
    return config


def write_encoding(
    encoding: Encoding, folder: Path, width: int, max_length: int | None, *, has_template: bool
) -> list[Path]:
    """Write the files under the library's older names, which it always reads. Return the dense layers' folders."""
    kinds = ["Transformer", "Pooling", *["Dense"] * len(encoding.dense), *["Normalize"] * encoding.normalize]
    paths = [f"{index}_{kind}" * (index > 0) for index, kind in enumerate(kinds)]
    modes = [*list(_POOLING_KEYS)[:4], encoding.pooling]
    files = {
        MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
        ],
        # Unless told, the library would put each text through the tokenizer's chat template.
        _TRANSFORMER: {"max_seq_length": max_length, "do_lower_case": encoding.lower_case}
        | (_PLAIN_TEXT if has_template else {}),
        _MODEL: {
            "prompts": encoding.prompts,
            "default_prompt_name": encoding.default_prompt_name,
            "similarity_fn_name": encoding.similarity,
        },
        "1_Pooling/config.json": {"word_embedding_dimension": width}
        | {_POOLING_KEYS[mode]: mode == encoding.pooling for mode in modes}
        | ({} if encoding.include_prompt else {"include_prompt": False}),
    }
    for path, (inputs, outputs, bias, activation) in zip(paths[2:], encoding.dense, strict=False):
        layer = {"in_features": inputs, "out_features": outputs, "bias": bias}
        files[f"{path}/config.json"] = layer | {"activation_function": f"torch.nn.{activation}"}
    for path in paths:
        (folder / path).mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    return [folder / path for path in paths[2 : 2 + len(encoding.dense)]]
