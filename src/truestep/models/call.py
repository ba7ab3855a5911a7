"""The micro-batch that this thread is running.

A runner wraps some of a model's modules once. The wrappers find their micro-batch here, and where there is none they
call the stock module. So a model that truestep holds still serves other callers, and several threads at once.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Call:
    """One way through the model, or through one block, which gradient checkpointing takes twice."""

    inputs: Any  # What the runner's `inputs` made.
    pack: Any = None  # The same, while the code around a model's blocks runs on it padded.
    states: Tensor | None = None  # The last block's input, if it is wanted.
    loss: Tensor | None = None  # The chunked vocabulary loss: summed, or at each position read.
    head: Any = None  # What the head has been given, if that is wanted.
    features: Tensor | None = None  # Of a pack's pictures, a row for each of their tokens.
    offloaded: Any = None  # The latest block's input that has gone to the host.
    on_rows_read: bool = False  # Whether the hidden states have been cut to the rows that the loss reads.
    uses: dict[str, int] = field(default_factory=dict)  # How often each block and dropout module has run.


class _Current(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None  # torch.compile may take a class's attribute for a constant.


current = _Current()


@contextmanager
def calling(inputs: Any) -> Iterator[Call]:
    outer, current.call = current.call, Call(inputs)
    try:
        yield current.call
    finally:
        current.call = outer


def within_call(inputs: Any, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a block for this micro-batch. It runs again in the backward pass, when another may be current."""
    with calling(inputs):
        return block(*args, **kwargs)
