"""The files in which sentence-transformers says how a model's token states become a text's vector."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from truestep.core.errors import InputError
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
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise refuse(f"makes its vectors with the modules {', '.join(kinds)}")
    pooling_file = f"{modules[1]['path']}/config.json"
    if (pooling := pretrained.read_json(pooling_file)) is None:
        raise InputError(f"{pretrained.name} names {pooling_file} in its {MODULES}, and that file cannot be had.")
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
    encoding = encoding._replace(similarity=similarity, normalize="Normalize" in kinds)
    return encoding, transformer.get("max_seq_length")


def write_encoding(encoding: Encoding, folder: Path, width: int, max_length: int | None, *, has_template: bool) -> None:
    """Under the library's older names, which its releases all read. Keys that only later ones know appear if needed."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if encoding.normalize else {})
    modes = [*list(_POOLING_KEYS)[:4], encoding.pooling]
    files = {
        MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(paths.items())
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
    for path in paths.values():
        (folder / path).mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
