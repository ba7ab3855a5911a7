"""A model cut into stages. Each runs the stock forward pass, from its first block to the next stage's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.keys import seed_from
from truestep.core.patching import Wrapper, assigned, wrapped


class Handover(BaseException):
    """Leaves the forward pass with the next stage's input. Not an `Exception`, so that no model or loss catches it."""

    def __init__(self, activations: Tensor) -> None:
        self.activations = activations


class Cut:
    """Modules defined before the blocks go to the first stage, and those defined after them to the last."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], stages: int) -> None:
        if any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
            raise InputError("a pipeline cannot cut the model's own checkpointing. Use gradient_checkpointing=True.")
        self.model, self.blocks, self.last = model, blocks, stages - 1
        self.starts = _starts(blocks, stages)
        self.stages_of: dict[nn.Module, set[int]] = defaultdict(set)
        for stage, (start, stop) in enumerate(pairwise([*self.starts, len(blocks)])):
            for module in (module for block in blocks[start:stop] for module in block.modules()):
                self.stages_of[module].add(stage)
        inside, stage = set(self.stages_of), 0
        # Some of transformers' models define their head before their body.
        body = {model, *getattr(model, "base_model", model).modules()}
        self.outside: dict[nn.Module, str] = {}
        for name, module in model.named_modules():
            if module in inside:
                stage = self.last
            else:
                self.stages_of[module].add(stage if module in body else self.last)
                self.outside[module] = name
        self.stages_of_weight: dict[Tensor, set[int]] = defaultdict(set)
        for module, own in self.stages_of.items():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self.stages_of_weight[tensor] |= own
        self._shapes: dict[Tensor, torch.Size] = {}

    def keep_only(self, stages: Collection[int], device: torch.device) -> None:
        """Release the weights that none of these stages needs."""
        for weight in self.model.parameters():
            if self.stages_of_weight[weight].isdisjoint(stages):
                self._shapes[weight] = weight.shape
                weight.requires_grad_(False).data = weight.new_empty(0)
        self.model.to(device)

    @contextmanager
    def stand_ins(self) -> Iterator[None]:
        """The code before the blocks still runs on later stages, for its masks and positions, on weights of NaN.

        They take no memory, and a model or a loss that does depend on them cannot come out wrong unnoticed.
        """
        with ExitStack() as stack:
            for weight, shape in self._shapes.items():
                stack.enter_context(assigned(weight, "data", _nothing(weight, shape)))
            yield

    @contextmanager
    def only(self, stage: int, received: Tensor | None, dtype: torch.dtype | None) -> Iterator[None]:
        """Within this, a call of the model computes one stage. `dtype` is that of the weights, if they are cast."""
        entered = stage == 0
        skipped: Tensor | None = None

        def enter(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            nonlocal entered
            entered = True
            if block.training:  # Up to here all stages have drawn alike; their dropout masks must differ.
                torch.manual_seed(seed_from(torch.initial_seed(), stage))
            return received, *args[1:]

        def leave(_: nn.Module, args: tuple[Any, ...]) -> None:
            if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
                raise InputError("a pipeline's blocks must each take one floating-point tensor as the first argument.")
            raise Handover(args[0])

        def skip_block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal skipped
            if entered:
                return forward(*args, **kwargs)
            # Always in the first one's shape: a model that expects a tuple takes an axis off each.
            skipped = _nothing(args[0], args[0].shape) if skipped is None else skipped
            return skipped

        def skip_lookup(
            table: nn.Embedding, forward: Callable[..., Any], ids: Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            if entered or type(table).forward is not nn.Embedding.forward:
                return forward(ids, *args, **kwargs)
            wide = torch.promote_types(table.weight.dtype, torch.float32)
            return table.weight.new_full((*ids.shape, table.embedding_dim), torch.nan, dtype=dtype or wide)

        def refuse_foreign(module: nn.Module, _: Any) -> None:
            if entered:
                raise InputError(
                    f"a pipeline cannot place {self.outside[module]}: it is defined on one side of the blocks and runs "
                    "on the other, or between them. Define the model's modules in the order in which they run."
                )

        wrappers: list[tuple[nn.Module, Wrapper]] = [(block, skip_block) for block in self.blocks[: self.starts[stage]]]
        with ExitStack() as stack:
            for module in self.outside:
                if stage and self.stages_of[module] == {0} and isinstance(module, nn.Embedding):
                    wrappers.append((module, partial(skip_lookup, module)))
                if module is not self.model and any(weight in self._shapes for weight in module.parameters(False)):
                    stack.enter_context(module.register_forward_pre_hook(refuse_foreign))
            # Hooks, since they run outside gradient checkpointing, which repeats `forward` after all this is gone.
            if stage:
                stack.enter_context(self.blocks[self.starts[stage]].register_forward_pre_hook(enter))
            if stage < self.last:
                stack.enter_context(self.blocks[self.starts[stage + 1]].register_forward_pre_hook(leave))
            try:
                with wrapped(wrappers):
                    yield
            except ValueError as error:
                if entered or skipped is None:
                    raise
                raise InputError(
                    "a pipeline hands on one value, and this model takes several from each block. Use --strategy fsdp."
                ) from error


def _starts(blocks: Sequence[nn.Module], stages: int) -> list[int]:
    """Each stage's first block, for shares of the blocks' weights that are as equal as they can be."""
    sizes, uses = [sum(weight.numel() for weight in block.parameters()) for block in blocks], Counter(blocks)
    places = [index for index, block in enumerate(blocks) if sizes[index] and uses[block] == 1]
    if len(places) < stages:
        raise InputError(
            f"this pipeline needs {stages} blocks with weights, in an nn.Sequential or nn.ModuleList, and the model "
            f"has {len(places)}. Lower --pipeline-stages; the interleaved schedule takes two blocks for each process."
        )
    before, starts, places = [0, *accumulate(sizes)], [0], places[1:]
    for stage in range(1, stages):
        goal, room = before[-1] * stage / stages, len(places) - (stages - 1 - stage)
        starts.append(min(places[:room], key=lambda index: abs(before[index] - goal)))
        places = places[places.index(starts[-1]) + 1 :]
    return starts


def _nothing(like: Tensor, shape: torch.Size) -> Tensor:
    return like.detach().new_full((), torch.nan if like.is_floating_point() else 0).expand(shape)
