"""Cross-entropy over a vocabulary, a few rows at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.core.examples import IGNORED
from truestep.core.precision import computing_type
from truestep.core.weights import HALF
from truestep.models.onednn import add_product, prefers_onednn
from truestep.models.slabs import by_slabs, product, slabs
from truestep.models.token_rows import FrozenTable

# Logits held at once. A GPU takes more, because each chunk costs it a dozen kernel launches.
_CHUNK_ELEMENTS = {"cuda": 2**28}
_CHUNK_ELEMENTS_ELSEWHERE = 2**24
_SOFTCAP_NAMES = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class LogitTransform(NamedTuple):
    """What some models do to their logits after the last linear layer."""

    scale: float = 1.0
    softcap: float | None = None
    in_fp32: bool = False  # Whether logits are never rounded to the computing type.

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, next(filter(None, (getattr(config, name, None) for name in _SOFTCAP_NAMES)), None))

    def for_sampling(self, temperature: float) -> "LogitTransform":
        """Give the logits that answers are sampled from."""
        return LogitTransform(self.scale / temperature, self.softcap and self.softcap / temperature, in_fp32=True)


def fp32_logits(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a head's outputs without a gradient. A GPU multiplies in the computing type, and keeps its fp32 sums."""
    dtype = computing_type(rows)
    with torch.autocast(rows.device.type, enabled=False):
        if rows.is_cuda and dtype in HALF:
            logits = torch.mm(rows.to(dtype), weight.to(dtype).T, out_dtype=torch.float32)
            return logits if bias is None else logits.add_(bias)
        wide = torch.promote_types(rows.dtype, torch.float32)
        return by_slabs(rows.to(wide), weight, None if bias is None else bias.to(wide))


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    by_row: bool = False,
    table: FrozenTable | None = None,
) -> Tensor:
    """Compute `cross_entropy(transform(linear(hidden, weight, bias)), targets)` in fp32: summed, or `by_row`.

    With a `table`, that is the head's weight, but for the few rows in `weight`.
    """
    if transform.scale != 1:  # Scale the hidden states, which are far smaller than the logits.
        hidden, bias = hidden * transform.scale, None if bias is None else bias * transform.scale
    function = _RowLosses if by_row else _SummedLoss
    if transform.in_fp32 and not hidden.is_cuda and computing_type(hidden) in HALF:
        with torch.autocast(hidden.device.type, enabled=False):
            return function.apply(hidden.float(), weight, bias, targets, transform, table, torch.is_grad_enabled())
    return function.apply(hidden, weight, bias, targets, transform, table, torch.is_grad_enabled())


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *arguments, train = inputs
        needs = [train and needed for needed in ctx.needs_input_grad[:3]]
        losses, *ctx.gradients = _in_chunks(*arguments, dtype=computing_type(inputs[0]), needs=needs)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Letting go of them lets autograd adopt the weight's gradient where it would otherwise copy it.
        gradients = vars(ctx).pop("gradients")
        return (*(None if gradient is None else gradient.mul_(scale) for gradient in gradients), *[None] * 4)


