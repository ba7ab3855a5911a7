"""`torch.compile` for a model's blocks. They are alike, so a few graphs serve all blocks and all sizes.

Each block is compared with its eager self before it runs compiled. That needs no other block and no other process.
"""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from truestep.core.devices import is_out_of_memory
from truestep.core.errors import RunError, first_line
from truestep.core.precision import computing_type, in_fp32, to_fp32
from truestep.models.call import within_call
from truestep.models.proof import Digest, NotFinite, verify

Forward = Callable[..., Any]
# Blocks differ by being first, last or windowed, and each is compiled for training and for evaluation.
_MOST_GRAPHS = 64
# Rates and scales never change, and as symbols they would each cost another trace.
_OPTIONS = {"specialize_float": True, "recompile_limit": _MOST_GRAPHS, "accumulated_recompile_limit": sys.maxsize}


class BlockCompiler:
    def __init__(self, on_error: Callable[[str], None], backend: Any = "inductor") -> None:
        """`on_error` gets the reason if a block cannot be compiled. If it returns, blocks run as they are written."""
        self.on_error, self.failed = on_error, False
        self.proved: set[Any] = set()
        self._compiled = torch.compile(_call, fullgraph=True, dynamic=True, backend=backend)
        self._tries: Counter[Any] = Counter()

    def choose(self, block: nn.Module, stock: Forward, inputs: Any, args: Any, kwargs: Any) -> Forward:
        """Return the compiled block if it has proved itself on such arguments, and else the stock one.

        A lack of memory or an overflow only puts the proof off, for twice as long each time.
        """
        kind = block, torch.is_grad_enabled(), *(field if type(field) is bool else field is None for field in inputs)
        if not self.failed and kind not in self.proved:
            self._tries[kind] += 1
            if self._tries[kind].bit_count() == 1 and self._prove(block, stock, inputs, args, kwargs):
                self.proved.add(kind)
        return partial(self._run_or_stock, stock) if kind in self.proved and not self.failed else stock

    def _prove(self, block: nn.Module, stock: Forward, inputs: Any, args: Any, kwargs: Any) -> bool:
        def digest(forward: Forward, *arguments: Any) -> Digest:
            return _passes(block, partial(within_call, inputs, forward), *arguments)

        try:
            eager = exact = digest(stock, args, kwargs).finite()
            compiled = digest(partial(self._run, stock), args, kwargs)
            if computing_type(states := tree_leaves(args)[0]).itemsize == 2:
                with torch.autocast(states.device.type, enabled=False):
                    exact = digest(partial(in_fp32, block, stock), *to_fp32((args, kwargs)))
            verify(compiled, exact, 2 * eager.distances(exact))
        except NotFinite:
            return False
        except RunError:
            raise
        except Exception as error:  # Whatever it is, the stock block is there.
            if not is_out_of_memory(error):
                self._fail(error)
            return False
        return True

    def _run(self, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(_OPTIONS), ExitStack() as stack:
            # A CUDA graph runs without autocast's cache, and the blocks would be compiled again for that.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            return self._compiled(stock, *args, **kwargs)

    def _run_or_stock(self, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """A rare size, such as a single token, is compiled anew."""
        try:
            return self._run(stock, *args, **kwargs)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            if is_out_of_memory(error):
                raise
            self._fail(error)
        return stock(*args, **kwargs)

    def _fail(self, error: Exception) -> None:
        if not self.failed:
            self.failed = True
            self.on_error(f"compiling failed ({first_line(error)})")


def _call(block: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return block(*args, **kwargs)


def _passes(block: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Digest:
    """Digest the block's outputs and, in training, its gradients for random errors. No weight's `grad` changes."""
    args, kwargs = tree_map_only(Tensor, lambda one: one.detach().requires_grad_(one.requires_grad), (args, kwargs))
    outputs = [x for x in tree_leaves(forward(*args, **kwargs)) if isinstance(x, Tensor) and x.is_floating_point()]
    if not (torch.is_grad_enabled() and outputs[0].requires_grad):
        return Digest.of(outputs)
    sources = [x for x in (*tree_leaves((args, kwargs)), *block.parameters()) if getattr(x, "requires_grad", False)]
    errors = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(0)) / outputs[0].numel() ** 0.25
    with torch.autocast(outputs[0].device.type, enabled=False):  # As in the backward pass of an update.
        gradients = torch.autograd.grad(outputs[0], sources, errors.to(outputs[0]), materialize_grads=True)
    return Digest.of([*outputs, *gradients])
