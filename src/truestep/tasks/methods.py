"""R-Drop, R3F and distillation: objectives that add a term to any task's loss. Evaluation goes without them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.core.examples import Example
from truestep.core.forward import Forward, Outputs, Request
from truestep.tasks.parts.loss import Divergence, Loss
from truestep.tasks.settings import MethodSettings

Batch = Mapping[str, Tensor]


class Method:
    """The task's loss alone, from logits."""

    request = Request()
    names: tuple[str, ...] = ()

    def __init__(self, loss: Loss, divergence: Divergence) -> None:
        self.loss, self._divergence = loss, divergence

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"task": self.loss.counts(examples)["loss"]} | dict.fromkeys(self.names, self.loss.units(examples))

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        # Class weights are for the labels. A term that compares two predictions counts each one alike.
        batch = self.loss.collate(examples)
        return batch | {"equal_weights": np.ones_like(batch["weights"])}

    def sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return self.terms(outputs.logits.chunk(self.request.passes), batch)

    def terms(self, logits: Sequence[Tensor], batch: Batch) -> dict[str, Tensor]:
        return {"task": self.loss.total(logits[0], batch)}

    def divergence(self, reference: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        reference, logits = self.loss.combined(reference, batch), self.loss.combined(logits, batch)
        return (self._divergence.rows(reference, logits, batch["targets"]) * batch["equal_weights"]).sum()

    def _directions(self, logits: Sequence[Tensor], batch: Batch) -> Tensor:
        orders = [logits] if self._divergence.symmetric else [logits, logits[::-1]]
        return torch.stack([self.divergence(first, second, batch) for first, second in orders])


class RDrop(Method):
    """Liang et al. (2021): two passes with different dropout masks should agree."""

    request, names = Request(passes=2), ("rdrop",)

    def __init__(self, loss: Loss, divergence: Divergence, alpha: float) -> None:
        super().__init__(loss, divergence)
        self.alpha = alpha

    def terms(self, logits: Sequence[Tensor], batch: Batch) -> dict[str, Tensor]:
        return {
            "task": torch.stack([self.loss.total(one_pass, batch) for one_pass in logits]).mean(),
            "rdrop": self.alpha * self._directions(logits, batch).mean(),
        }


class R3F(Method):
    """Aghajanyan et al. (2021): a little noise on the word embeddings should change nothing."""

    names = ("r3f",)

    def __init__(self, loss: Loss, divergence: Divergence, epsilon: float, weight: float) -> None:
        super().__init__(loss, divergence)
        self.request, self.weight = Request(passes=2, noise=epsilon), weight

    def terms(self, logits: Sequence[Tensor], batch: Batch) -> dict[str, Tensor]:
        return super().terms(logits, batch) | {"r3f": self.weight * self._directions(logits, batch).sum()}


class Distillation:
    """Hinton et al. (2015): follow a teacher's softened outputs as well as the labels. And, if asked, its states."""

    def __init__(self, inner: Method, teacher: Forward, hidden_weight: float | None, settings: MethodSettings) -> None:
        self.inner, self.teacher, self.hidden_weight = inner, teacher, hidden_weight
        self.weight, self.temperature = settings.teacher_weight, settings.teacher_temperature
        self.request = inner.request._replace(outputs=("logits", "states") if self.hidden_weight else ("logits",))

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        hidden = {"hidden": sum(example.tokens for example in examples)} if self.hidden_weight else {}
        return self.inner.counts(examples) | {"distillation": self.inner.loss.units(examples), **hidden}

    @torch.no_grad()
    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        taught = self.teacher(examples, Request(self.request.outputs))
        batch = self.inner.collate(examples) | {"teacher_logits": taught.logits}
        return batch | {"teacher_states": taught.states} if self.hidden_weight else batch

    def sums(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        logits = outputs.logits.chunk(self.request.passes)
        softened = batch["teacher_logits"] / self.temperature, logits[0] / self.temperature
        divergence = self.inner.divergence(*softened, batch)
        terms = self.inner.terms(logits, batch)
        terms["task"] = (1 - self.weight) * terms["task"]
        # Softening shrinks the gradient by the temperature's square.
        terms["distillation"] = self.weight * self.temperature**2 * divergence
        if self.hidden_weight:
            # Relative to each token's own state, since a few tokens have states far longer than the rest.
            taught = batch["teacher_states"]
            errors = (outputs.states - taught).square().sum(-1) / taught.square().sum(-1).clamp(min=1e-12)
            terms["hidden"] = self.hidden_weight * errors.sum()
        return terms


def method_for(loss: Loss, divergence: Divergence, settings: MethodSettings) -> Method:
    if settings.method == "rdrop":
        return RDrop(loss, divergence, settings.rdrop_alpha)
    if settings.method == "r3f":
        return R3F(loss, divergence, settings.r3f_epsilon, settings.r3f_lambda)
    return Method(loss, divergence)
