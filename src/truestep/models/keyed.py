"""Keys a model's dropout, whether that is a module or a call of one of torch's functions, packed or padded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep.core.devices import upload
from truestep.core.patching import Wrapper, assigned
from truestep.models.call import Call, current
from truestep.models.dropout import Site, attention_columns, drop, rate_names


class KeyedDropout:
    """What has no key here draws from a generator that the engine seeds for each micro-batch."""

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], sites: Mapping[nn.Module, Site], seed: int
    ) -> None:
        self._model, self._seed, self._sites = model, seed, dict(sites)
        self._in_block = {module: f".{name}" for block in blocks for name, module in block.named_modules()}
        self._calling: set[str] = set()  # The kinds of module that were seen to call one.
        self._axes: dict[tuple[str, int], str | None] = {}  # By a site's name in its block, and its use.
        self._is_learning = False

    def learning(self) -> AbstractContextManager[None]:
        """See where a pass with all dropout on drops, and what the axes are. Its sizes must differ from each other."""
        return assigned(self, "_is_learning", True)

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        for name, module in self._model.named_modules():
            if isinstance(module, nn.Dropout):
                yield module, partial(self._of_module, module, self._sites[module])
                continue
            # A function's call is known by the module that makes it, and by its turn there.
            kind = self._sites[module].name_in_block if module in self._sites else self._in_block.get(module, name)
            if self._is_learning or kind in self._calling:
                site = self._sites.get(module) or Site(self._seed, name, kind)
                yield module, partial(self._in_scope, module, site, rate_names(module))

    def _of_module(self, module: nn.Dropout, site: Site, stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        if (call := current.call) is None:
            return stock(values)
        return self._drop(call, site, values, module.p) if module.training and module.p else values

    def _in_scope(
        self, scope: nn.Module, site: Site, names: list[str], stock: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_off = names and not any(getattr(scope, name) for name in names)
        if current.call is None or not scope.training or is_off:
            return stock(*args, **kwargs)
        with DropoutFunctions(partial(self._of_function, site)):
            return stock(*args, **kwargs)

    def _of_function(self, site: Site, values: Tensor, rate: float) -> Tensor:
        assert current.call is not None
        if rate:
            self._calling.add(site.name_in_block)
            return self._drop(current.call, site, values, rate)
        site.count_use(current.call.uses)  # Each call keeps its turn when another's rate is 0.
        return values

    def _drop(self, call: Call, site: Site, values: Tensor, rate: float) -> Tensor:
        use, keys = site.count_use(call.uses), call.inputs.keys
        if not hasattr(call.inputs, "layout"):  # A pack, whose every tensor has a row for each token.
            keys = keys.index_select(0, call.inputs.read) if call.on_rows_read else keys
            return drop(values, rate, keys, site.columns(values, use))
        if self._is_learning:
            self._axes[site.name_in_block, use] = _axes_of(tuple(values.shape), *keys.shape)
        if (axes := self._axes.get((site.name_in_block, use))) is None:
            return torch.dropout(values, rate, True)
        if axes == "attention":
            (key, *part), length = site.key.tolist(), values.shape[-1]
            heads = values.shape[:-2].numel() // len(keys)
            columns = attention_columns((key + use - 1, *part), heads, length, values.device)
            return drop(values, rate, keys[:, None, :, None], columns)
        if axes == "shared":
            keys = upload(call.inputs.layout.shared_keys(values.shape[:-1].numel()), values.device)
        rows = keys[:, :1] if axes == "sequences" else keys.reshape(-1, 1)
        return drop(values, rate, rows, site.columns(values, use))


class DropoutFunctions(TorchFunctionMode):
    """Sends torch's dropout to `drop`, also that within its fused attention."""

    def __init__(self, drop: Callable[[Tensor, float], Tensor]) -> None:
        super().__init__()
        self.drop = drop

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: Any = {F.dropout: self._dropout, F.scaled_dot_product_attention: self._attention}.get(func, func)
        return own(*args, **kwargs or {})

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return self.drop(input, p if training else 0.0)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if not dropout_p:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, **options)
        key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], dim=1) for one in (key, value))
        scores = (query * (options.get("scale") or query.shape[-1] ** -0.5)) @ key.transpose(-1, -2)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None:
            lowest = torch.finfo(scores.dtype).min
            scores = scores.masked_fill(~attn_mask, lowest) if attn_mask.dtype == torch.bool else scores + attn_mask
        return self.drop(scores.softmax(-1), dropout_p).to(value.dtype) @ value


def _axes_of(shape: tuple[int, ...], sequences: int, length: int) -> str | None:
    leading = shape[:-1]
    if shape[-2:] == (length, length) and (shape[0] == sequences or (len(shape) == 3 and shape[0] % sequences == 0)):
        return "attention"
    if leading in ((sequences, length), (sequences * length,)):
        return "tokens"
    if leading in ((sequences,), (sequences, 1)):
        return "sequences"
    return "shared" if not any(size % length == 0 or size == sequences for size in shape) else None
