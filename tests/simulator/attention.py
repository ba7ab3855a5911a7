"""The fused attention kernels, by their contracts: plain formulas, one sequence at a time."""

from contextlib import contextmanager
from functools import partial

import torch

from simulator import costs
from simulator.device import gpu, on_host, tensors_in

aten = torch.ops.aten


def plain(query, key, value, boundaries, scale, causal, window=None, **more):
    """Attend within each sequence, in fp32. Tensors are [tokens, heads, width].

    `more` may have `softcap`, `global_first`, `sinks`, and for keyed dropout `rate`, `keys` and `columns`.
    """
    key, value = (tensor.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    lengths = [*boundaries.diff().tolist(), len(query) - int(boundaries[-1])]
    outputs = []
    for start, q, k, v in zip(boundaries[:-1], *(one.split(lengths) for one in (query, key, value)), strict=False):
        scores = torch.einsum("qhd,khd->hqk", q.float() * scale, k)
        if cap := more.get("softcap"):
            scores = (scores / cap).tanh() * cap
        places = torch.arange(len(q))
        distance = places[:, None] - places
        hidden = distance.abs() >= (window or len(q))
        if more.get("global_first"):
            hidden &= (places[:, None] > 0) & (places > 0)
        scores = scores + torch.where(hidden | (distance < 0) & causal, -torch.inf, 0)
        if (sinks := more.get("sinks")) is None:
            weights = scores.softmax(-1)
        else:
            weights = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)[..., :-1]
        if rate := more.get("rate"):
            products = more["keys"][start : start + len(q)] * more["columns"][:, :, : len(q)]
            weights = weights * (products.double() / 2**32 + 0.5 >= rate) / (1 - rate)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
    # Past the last boundary, a kernel leaves its output as it found it.
    outputs.append(value.new_full((lengths[-1], *value.shape[1:]), torch.nan))
    return torch.cat(outputs).to(query.dtype)


@contextmanager
def _autograd():
    """Turn autograd on inside an operator, and hide it from gradient checkpointing."""
    excluded, keys = torch._C._SetExcludeDispatchKeyGuard, torch.DispatchKey
    with (
        excluded(keys.AutogradFunctionality, False),
        excluded(keys.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
    ):
        yield


def _launch(name, attend, inputs, options, errors, cost):
    """Launch `attend(*inputs, **options)`, or with `errors` its backward pass."""
    query, _, value = inputs[:3]
    assert query.dtype == inputs[1].dtype == value.dtype, "query, key and value must have one type"

    def kernel(inputs, options, errors):
        if inputs[0].is_meta and errors is None:
            return inputs[0].new_empty(*query.shape[:-1], value.shape[-1])
        if inputs[0].is_meta:
            return [torch.empty_like(tensor) for tensor in inputs]
        if errors is None:
            return attend(*inputs, **options).contiguous()
        with _autograd():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            return list(torch.autograd.grad(attend(*leaves, **options), leaves, errors))

    shapes = inputs[0].shape, inputs[2].shape
    query, value = (torch.empty(shape, device="meta") for shape in shapes)  # So that a graph holds no tensor.
    moved, backward = tensors_in([inputs, errors]), errors is not None
    name += "_backward" * backward
    return gpu.launch(name, kernel, (inputs, options, errors), lambda made: cost(moved + made, backward=backward))


def variable_length(name, inputs, longest, errors=None, **options):
    """`inputs` are the query, the key, the value and perhaps the sinks. `options` are those of `plain`."""
    query, boundaries = inputs[0], options["boundaries"]
    assert query.dtype != torch.float32 and boundaries.dtype == torch.int32
    assert all(tensor.stride(-1) == 1 for tensor in inputs), "the last axis must be contiguous"
    scores = float(on_host(boundaries).diff().double().square().sum())

    def attend(query, key, value, sinks=None, **options):
        assert options["boundaries"].diff().max() <= longest, "a sequence is longer than the kernel was told"
        return plain(query, key, value, sinks=sinks, **options)

    sizes = {"heads": query.shape[1], "width": query.shape[2], "scores": scores, "causal": options["causal"]}
    return _launch(name, attend, inputs, options, errors, partial(costs.of_attention, **sizes))


def _flash(
    inputs, errors, boundaries, longest, rate, causal, scale=None, window_size_left=None, window_size_right=None
):
    width = inputs[0].shape[-1]
    assert width == inputs[2].shape[-1] <= 256 and width % 8 == 0, "flash attention takes no such heads"
    assert not rate, "flash attention's own dropout depends on the split, and is not simulated"
    assert window_size_right == (0 if causal and window_size_left is not None else window_size_left)
    window = None if window_size_left is None else window_size_left + 1
    options = {"boundaries": boundaries, "scale": scale or width**-0.5, "causal": causal, "window": window}
    return variable_length("flash_attention", inputs, longest, errors, **options)


def _flash_forward(query, key, value, boundaries, _, longest, __, rate, causal, ___, **options):
    output = _flash([query, key, value], None, boundaries, longest, rate, causal, **options)
    logsumexp, state = query.new_empty(query.shape[1::-1], dtype=torch.float32), query.new_empty(2, dtype=torch.uint64)
    return output, logsumexp, state, query.new_empty(0), query.new_empty(0)


def _flash_backward(errors, query, key, value, _, __, boundaries, ___, longest, ____, rate, causal, *state, **options):
    return tuple(_flash([query, key, value], errors, boundaries, longest, rate, causal, **options))


def choose_kernel(query, key, value, mask=None, rate=0.0, causal=False, *, scale=None, enable_gqa=False):
    """`scaled_dot_product_attention`, as stock models call it. Its dropout is charged for, but drawn unfused."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    if not gpu.shapes_only:
        math = aten._scaled_dot_product_attention_math
        return math(query, key, value, mask, rate, causal, scale=scale, enable_gqa=enable_gqa)[0]
    return _PaddedShapes.apply(query, key, value, causal)


class _PaddedShapes(torch.autograd.Function):
    """The cost and the memory of a fused kernel on [sequences, heads, length, width]."""

    @staticmethod
    def forward(ctx, query, key, value, causal):
        sequences, heads, length, width = query.shape
        scores = sequences * length * key.shape[2]
        ctx.cost = partial(costs.of_attention, heads=heads, width=width, scores=scores, causal=causal)
        inputs = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        output = _launch("padded_attention", None, inputs, {}, None, ctx.cost).transpose(1, 2)
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx, errors):
        return *_launch("padded_attention", None, list(ctx.saved_tensors[:3]), {}, errors, ctx.cost), None


OPERATORS = {"_flash_attention_forward": _flash_forward, "_flash_attention_backward": _flash_backward}