class _RowLosses(torch.autograd.Function):
    """How much each row counts is not known until the backward pass. Only a head that trains needs its logits again."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, bias, targets, transform, table, train = inputs
        ctx.how = {"transform": transform, "table": table, "dtype": computing_type(hidden)}
        needs = [train and ctx.needs_input_grad[0], False, False]
        losses, ctx.of_hidden, _, _ = _in_chunks(hidden, weight, bias, targets, **ctx.how, needs=needs)
        if any(ctx.needs_input_grad[1:3]):
            ctx.save_for_backward(hidden, weight, bias, targets)
        return losses

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        of_hidden, of_head = vars(ctx).pop("of_hidden"), [None, None]
        if any(needs := [False, *ctx.needs_input_grad[1:3]]):
            # Within 1, so that a loss scale cannot make them overflow in half precision.
            largest = scales.abs().max().clamp(min=1e-30)
            _, _, *gradients = _in_chunks(*ctx.saved_tensors, **ctx.how, needs=needs, shares=scales / largest)
            of_head = [None if gradient is None else gradient.mul_(largest) for gradient in gradients]
        return None if of_hidden is None else of_hidden.mul_(scales[:, None]), *of_head, *[None] * 4


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    table: FrozenTable | None,
    *,
    dtype: torch.dtype,
    needs: Sequence[bool],
    shares: Tensor | None = None,
) -> tuple[Tensor, Any, Any, Any]:
    """Each row's loss times its share, and the gradients of their sum for those of the first three that it `needs`."""
    device, wide = hidden.device.type, torch.promote_types(dtype, torch.float32)
    for_hidden, for_weight, for_bias = needs
    whole = weight if table is None else table.weight
    matrix, offsets = _aligned(whole, bias, dtype)
    losses, hidden_gradients, weight_gradient, bias_gradient = [], [], None, None

    # The axis of the vocabulary. MKL multiplies half again as fast with the long side first.
    axis = 0 if device == "cpu" and dtype.itemsize > 2 and not prefers_onednn() else 1
    product_of = _logits_by_column if not axis else fp32_logits if transform.in_fp32 else by_slabs
    chunks, softcap = count_chunks(hidden, len(whole)), transform.softcap
    is_counted = targets != IGNORED
    by_row = hidden.to(dtype), targets.clamp(min=0), is_counted if shares is None else (is_counted * shares).to(dtype)
    for rows, wanted, counted in zip(*(values.chunk(chunks) for values in by_row), strict=True):
        logits = product_of(rows, matrix, offsets)
        if table is not None:
            own = product_of(rows, weight.to(dtype), None if offsets is None else offsets[table.tokens])
            logits.index_copy_(axis, table.tokens, own)
        bounded = None
        if softcap is not None:
            bounded = logits.to(wide).div_(softcap).tanh_()
            logits = bounded * softcap
            logits.narrow(axis, len(whole), len(matrix) - len(whole)).fill_(-torch.inf)  # See `_aligned`.
        log_probabilities = logits.log_softmax(axis, dtype=wide)
        del logits
        picked = log_probabilities.gather(axis, wanted.unsqueeze(axis))
        losses.append(-picked.squeeze(axis) * counted)
        if not (for_hidden or for_weight or for_bias):
            continue
        # A GPU rounds as it stores, which saves a pass if nothing else needs them in fp32.
        rounds_now = device == "cuda" and dtype != wide and bounded is None and not for_bias
        errors = torch.empty_like(log_probabilities, dtype=dtype) if rounds_now else log_probabilities
        torch.exp(log_probabilities, out=errors).scatter_(axis, wanted.unsqueeze(axis), picked.expm1().to(errors.dtype))
        errors = errors.movedim(axis, 1)
        if bounded is not None:
            errors *= bounded.square_().neg_().add_(1).movedim(axis, 1)
        # Ignored rows are masked on the narrow side of each product.
        if for_bias:
            with torch.autocast(device, enabled=False):  # CUDA's would sum in half precision.
                column_sums = errors.T.mv(counted.to(wide))
            bias_gradient = column_sums if bias_gradient is None else bias_gradient.add_(column_sums)
        errors = errors.to(dtype)
        of_weight = errors if table is None else errors.index_select(1, table.tokens)
        if for_hidden:
            of_rows = product(errors if table is None else errors.index_fill_(1, table.tokens, 0), matrix)
            of_rows = of_rows if table is None else of_rows.addmm_(of_weight, weight.to(dtype))
            hidden_gradients.append(of_rows * counted[:, None])
        if for_weight:
            weight_gradient = add_weight_gradient(weight_gradient, of_weight.T, rows * counted[:, None], wide)
        del errors, of_weight, log_probabilities
    return (
        torch.cat(losses),
        torch.cat(hidden_gradients).to(wide) if for_hidden else None,
        None if weight_gradient is None else weight_gradient[: len(weight)],
        None if bias_gradient is None else bias_gradient[: len(whole)],
    )


def count_chunks(rows: Tensor, vocabulary: int) -> int:
    return max(1, -(-len(rows) * vocabulary // _CHUNK_ELEMENTS.get(rows.device.type, _CHUNK_ELEMENTS_ELSEWHERE)))


def _logits_by_column(rows: Tensor, matrix: Tensor, offsets: Tensor | None) -> Tensor:
    logits = rows.new_empty(len(matrix), len(rows))
    for tokens, slab in slabs(matrix, rows.dtype):
        if offsets is None:
            torch.mm(slab, rows.T, out=logits[tokens])
        else:
            torch.addmm(offsets[tokens, None], slab, rows.T, out=logits[tokens])
    return logits


def add_weight_gradient(total: Tensor | None, errors: Tensor, rows: Tensor, wide: torch.dtype) -> Tensor:
    if rows.dtype == wide:
        return add_product(total, errors, rows)
    if rows.dtype == torch.float16:
        # No loss scale has reached this sum over rows yet. Errors are within 1, which bounds it.
        bound = rows.abs().sum(0, dtype=wide).max()
        shrink = (bound / 2**15).clamp(min=1).log2().ceil().exp2()
        part = (errors @ (rows / shrink)).to(wide).mul_(shrink)
    else:
        part = errors @ rows
    return part.to(wide) if total is None else total.add_(part)


def _aligned(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A GPU's fast kernels need a vocabulary that divides by 8, so impossible tokens fill it up."""
    if not weight.is_cuda or len(weight) % 8 == 0:
        stays_narrow = weight.is_cpu and weight.itemsize < dtype.itemsize
        return weight if stays_narrow else weight.to(dtype), None if bias is None else bias.to(dtype)
    missing = -len(weight) % 64
    offsets = weight.new_zeros(len(weight), dtype=dtype) if bias is None else bias.to(dtype)
    return F.pad(weight.to(dtype), (0, 0, 0, missing)), F.pad(offsets, (0, missing), value=-torch.inf)
