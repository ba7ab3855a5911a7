"""What changes in a model while it samples: fp32 logits, and less work for each token."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from truestep.core.patching import assigned, wrapped
from truestep.models.architectures import text_model
from truestep.models.packed.adapters import is_plain_adapter, with_adapter
from truestep.models.packed.interface import implementation_for
from truestep.models.vocabulary import fp32_logits


@contextmanager
def sampling(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(without_routing(model))
        if (head := model.get_output_embeddings()) is not None:  # An ONNX graph has nothing to change.
            config, modules = model.config.get_text_config(), list(model.modules())
            if config._attn_implementation == "sdpa" and text_model(model)._can_set_attn_implementation():
                stack.enter_context(assigned(config, "_attn_implementation_internal", implementation_for(model)))
            adapters = ((one, partial(_adapted, one)) for one in modules if is_plain_adapter(one))
            stack.enter_context(wrapped([(head, partial(_in_fp32, head)), *adapters]))
            # Where single rows train, peft would copy the whole table for each token.
            tables = ((one, partial(_once, [])) for one in modules if hasattr(type(one), "get_merged_weights"))
            stack.enter_context(wrapped(tables, method="get_merged_weights"))
        yield


def without_routing(model: Any) -> AbstractContextManager[Any]:
    """Turn off a mixture's balance loss, which fails on the one token that a step of generation has."""
    config = model.config.get_text_config()
    return assigned(config, "output_router_logits", False) if hasattr(config, "output_router_logits") else nullcontext()


def _adapted(layer: Any, stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    return with_adapter(layer, values)


def _in_fp32(head: Any, stock: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    if type(layer := getattr(head, "original_module", head)) is not nn.Linear:
        return stock(hidden)
    return fp32_logits(hidden.flatten(0, -2), head.weight, layer.bias).unflatten(0, hidden.shape[:-1])


def _once(kept: list[Tensor], stock: Callable[..., Tensor], *args: Any) -> Tensor:
    kept[:] = kept or [stock(*args)]
    return kept[0]
