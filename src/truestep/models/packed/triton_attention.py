"""Variable-length attention in Triton, with keyed dropout, a soft cap, sinks, windows and a global first token.

The method is FlashAttention-2's (Dao, 2023): a tile of queries walks through its keys with a running softmax, and the
backward pass computes the scores again. Each gradient has one program that writes it, so the result is repeatable.
"""

from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from truestep.models.dropout import threshold_for
from truestep.models.packed.band import Pattern
from truestep.models.packed.fused import Dropout, Sequences

Values: TypeAlias = tl.tensor  # In a kernel: a tile, a number or a pointer.
_NO_WINDOW = 2**30
_VARYING = ["tokens", "longest"]  # Triton would compile again for each value that divides by 16.


def forward(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    output = query.new_empty(*query.shape[:2], value.shape[2])
    logsumexp = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    own = output, logsumexp, None if sinks is None else sinks.float()
    _launch(_forward, query.shape[1], own, query.contiguous(), key.contiguous(), value.contiguous(), *rest)
    return output, logsumexp


def backward(errors: Tensor, output: Tensor, logsumexp: Tensor, *arguments: Any) -> list[Tensor]:
    inputs, (sinks, *rest) = [tensor.contiguous() for tensor in arguments[:3]], arguments[3:]
    gradients = [torch.empty_like(tensor) for tensor in inputs]
    overlaps = torch.empty_like(logsumexp)  # Each output's dot product with its error. The first kernel fills it.
    shared = errors.contiguous(), logsumexp, overlaps
    _launch(_backward_queries, inputs[0].shape[1], (*shared, output, gradients[0]), *inputs, *rest)
    _launch(_backward_keys, inputs[1].shape[1], (*shared, *gradients[1:]), *inputs, *rest)
    if sinks is not None:
        gradients.append(-((sinks[:, None] - logsumexp).exp() * overlaps).sum(1).to(sinks.dtype))
    return gradients


def _launch(
    kernel: Any,
    programs_per_tile: int,
    own: tuple[Tensor | None, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    pattern: Pattern,
    scale: float,
    dropout: Dropout | None,
) -> None:
    rate, keys, columns = dropout or (0.0, None, None)
    widest = max(query.shape[2], value.shape[2])
    tile = 64 if widest <= 128 else 32 if widest <= 256 else 16  # So that 99 kB of shared memory are enough.
    reach = _NO_WINDOW if pattern.global_first else pattern.window or _NO_WINDOW
    grid = len(sequences.boundaries) - 1, triton.cdiv(sequences.longest, tile), programs_per_tile
    with torch.cuda.device(query.device) if query.is_cuda else nullcontext():  # Triton's interpreter runs on a CPU.
        kernel[grid](
            *own,
            *(query, key, value, sequences.boundaries, keys, columns, len(query), sequences.longest),
            SCALE=scale,
            HEADS=query.shape[1],
            KEY_HEADS=key.shape[1],
            WIDTH=query.shape[2],
            VALUE_WIDTH=value.shape[2],
            SPAN=max(16, triton.next_power_of_2(query.shape[2])),
            VALUE_SPAN=max(16, triton.next_power_of_2(value.shape[2])),
            TILE=tile,
            CAUSAL=pattern.causal,
            WINDOW=pattern.window or _NO_WINDOW,
            GLOBAL_FIRST=pattern.global_first,
            SOFTCAP=pattern.softcap or 0.0,
            THRESHOLD=threshold_for(rate),
            GAIN=1 / (1 - rate) if rate < 1 else 0.0,
            BEHIND=reach,
            AHEAD=0 if pattern.causal else reach,
            num_warps=4 if widest <= 64 else 8,
            num_stages=2,
        )


# fmt: off
@triton.jit
def _addresses(
    base: Values, first: Values, places: Values, length: Values, head: Values, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[Values, Values]:
    """Locate one head of a sequence's tokens at `places`. `SPAN` is the width, rounded up to a power of two."""
    units = tl.arange(0, SPAN)[None, :]
    exists = (places[:, None] < length) & (units < WIDTH)
    return base + ((first + places[:, None]) * HEADS + head) * WIDTH + units, exists


@triton.jit
def _read(
    base: Values, first: Values, places: Values, length: Values, head: Values, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> Values:
    addresses, exists = _addresses(base, first, places, length, head, HEADS, WIDTH, SPAN)
    return tl.load(addresses, exists, other=0.0)


@triton.jit
def _write(
    values: Values, base: Values, first: Values, places: Values, length: Values, head: Values, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:
    addresses, exists = _addresses(base, first, places, length, head, HEADS, WIDTH, SPAN)
    tl.store(addresses, values.to(base.dtype.element_ty), exists)


@triton.jit
def _sequence(Boundaries: Values) -> tuple[Values, Values]:
    """Return this program's sequence: its first token and its length."""
    first = tl.load(Boundaries + tl.program_id(0))
    return first.to(tl.int64), tl.load(Boundaries + tl.program_id(0) + 1) - first


@triton.jit
def _reach(
    start: Values, length: Values, TILE: tl.constexpr, BEHIND: tl.constexpr, AHEAD: tl.constexpr,
) -> tuple[Values, Values]:
    """Return the range of places that lie within reach of the tile at `start`, from a tile's beginning."""
    return tl.maximum(start - BEHIND, 0) // TILE * TILE, tl.minimum(start + TILE + AHEAD, length)


@triton.jit
def _scores(
    q: Values, k: Values, rows: Values, columns: Values, length: Values,
    SCALE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, GLOBAL_FIRST: tl.constexpr, SOFTCAP: tl.constexpr,
) -> tuple[Values, Values]:
    """Return a tile of scores, with -inf where a key is hidden, and their slope with respect to `q @ k.T`."""
    scores = tl.dot(q, tl.trans(k)) * SCALE
    slope = tl.full(scores.shape, SCALE, tl.float32)
    if SOFTCAP > 0:
        bounded = 2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1
        scores, slope = bounded * SOFTCAP, (1 - bounded * bounded) * SCALE
    distance = rows[:, None] - columns[None, :]
    visible = tl.abs(distance) < WINDOW
    if GLOBAL_FIRST:
        visible = visible | (rows[:, None] == 0) | (columns[None, :] == 0)
    if CAUSAL:
        visible = visible & (distance >= 0)
    return tl.where(visible & (rows[:, None] < length) & (columns[None, :] < length), scores, float("-inf")), slope


@triton.jit
def _dropped(
    values: Values, Keys: Values, Columns: Values, first: Values, rows: Values, columns: Values, length: Values,
    head: Values, longest: Values, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
) -> Values:
    if Keys is not None:
        keys = tl.load(Keys + first + rows, rows < length, other=0)
        numbers = tl.load(Columns + head * longest + columns, columns < length, other=0)
        values = tl.where(keys[:, None] * numbers[None, :] >= THRESHOLD, values * GAIN, 0.0)
    return values


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    Output: Values, Logsumexp: Values, Sinks: Values,
    Query: Values, Key: Values, Value: Values, Boundaries: Values, Keys: Values, Columns: Values, tokens: Values,
    longest: Values,
    SCALE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    SPAN: tl.constexpr, VALUE_SPAN: tl.constexpr, TILE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    GLOBAL_FIRST: tl.constexpr, SOFTCAP: tl.constexpr, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    BEHIND: tl.constexpr, AHEAD: tl.constexpr,
) -> None:
    first, length = _sequence(Boundaries)
    start, head = tl.program_id(1) * TILE, tl.program_id(2)
    if start >= length:
        return
    rows, key_head = start + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    q = _read(Query, first, rows, length, head, HEADS, WIDTH, SPAN)
    # Not -inf, since a row may see no key in its first tiles.
    peak, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    if Sinks is not None:
        peak, total = total + tl.load(Sinks + head), total + 1
    output = tl.zeros([TILE, VALUE_SPAN], tl.float32)
    low, high = _reach(start, length, TILE, BEHIND, AHEAD)
    for at in range(low, high, TILE):
        columns = at + tl.arange(0, TILE)
        k = _read(Key, first, columns, length, key_head, KEY_HEADS, WIDTH, SPAN)
        v = _read(Value, first, columns, length, key_head, KEY_HEADS, VALUE_WIDTH, VALUE_SPAN)
        scores, _ = _scores(q, k, rows, columns, length, SCALE, CAUSAL, WINDOW, GLOBAL_FIRST, SOFTCAP)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        weights = _dropped(weights, Keys, Columns, first, rows, columns, length, head, longest, THRESHOLD, GAIN)
        output = tl.dot(weights.to(v.dtype), v, output * decay[:, None])
    total = tl.where(rows < length, total, 1.0)
    _write(output / total[:, None], Output, first, rows, length, head, HEADS, VALUE_WIDTH, VALUE_SPAN)
    tl.store(Logsumexp + head * tokens + first + rows, peak + tl.log(total), rows < length)


@triton.jit(do_not_specialize=_VARYING)
def _backward_queries(
    Errors: Values, Logsumexp: Values, Overlaps: Values, Output: Values, OfQuery: Values,
    Query: Values, Key: Values, Value: Values, Boundaries: Values, Keys: Values, Columns: Values, tokens: Values,
    longest: Values,
    SCALE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    SPAN: tl.constexpr, VALUE_SPAN: tl.constexpr, TILE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    GLOBAL_FIRST: tl.constexpr, SOFTCAP: tl.constexpr, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    BEHIND: tl.constexpr, AHEAD: tl.constexpr,
) -> None:
    first, length = _sequence(Boundaries)
    start, head = tl.program_id(1) * TILE, tl.program_id(2)
    if start >= length:
        return
    rows, key_head = start + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    q = _read(Query, first, rows, length, head, HEADS, WIDTH, SPAN)
    errors = _read(Errors, first, rows, length, head, HEADS, VALUE_WIDTH, VALUE_SPAN)
    output = _read(Output, first, rows, length, head, HEADS, VALUE_WIDTH, VALUE_SPAN)
    overlaps = tl.sum(errors.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(Overlaps + head * tokens + first + rows, overlaps, rows < length)
    logsumexp = tl.load(Logsumexp + head * tokens + first + rows, rows < length, other=0.0)
    of_query = tl.zeros([TILE, SPAN], tl.float32)
    low, high = _reach(start, length, TILE, BEHIND, AHEAD)
    for at in range(low, high, TILE):
        columns = at + tl.arange(0, TILE)
        k = _read(Key, first, columns, length, key_head, KEY_HEADS, WIDTH, SPAN)
        v = _read(Value, first, columns, length, key_head, KEY_HEADS, VALUE_WIDTH, VALUE_SPAN)
        scores, slope = _scores(q, k, rows, columns, length, SCALE, CAUSAL, WINDOW, GLOBAL_FIRST, SOFTCAP)
        of_weights = tl.dot(errors, tl.trans(v))
        of_weights = _dropped(of_weights, Keys, Columns, first, rows, columns, length, head, longest, THRESHOLD, GAIN)
        of_scores = tl.exp(scores - logsumexp[:, None]) * (of_weights - overlaps[:, None]) * slope
        of_query = tl.dot(of_scores.to(k.dtype), k, of_query)
    _write(of_query, OfQuery, first, rows, length, head, HEADS, WIDTH, SPAN)


@triton.jit(do_not_specialize=_VARYING)
def _backward_keys(
    Errors: Values, Logsumexp: Values, Overlaps: Values, OfKey: Values, OfValue: Values,
    Query: Values, Key: Values, Value: Values, Boundaries: Values, Keys: Values, Columns: Values, tokens: Values,
    longest: Values,
    SCALE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    SPAN: tl.constexpr, VALUE_SPAN: tl.constexpr, TILE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    GLOBAL_FIRST: tl.constexpr, SOFTCAP: tl.constexpr, THRESHOLD: tl.constexpr, GAIN: tl.constexpr,
    BEHIND: tl.constexpr, AHEAD: tl.constexpr,
) -> None:
    first, length = _sequence(Boundaries)
    start, key_head = tl.program_id(1) * TILE, tl.program_id(2)
    if start >= length:
        return
    columns = start + tl.arange(0, TILE)
    k = _read(Key, first, columns, length, key_head, KEY_HEADS, WIDTH, SPAN)
    v = _read(Value, first, columns, length, key_head, KEY_HEADS, VALUE_WIDTH, VALUE_SPAN)
    of_key, of_value = tl.zeros([TILE, SPAN], tl.float32), tl.zeros([TILE, VALUE_SPAN], tl.float32)
    low, high = _reach(start, length, TILE, AHEAD, BEHIND)  # Seen from a key, the two change places.
    for member in range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + member
        for at in range(low, high, TILE):
            rows = at + tl.arange(0, TILE)
            q = _read(Query, first, rows, length, head, HEADS, WIDTH, SPAN)
            errors = _read(Errors, first, rows, length, head, HEADS, VALUE_WIDTH, VALUE_SPAN)
            logsumexp = tl.load(Logsumexp + head * tokens + first + rows, rows < length, other=0.0)
            overlaps = tl.load(Overlaps + head * tokens + first + rows, rows < length, other=0.0)
            scores, slope = _scores(q, k, rows, columns, length, SCALE, CAUSAL, WINDOW, GLOBAL_FIRST, SOFTCAP)
            weights = tl.exp(scores - logsumexp[:, None])
            kept = _dropped(weights, Keys, Columns, first, rows, columns, length, head, longest, THRESHOLD, GAIN)
            of_value = tl.dot(tl.trans(kept.to(v.dtype)), errors, of_value)
            of_scores = (kept * tl.dot(errors, tl.trans(v)) - weights * overlaps[:, None]) * slope
            of_key = tl.dot(tl.trans(of_scores.to(q.dtype)), q, of_key)
    _write(of_key, OfKey, first, columns, length, key_head, KEY_HEADS, WIDTH, SPAN)
    _write(of_value, OfValue, first, columns, length, key_head, KEY_HEADS, VALUE_WIDTH, VALUE_SPAN)
# fmt: on
