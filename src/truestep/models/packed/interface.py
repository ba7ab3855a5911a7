"""Our attention, as transformers' `AttentionInterface` calls it.

Without a pack it hands over to the stock one, unless the model has been given a window that the stock one lacks.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from truestep.models.call import current
from truestep.models.packed.attention import attend
from truestep.models.packed.band import Pattern
from truestep.models.packed.grouped import attend_both_ways, grouped_attention
from truestep.models.packed.pack import Pack
from truestep.models.packed.prefixes import attend_singly, attends_singly

# In the config of a model with such a window: its size, and whether the first token is exempt.
WINDOW, GLOBAL_FIRST = "truestep_window", "truestep_global_first"

_HONOURED = ("dropout", "scaling", "is_causal", "sliding_window", "softcap", "s_aux")
# Models pass on whatever they were called with, and these say nothing about attention.
_PASSED_THROUGH = (
    "position_ids",
    "token_type_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "output_router_logits",
    "logits_to_keep",
    "tokenizer",
)
_ABOUT_OUTPUTS = ("output_", "labels", "num_items_in_batch")  # Only callers other than a runner give these.


def implementation_for(model: Any) -> str:
    is_eager = model.config._attn_implementation in ("eager", "truestep_eager") or not model._supports_sdpa
    return "truestep_eager" if is_eager else "truestep_sdpa"


def _current_pack() -> Pack | None:
    """A model with our window comes here on the padded path too."""
    call = current.call
    return call.inputs if call is not None and isinstance(call.inputs, Pack) else None


def _attention(
    stock: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if (pack := _current_pack()) is not None:
        _refuse_others({"a mask of its own": attention_mask} | options)
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        output = _attend_packed(module, query, key, value, pack, options)
        if pack.pictures and pack.pictures.spans:
            rate, scale = _rate_and_scale(query, options)
            site = module.keyed_dropout_site.key if rate > 0 else None
            how = pack.keys, site, _pattern(module, options), scale, rate
            rows = [attend_both_ways(query, key, value, queries, seen, *how) for queries, seen in pack.pictures.spans]
            output = output.index_copy(0, torch.cat([span.queries for span in pack.pictures.spans]), torch.cat(rows))
        return output[None], None
    if attention_mask is not None and attention_mask.ndim == 2:
        return _attend_unpadded(module, query, key, value, attention_mask, options), None
    is_one_step = query.shape[2] == 1 and (attention_mask is None or attention_mask.shape[1] == 1)
    if stock == "sdpa" and is_one_step and not module.training and options.get("position_bias") is None:
        # The heads that share keys become that many queries, so that the cache is not repeated for each.
        queries = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
        output = F.scaled_dot_product_attention(queries, key, value, attention_mask, scale=options.get("scaling"))
        return output.reshape(len(query), 1, query.shape[1], -1), None
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    forward = eager if stock == "eager" and eager else sdpa_attention_forward
    return forward(module, query, key, value, attention_mask, **options)


def _attend_packed(
    module: Any, query: Tensor, key: Tensor, value: Tensor, pack: Pack, options: dict[str, Any]
) -> Tensor:
    (rate, scale), pattern, sinks = _rate_and_scale(query, options), _pattern(module, options), options.get("s_aux")
    if (prefixes := pack.prefixes) is None:
        site = module.keyed_dropout_site.key if rate > 0 else None
        return attend(query, key, value, sinks, pack, site, pattern, scale, rate)
    is_plain = pattern == Pattern(causal=True, window=None) and sinks is None and not torch.compiler.is_compiling()
    if is_plain and attends_singly(prefixes, query.device):
        return attend_singly(query, key, value, prefixes, pack.host_boundaries, scale)
    query, key, value = (tensor.index_select(0, prefixes.sources) for tensor in (query, key, value))
    return attend(query, key, value, sinks, pack, None, pattern, scale, rate).index_select(0, prefixes.places)


def _attend_unpadded(
    module: Any, query: Tensor, key: Tensor, value: Tensor, real: Tensor, options: dict[str, Any]
) -> Tensor:
    """A padded batch, as a pack of its `real` tokens. The padding's outputs are zeros."""
    _refuse_others({name: option for name, option in options.items() if not name.startswith(_ABOUT_OUTPUTS)})
    boundaries = F.pad(real.sum(1).cumsum(0), (1, 0)).unique().cpu()
    query, key, value = (tensor.transpose(1, 2)[real].to(value.dtype) for tensor in (query, key, value))
    rate, scale = _rate_and_scale(query, options)
    sinks, pattern, no_keys = options.get("s_aux"), _pattern(module, options), torch.empty(0)
    output = grouped_attention(query, key, value, sinks, boundaries, no_keys, None, pattern, scale, rate)
    return output.new_zeros(*real.shape, *output.shape[1:]).index_put((real,), output)


