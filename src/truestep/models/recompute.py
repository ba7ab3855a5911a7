"""Gradient checkpointing for any list of blocks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from truestep.core.patching import wrapped


def recomputed(
    blocks: Sequence[nn.Module], restore: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> AbstractContextManager[None]:
    """Blocks called in this context keep only their inputs. `restore` recreates the context for the second pass."""

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), restore()), **kwargs)

    return wrapped((block, run) for block in blocks)
