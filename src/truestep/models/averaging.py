"""Mean pooling that stock transformers can load: one more block, whose constant weights average a text's tokens.

With queries and keys of zero, attention is uniform over the real tokens, and with the identity for values it returns
their mean. That is amplified until it drowns the residual, and the block's norm takes the gain out again. So every
position, and with it the first, which the stock head reads, holds the normalised mean.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import nn

from truestep.core.examples import Head
from truestep.core.messages import Note
from truestep.models.architectures import block_list, find_blocks
from truestep.models.dropout import rate_names
from truestep.models.transforms import Stage, Transform

_GAIN = 100.0  # Leaves 1% of the first token, and room for outliers in fp16.


class _Attention(NamedTuple):
    """Paths below a block."""

    query: str
    value: str
    output: str


_BERT = _Attention("attention.self.query", "attention.self.value", "attention.output.dense")
# The families that normalise after the residual, and have no position bias in their attention.
_FAMILIES = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "electra": _BERT,
    "distilbert": _Attention("attention.q_lin", "attention.v_lin", "attention.out_lin"),
}


def can_average(model: Any) -> bool:
    return model.config.model_type in _FAMILIES and not getattr(model.config, "is_decoder", False)


def averaging_block(model: Any) -> nn.Module | None:
    """Find the model's averaging block by its weights. One that other code has trained since is an ordinary one."""
    if not can_average(model):
        return None
    block, paths = find_blocks(model)[-1], _FAMILIES[model.config.model_type]
    query, value = block.get_submodule(paths.query), block.get_submodule(paths.value)
    if not (isinstance(query, nn.Linear) and isinstance(value, nn.Linear)) or query.weight.any():
        return None
    return block if torch.equal(value.weight.cpu(), torch.eye(value.in_features)) else None


def _add(model: Any) -> None:
    block = _new_block(model)
    _blocks(model).append(block)
    model.config.num_hidden_layers += 1
    _freeze(block)


AVERAGING = Transform(Stage.AVERAGING, _add)


def fit_averaging(model: Any, head: Head) -> list[Note]:
    """Freeze the averaging block that a model comes with, or remove it if the head reads each token."""
    if (block := averaging_block(model)) is None:
        return []
    _freeze(block)
    if head.pooled:
        return []
    remove_averaging(model)
    return [Note("Removing the model's averaging block, since this task reads each token.")]


def _freeze(block: nn.Module) -> None:
    block.requires_grad_(False)
    for module in block.modules():  # The head has its own dropout.
        for name in ["p"] if isinstance(module, nn.Dropout) else rate_names(module):
            setattr(module, name, 0.0)


def remove_averaging(model: Any) -> None:
    del _blocks(model)[-1]
    model.config.num_hidden_layers -= 1


def _blocks(model: Any) -> nn.ModuleList:
    return cast(nn.ModuleList, block_list(model))


def _new_block(model: Any) -> nn.Module:
    block: Any
    last, paths = _blocks(model)[-1], _FAMILIES[model.config.model_type]
    with torch.random.fork_rng([]):
        block = type(last)(model.config).train(last.training)
    for module in block.modules():
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.weight)
            nn.init.zeros_(module.bias)
    nn.init.eye_(block.get_parameter(f"{paths.value}.weight"))
    nn.init.eye_(block.get_parameter(f"{paths.output}.weight")).data.mul_(_GAIN)
    return block
