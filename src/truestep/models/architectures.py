"""What the packed path has to know of a model, found from the model itself. The start-up comparison checks it."""

from dataclasses import dataclass
from typing import Any, Literal

import transformers
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

# Below a block: the modules that treat each token alone and feed no key or value, under their usual names.
_TOKENWISE = (
    *("attention.self.query", "attention.output", "intermediate", "output"),
    *("attention.q_lin", "attention.out_lin", "ffn"),
    *("attn.Wo", "attn.c_proj", "self_attn.q_proj", "self_attn.o_proj", "mlp"),
)


@dataclass(frozen=True)
class Architecture:
    pooling: Literal["first", "last", "mean"]
    # The modules of the last block that may run on the rows read alone.
    pruned: tuple[str, ...]
    body: nn.Module  # What the head calls.
    # The module whose output is cut to the rows read: the body, unless that goes on to pool by itself.
    read_after: nn.Module
    # Whether positions count from the padding token's id + 1, and skip that token.
    positions_follow_padding: bool


def architecture_of(model: Any) -> Architecture:
    body, blocks, kind = body_of(model), find_blocks(model), type(model.config)
    said = [module.is_causal is True for block in blocks for module in block.modules() if hasattr(module, "is_causal")]
    only_generates = kind in MODEL_FOR_CAUSAL_LM_MAPPING and kind not in MODEL_FOR_MASKED_LM_MAPPING
    is_causal = any(said) if said else only_generates
    by_mean = getattr(model.config, "classifier_pooling", None) == "mean"
    in_block = dict(blocks[-1].named_modules()) if blocks else {}
    positions = (table for name, table in body.named_modules() if name.endswith("position_embeddings"))
    return Architecture(
        pooling="last" if is_causal else "mean" if by_mean else "first",
        pruned=tuple(path for path in _TOKENWISE if path in in_block),
        body=body,
        read_after=body.encoder if hasattr(body, "pooler") and hasattr(body, "encoder") else body,
        positions_follow_padding=any(getattr(table, "padding_idx", None) is not None for table in positions),
    )


def body_of(model: Any) -> Any:
    """Return the model without its head. OPT's base model is a mere shell, which its language head passes by."""
    body = model.base_model
    inner = [child for child in body.children() if child is not model.get_output_embeddings()]
    return inner[0] if len(inner) == 1 and isinstance(inner[0], transformers.PreTrainedModel) else body


def sees_only_pictures(config: Any) -> bool:
    """Tell whether it is the config of a model that classifies pictures, or could, and reads no text."""
    is_for_pictures = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    return is_for_pictures and not hasattr(config.get_text_config(), "vocab_size")


def word_table(model: Any) -> Any:
    return None if sees_only_pictures(model.config) else model.get_input_embeddings()


def text_model(model: Any) -> Any:
    """The part that text runs through: all of it, unless the model also has towers for images or sound."""
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "get_text_config") or config.get_text_config() is config or is_encoder_decoder(model):
        return model
    parts = (module for module in model.modules() if getattr(module, "config", None) is config.get_text_config())
    return next(parts, model)


def block_list(model: Any) -> nn.ModuleList | nn.Sequential | None:
    """The model's repeated layers: its list or sequence of modules with the most weights."""
    is_stock = hasattr(model, "base_model_prefix")  # Its head may be a sequence too, and the heavier one.
    modules = text_model(model).base_model.modules() if is_stock else model.modules()
    lists = [module for module in modules if isinstance(module, nn.ModuleList | nn.Sequential)]
    layers = getattr(getattr(text_model(model), "config", None), "num_hidden_layers", None)

    def rank(candidate: nn.Module) -> tuple[bool, int]:
        weights = sum(weight.numel() for weight in candidate.parameters())
        return is_stock and len(list(candidate.children())) == layers, weights

    return max(lists, key=rank, default=None)


def is_encoder_decoder(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) and hasattr(model, "generate")


def block_stacks(model: Any) -> list[list[nn.Module]]:
    """The blocks of an encoder and those of its decoder. Other models have one stack."""
    parts = [model.get_encoder(), model.get_decoder()] if is_encoder_decoder(model) else [model]
    return [list(block_list(part) or ()) for part in parts]


def find_blocks(model: Any) -> list[nn.Module]:
    return [block for stack in block_stacks(model) for block in stack]


def tower_weights(model: Any) -> list[nn.Parameter]:
    """The weights of the body that no text reaches."""
    if is_encoder_decoder(model):
        return tower_weights(model.get_encoder())
    if (text := text_model(model)) is model:
        return []
    reached = set(text.parameters())
    return [weight for weight in model.base_model.parameters() if weight not in reached]


def is_router(name: str) -> bool:
    """By a layer's name. A mixture of experts may route in fp32, whatever the rest computes in."""
    return name.endswith(".gate") or "router" in name


def is_tied(model: Any) -> bool:
    output = model.get_output_embeddings()
    return output is not None and output.weight is model.get_input_embeddings().weight
