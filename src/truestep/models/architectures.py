"""What the packed path has to know about an architecture. To add one, add a row; the start-up comparison checks it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

Pooling = Literal["first", "last", "mean"]


@dataclass(frozen=True)
class Architecture:
    """Paths are below the base model, and `pruned` ones below a block."""

    blocks: str
    # Modules that treat each token alone and feed no key or value: in the last block they run on the rows read only.
    pruned: tuple[str, ...]
    pooling: Pooling = "first"
    # The module whose output is cut to the rows read, where the base model goes on to pool by itself.
    read_after: str = ""
    # Whether positions count from the padding token's id + 1, and skip that token.
    positions_follow_padding: bool = False

    def pooling_of(self, config: Any) -> Pooling:
        return "mean" if getattr(config, "classifier_pooling", None) == "mean" else self.pooling


_BERT = Architecture(
    "encoder.layer", ("attention.self.query", "attention.output", "intermediate", "output"), read_after="encoder"
)
_ROBERTA = replace(_BERT, positions_follow_padding=True)
_LLAMA = Architecture("layers", ("self_attn.q_proj", "self_attn.o_proj", "mlp"), pooling="last")

ARCHITECTURES = {
    "bert": _BERT,
    "distilbert": Architecture("transformer.layer", ("attention.q_lin", "attention.out_lin", "ffn")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "electra": _BERT,
    "modernbert": Architecture("layers", ("attn.Wo", "mlp")),
    "gpt2": Architecture("h", ("attn.c_proj", "mlp"), pooling="last"),
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
}


def architecture_of(model: Any) -> Architecture | None:
    return ARCHITECTURES.get(getattr(getattr(model, "config", None), "model_type", ""))


def find_blocks(model: Any) -> list[nn.Module]:
    """The model's repeated layers: by the table, else its list or sequence of modules with the most weights."""
    if (architecture := architecture_of(model)) and hasattr(model, "base_model_prefix"):
        stock = model.get_base_model() if hasattr(model, "get_base_model") else model
        return list(stock.base_model.get_submodule(architecture.blocks))
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    return list(max(lists, key=lambda module: sum(weight.numel() for weight in module.parameters()), default=[]))
