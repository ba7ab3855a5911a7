"""What the packed and the padded path share: from examples to tensors, and from those to named outputs."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.core.devices import upload
from truestep.core.errors import InputError
from truestep.core.examples import POOLER, Example
from truestep.core.forward import Outputs, Request
from truestep.core.keys import derive
from truestep.models.budget import token_budget
from truestep.models.call import calling
from truestep.models.divergence import HeadRows
from truestep.models.layout import Layout
from truestep.models.vocabulary import LogitTransform
from truestep.models.wrapped import WrappedModel

_LOGITS = Request()


class Runner(WrappedModel):
    """Implements `Forward` for a Hugging Face model, while it is installed.

    A subclass's inputs are a named tuple of tensors. Each has `input_ids`, the tokens' dropout `keys` and the names
    of the `outputs`; and `noise`, `targets` and `token_rows`, which are None unless the request needs them.
    """

    name: ClassVar[str]
    memory_margin: ClassVar[float] = 4.5  # For the token budget. Unfused attention keeps all its scores.

    def __call__(self, examples: Sequence[Example], request: Request = _LOGITS, step: int = 0) -> Outputs:
        layout = self.layout(examples, request, step)
        outputs = self.forward(self.inputs(layout, request, self.targets(examples, request)))
        pooler = getattr(self.model, POOLER, None)
        return outputs if pooler is None else outputs._replace(logits=pooler(outputs.logits, layout.sequences))

    def layout(self, examples: Sequence[Example], request: Request, step: int) -> Layout:
        return Layout(examples, request.passes, derive(self.seed, "step", step))

    def targets(self, examples: Sequence[Example], request: Request) -> np.ndarray | None:
        wanted = request.reads_targets
        return np.concatenate([example.target for example in examples], dtype=np.int64) if wanted else None

    def noise(self, layout: Layout, request: Request) -> np.ndarray | None:
        table = getattr(self.embeddings, "original_module", self.embeddings)  # Where single rows train.
        return layout.noise(table.embedding_dim, request.noise) if request.noise else None

    def forward(self, inputs: Any) -> Outputs:
        assert self._installation is not None, "a runner computes only while it is installed"
        with calling(inputs) as call:
            output = self.call_model(inputs)
        outputs: dict[str, Any] = {}
        if "states" in inputs.outputs:
            outputs["states"] = _rows_of(call.states, inputs)
        if "routing" in inputs.outputs:
            by_layer = [logits.flatten(0, -2).index_select(0, inputs.token_rows) for logits in output.router_logits]
            outputs["routing"] = _widened(torch.stack(by_layer))
        if inputs.targets is not None:
            outputs |= self._of_targets(call.loss, output.logits, inputs)
        elif "head" in inputs.outputs:
            outputs["head"] = self._head(call.head, output.logits, inputs)
        else:
            outputs["logits"] = _widened(self.rows_read(logits_of(output), inputs))
        return Outputs(**outputs)

    def _of_targets(self, chunked: Tensor | None, logits: Tensor, inputs: Any) -> dict[str, Tensor]:
        by_token = "log_probabilities" in inputs.outputs
        if chunked is None:
            rows = _widened(self.rows_read(logits, inputs)) / self.temperature
            loss = F.cross_entropy(rows, inputs.targets, reduction="none" if by_token else "sum")
        else:
            # The model may have scaled it like logits. Sharding libraries hook that output, so it stays in the graph.
            loss = logits if logits is chunked else chunked + 0 * logits
        return {"log_probabilities": -loss} if by_token else {"vocabulary_loss": loss}

    def _head(self, given: HeadRows | None, logits: Tensor, inputs: Any) -> HeadRows:
        if given is None:
            return HeadRows(self.rows_read(logits, inputs), None, None, LogitTransform(1 / self.temperature))
        return given._replace(rows=given.rows + 0 * logits)  # As above, the model's output stays in the graph.

    @abstractmethod
    def inputs(self, layout: Layout, request: Request, targets: np.ndarray | None) -> Any:
        """The tensors for `forward`, on the device. After this, the host has nothing to compute."""

    @abstractmethod
    def call_model(self, inputs: Any) -> Any:
        """The stock model's output."""

    @abstractmethod
    def cost(self, tokens: int, sequences: int, longest: int) -> int:
        """The positions that one forward pass over such a micro-batch computes."""

    def shares_prefixes(self, request: Request) -> bool:
        """Whether the tokens that sequences start with alike would be computed once, in the model's present mode."""
        return False

    @property
    def token_budget(self) -> int:
        """The most tokens in a micro-batch."""
        depth = len(self.blocks) or 1
        return token_budget(self.block_size, depth, self.device, self.room, self.memory_margin, self.recompute)

    def upload(self, values: np.ndarray | None) -> Any:
        return None if values is None else upload(values, self.device)


def logits_of(output: Any) -> Tensor:
    """A head for spans gives two sets, which go side by side. A model with no head gives its last states."""
    if hasattr(output, "logits"):
        return output.logits
    if hasattr(output, "start_logits"):
        return torch.stack([output.start_logits, output.end_logits], dim=-1)
    return output.last_hidden_state


def _rows_of(states: Tensor | None, inputs: Any) -> Tensor:
    shape = inputs.input_ids.shape
    states = None if states is None else states[:, : shape[1]]  # Longformer pads further by itself.
    if states is None or states.shape[:-1] != shape:
        raise InputError("this model's blocks do not take a state for each token. Give --teacher-hidden-weight 0.")
    return _widened(states.flatten(0, 1).index_select(0, inputs.token_rows))


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
