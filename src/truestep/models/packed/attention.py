"""Attention within each sequence of a pack, as one operator: compilers and graphs see none of its host code.

It is a fused kernel where the device has one, and else runs the sequences in batches.
"""

from typing import Any

import torch
from torch import Tensor

from truestep.models.dropout import attention_columns
from truestep.models.packed.band import Pattern
from truestep.models.packed.fused import Dropout, Sequences, kernel_for
from truestep.models.packed.grouped import grouped_attention, padded_attention
from truestep.models.packed.pack import Pack

_SHORT = 128  # On a GPU, sequences up to this length run as one padded batch, unless that is mostly padding.
_FEW_SLOTS = 2**14


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    pack: Pack,
    site: Tensor | None,
    pattern: Pattern,
    scale: float,
    rate: float,
) -> Tensor:
    """Tensors are [tokens, heads, width]. `site` is this layer's dropout key, on the host, if the rate is above 0."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # Rotary embeddings may leave them fp32 under autocast.
    places = pack.boundaries, pack.host_boundaries, pack.keys, site, pack.longest
    options = pattern.causal, pattern.window, pattern.softcap, pattern.global_first, scale, rate
    if torch.compiler.is_compiling() or kernel_for(query, value, sinks, pattern, scale, rate):
        return _attention(query, key, value, sinks, *places, *options)[0]
    # As an operator, this would be computed again in the backward pass.
    return _Layer(*places, *options).unfused(query, key, value, sinks)


class _Layer:
    """The operator's arguments, but for those that have gradients."""

    def __init__(
        self,
        boundaries: Tensor,
        host_boundaries: Tensor,
        keys: Tensor,
        site: Tensor | None,
        longest: Tensor,
        *options: Any,
    ) -> None:
        self.sequences = Sequences(boundaries, int(longest))
        self.host_boundaries, self.keys, self.site = host_boundaries, keys, site
        self.pattern, (self.scale, self.rate) = Pattern(*options[:4]), options[4:]

    def for_kernel(self, query: Tensor) -> tuple[Sequences, Pattern, float, Dropout | None]:
        dropout = None
        if self.site is not None:
            columns = attention_columns(self.site.tolist(), query.shape[1], self.sequences.longest, query.device)
            dropout = Dropout(self.rate, self.keys, columns)
        return self.sequences, self.pattern, self.scale, dropout

    def unfused(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        (boundaries, longest), rest = self.sequences, (self.keys, self.site, self.pattern, self.scale, self.rate)
        if query.is_cuda and longest <= _SHORT and len(boundaries) * longest <= max(_FEW_SLOTS, 4 * len(query)):
            return padded_attention(query, key, value, sinks, boundaries, longest, *rest)
        if query.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"without a fused attention kernel, a graph takes sequences of up to {_SHORT} tokens")
        return grouped_attention(query, key, value, sinks, self.host_boundaries, *rest)


_TENSORS = 9  # The operator's leading arguments.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, "
    "Tensor boundaries, Tensor host_boundaries, Tensor keys, Tensor? site, Tensor longest, "
    "bool causal, SymInt? window, float? softcap, bool global_first, float scale, float rate"
)


@torch.library.custom_op("truestep::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def _attention(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """Return the output, and each head's log-sum-exp for each token if a kernel needs that for its backward pass."""
    layer = _Layer(*rest)
    if kernel := kernel_for(query, value, sinks, layer.pattern, layer.scale, layer.rate):
        output, logsumexp = kernel.forward(query, key, value, sinks, *layer.for_kernel(query))
        return output.contiguous(), logsumexp
    return layer.unfused(query, key, value, sinks).contiguous(), _logsumexp_like(query)


@torch.library.custom_op(
    "truestep::attention_backward",
    mutates_args=(),
    schema=f"(Tensor errors, Tensor output, Tensor logsumexp, {_ARGUMENTS}) -> Tensor[]",
)
def _attention_backward(errors: Tensor, output: Tensor, logsumexp: Tensor, *arguments: Any) -> list[Tensor]:
    (query, key, value, sinks), layer = arguments[:4], _Layer(*arguments[4:])
    if kernel := kernel_for(query, value, sinks, layer.pattern, layer.scale, layer.rate):
        gradients = kernel.backward(errors, output, logsumexp, query, key, value, sinks, *layer.for_kernel(query))
    else:
        # Autograd is off inside an operator.
        with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in arguments[:4] if tensor is not None]
            gradients = list(torch.autograd.grad(layer.unfused(*inputs), inputs, errors))
    return [gradient.contiguous() for gradient in gradients]


def _logsumexp_like(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:2], value.shape[2]), _logsumexp_like(query)


@_attention_backward.register_fake
def _(errors: Tensor, output: Tensor, logsumexp: Tensor, *inputs: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:4] if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, errors: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    gradients = _attention_backward(errors, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (_TENSORS - len(gradients) + len(ctx.options))


_attention.register_autograd(_backward, setup_context=_save)
