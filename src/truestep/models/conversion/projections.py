"""Where a block's attention projections are, and whether their heads can be shared."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.patching import assigned
from truestep.lowrank.heads import Freedom, random_change
from truestep.models.architectures import find_blocks, text_model
from truestep.models.averaging import averaging_block
from truestep.models.conversion.trial import agree, built_from, outputs_of


class Projections(NamedTuple):
    """Paths below a block."""

    query: str
    key: str
    value: str
    output: str

    @property
    def attention(self) -> str:
        return self.key.rpartition(".")[0]


_LAYOUTS = (
    Projections("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    Projections("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    Projections("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"),
)
_TAKES = "BERT, RoBERTa, ELECTRA, DistilBERT, Llama, Mistral, Qwen, Gemma and their kin"


def find_projections(model: Any) -> Projections:
    blocks = [dict(block.named_modules()) for block in find_blocks(model)]
    for layout in _LAYOUTS if blocks and text_model(model) is model else ():
        if all(path in block for block in blocks for path in layout):
            return layout
    raise _unfit(model, "is not a text model with a layer each for the queries, keys and values of every block")


def has_stock_option(model: Any) -> bool:
    return hasattr(type(model.config), "num_key_value_heads")


def stock_heads(model: Any) -> int:
    """The key-value heads that the stock class builds."""
    return getattr(model.config, "num_key_value_heads" if has_stock_option(model) else "num_attention_heads", 0)


def sharing_blocks(model: Any) -> list[nn.Module]:
    """The block that averages a text needs all of its values."""
    averaging = averaging_block(model)
    return [block for block in find_blocks(model) if block is not averaging]


def key_freedom(model: Any, count: int) -> Freedom:
    """The changes of basis that the model's keys allow. Refuses a model that cannot have `count` key-value heads."""
    paths, own, blocks = find_projections(model), stock_heads(model), sharing_blocks(model)
    if own % count:
        choices = ", ".join(str(divisor) for divisor in range(1, own + 1) if own % divisor == 0)
        raise InputError(f"--kv-heads {count} does not divide the model's {own} key-value heads. Try one of {choices}.")
    run = partial(outputs_of, model, [block.get_submodule(paths.output) for block in blocks])
    is_plain = all(type(block.get_submodule(path)) is nn.Linear for block in blocks for path in paths)
    if not (is_plain and _runs_narrower(model, paths, count, run)):
        raise _unfit(model, "cannot run with fewer key-value heads")
    expected = run()
    for freedom in get_args(Freedom):
        if agree(run(hook for block in blocks for hook in _changing_basis(model, block, paths, freedom)), expected):
            return freedom
    raise _unfit(model, "has heads that cannot change their order and basis")


def _runs_narrower(model: Any, paths: Projections, count: int, run: Any) -> bool:
    if has_stock_option(model):
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        narrower = built_from(model, {"num_key_value_heads": count}).named_parameters()
        changed = {name.rpartition(".")[0] for name, weight in narrower if weight.shape != shapes.get(name)}
        return bool(changed) and all(name.endswith((paths.key, paths.value)) for name in changed)

    own = stock_heads(model)

    def first_heads(copies: int) -> Iterator[AbstractContextManager[Any]]:
        def keep(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return output.unflatten(-1, (own, -1))[..., :count, :].repeat_interleave(copies, -2).flatten(-2)

        for block in sharing_blocks(model):
            yield assigned(block.get_submodule(paths.attention), "num_key_value_groups", own // count // copies)
            yield from (block.get_submodule(path).register_forward_hook(keep) for path in (paths.key, paths.value))

    return model.config._attn_implementation == "sdpa" and agree(run(first_heads(1)), run(first_heads(own // count)))


def _changing_basis(model: Any, block: Any, paths: Projections, freedom: Freedom) -> list[AbstractContextManager[Any]]:
    """Hooks that reverse the order of the heads and change their bases, and undo both where attention is read."""
    query, key, value, output = map(block.get_submodule, paths)
    own = stock_heads(model)
    of_keys, of_values = (
        random_change(allowed, own, layer.out_features // own).to(layer.weight)
        for allowed, layer in ((freedom, key), ("any", value))
    )

    def changed(change: Tensor, rows: Tensor) -> Tensor:
        by_head = rows.unflatten(-1, (own, -1, change.shape[-1])).flip(-3)
        return (by_head @ change).flatten(-3)

    return [
        query.register_forward_hook(lambda _, __, rows: changed(torch.linalg.inv(of_keys).mT, rows)),
        key.register_forward_hook(lambda _, __, rows: changed(of_keys, rows)),
        value.register_forward_hook(lambda _, __, rows: changed(of_values, rows)),
        output.register_forward_pre_hook(lambda _, inputs: changed(torch.linalg.inv(of_values).flip(0), *inputs)),
    ]


def _unfit(model: Any, reason: str) -> InputError:
    return InputError(
        f"--kv-heads: this {model.config.model_type} model {reason}. It converts {_TAKES}. "
        "For this model, try --attention-window or --keep."
    )
