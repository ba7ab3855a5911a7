"""The reverse KL divergence between two heads, over the whole vocabulary and a few rows at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.core.precision import computing_type
from truestep.models.slabs import product
from truestep.models.vocabulary import LogitTransform, add_weight_gradient, count_chunks, fp32_logits


class HeadRows(NamedTuple):
    """A model's logits at the positions read, not yet computed. Without a weight, the rows are the logits."""

    rows: Tensor
    weight: Tensor | None
    bias: Tensor | None
    transform: LogitTransform

    def logits(self, rows: Tensor) -> Tensor:
        scale, softcap, _ = self.transform
        logits = rows.float() * scale if self.weight is None else fp32_logits(rows, self.weight, self.bias).mul_(scale)
        return logits if softcap is None else logits.div_(softcap).tanh_().mul_(softcap)

    @property
    def width(self) -> int:
        return self.rows.shape[1] if self.weight is None else len(self.weight)


def reverse_kl(student: HeadRows, teacher: HeadRows) -> tuple[Tensor, Tensor]:
    """Compute KL(student || teacher): its sum, which has the student's gradient, and its value at each row.

    Models with one tokenizer may fill their vocabularies up to other sizes. Only the rows that both have count.
    """
    return _ReverseKL.apply(*student, teacher, torch.is_grad_enabled())


class _ReverseKL(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        *own, teacher, train = inputs
        needs = [train and needed for needed in ctx.needs_input_grad[:3]]
        values, *ctx.gradients = _in_chunks(HeadRows(*own), teacher, needs)
        ctx.mark_non_differentiable(values)
        return values.sum(), values

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")
        return (*(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None, None)


def _in_chunks(student: HeadRows, teacher: HeadRows, needs: Sequence[bool]) -> tuple[Tensor, Any, Any, Any]:
    shared, dtype = min(student.width, teacher.width), computing_type(student.rows)
    (scale, softcap, _), chunks = student.transform, 2 * count_chunks(student.rows, student.width)
    values, of_rows, of_weight, of_bias = [], [], None, None
    for rows, taught in zip(student.rows.chunk(chunks), teacher.rows.chunk(chunks), strict=True):
        logits = student.logits(rows)[:, :shared]
        own = logits.log_softmax(-1)
        gaps, chances = own - teacher.logits(taught)[:, :shared].log_softmax(-1), own.exp_()
        values.append((chances * gaps).sum(-1))
        if not any(needs):
            continue
        errors = gaps.sub_(values[-1][:, None]).mul_(chances).mul_(scale)
        if softcap is not None:
            errors *= 1 - (logits / softcap).square()
        errors = F.pad(errors, (0, student.width - shared)) if student.width > shared else errors
        if needs[0]:
            of_rows.append(errors if student.weight is None else product(errors.to(dtype), student.weight).float())
        if needs[1]:
            of_weight = add_weight_gradient(of_weight, errors.to(dtype).T, rows.to(dtype), torch.float32)
        if needs[2]:
            of_bias = errors.sum(0) if of_bias is None else of_bias.add_(errors.sum(0))
    return torch.cat(values), torch.cat(of_rows) if of_rows else None, of_weight, of_bias