def _refuse_others(options: dict[str, Any]) -> None:
    for name, option in options.items():
        if option is not None and option is not False and name not in _HONOURED + _PASSED_THROUGH:
            raise NotImplementedError(f"its attention takes {name}")


def _rate_and_scale(query: Tensor, options: dict[str, Any]) -> tuple[float, float]:
    return options.get("dropout", 0.0), options.get("scaling") or query.shape[-1] ** -0.5


def _pattern(module: Any, options: dict[str, Any]) -> Pattern:
    is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    own = options["sliding_window"] if "sliding_window" in options else _masked_window(module)
    pattern = Pattern(bool(is_causal), own, options.get("softcap"))
    if (window := getattr(getattr(module, "config", None), WINDOW, None)) is None:
        return pattern
    if pattern.window is not None:  # A layer that had a window has no global token, and never sees more than it did.
        return replace(pattern, window=min(pattern.window, window))
    return replace(pattern, window=window, global_first=getattr(module.config, GLOBAL_FIRST))


def _masked_window(module: Any) -> int | None:
    """Find the window of a layer that leaves it to the mask, as Qwen2-MoE's do."""
    types = getattr(getattr(module, "config", None), "layer_types", None)
    is_sliding = types and getattr(module, "layer_idx", None) is not None and "sliding" in types[module.layer_idx]
    return module.config.sliding_window if is_sliding else None


def _mask(stock: str, *args: Any, **options: Any) -> Tensor | None:
    if _current_pack() is not None:
        return None
    if (window := getattr(options.get("config"), WINDOW, None)) is not None:
        if _is_plain(options):  # A mask of two dimensions tells `_attention` to apply the window.
            shape, padding = (options["batch_size"], options["kv_length"]), options["attention_mask"]
            return torch.ones(shape, dtype=torch.bool, device=options["device"]) if padding is None else padding
        global_first = getattr(options["config"], GLOBAL_FIRST) and options.get("local_size") is None
        options["mask_function"] = masking_utils.and_masks(options["mask_function"], _within(window, global_first))
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if options.get("q_length") == 1:  # To see whether there is padding, the host would wait at each token.
        options["allow_is_causal_skip"] = False
    return AttentionMaskInterface()[stock](*args, **options)


def _is_plain(options: dict[str, Any]) -> bool:
    """Whether whole sequences attend to themselves: there is no cache to read, no further rule, and no graph traced."""
    plain = masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function
    if torch.compiler.is_compiling() or options["mask_function"] not in plain:
        return False
    return options["q_length"] == options["kv_length"] and not options["q_offset"]


def _within(window: int, global_first: bool) -> Callable[..., Tensor]:
    def visible(_sequence: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        near = (query - key).abs() < window
        return near | (query == 0) | (key == 0) if global_first else near

    return visible


for _stock in ("eager", "sdpa"):
    AttentionInterface.register(f"truestep_{_stock}", partial(_attention, _stock))
    AttentionMaskInterface.register(f"truestep_{_stock}", partial(_mask, _stock))
