"""A model with some of its modules wrapped, for keyed dropout, checkpointing and the chunked loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.core.keys import derive
from truestep.core.messages import Note
from truestep.core.patching import Wrapper, assigned, in_mode, wrapped
from truestep.models.architectures import find_blocks, word_table
from truestep.models.arguments import states_in, with_states
from truestep.models.budget import BlockSize, Room
from truestep.models.call import current, within_call
from truestep.models.compiler import BlockCompiler
from truestep.models.divergence import HeadRows
from truestep.models.dropout import Site, token_keys
from truestep.models.experts import grouped_experts
from truestep.models.norms import leaner_norms
from truestep.models.offload import offloading
from truestep.models.rotary import rotary_wrappers
from truestep.models.savings import MemoryPlan
from truestep.models.token_rows import head_weights
from truestep.models.tower import own_weights, run_tower, vision_tower, with_contiguous_states
from truestep.models.vocabulary import LogitTransform, chunked_cross_entropy


class WrappedModel(ABC):
    """The half of a runner that changes the model, while it is installed."""

    draws_masks = True  # Whether some randomness may come from torch's generator, and not from the keys.
    by_length = False  # Whether the body runs once for each length, since it would see padding.
    tiled: Sequence[nn.Module] = ()  # The modules that can run in tiles.
    calls_once = False  # Whether each layer must run once in a pass, since processes talk whenever it does.

    def __init__(
        self, model: Any, *, device: torch.device | None = None, seed: int = 0, recompute: bool = False
    ) -> None:
        self.model, self.seed = model, seed
        self.blocks = find_blocks(model)
        # transformers would run a block again without its micro-batch, so we do that in its place.
        self._self_checkpointing = [block for block in self.blocks if getattr(block, "gradient_checkpointing", False)]
        self.recompute = recompute or bool(self._self_checkpointing)
        self.embeddings = word_table(model)
        self.decoder = model.get_output_embeddings()
        # Where single rows train, peft wraps the layer, and its `weight` has those rows in it.
        self.chunks_vocabulary = type(getattr(self.decoder, "original_module", self.decoder)) is nn.Linear
        self.device: torch.device = device or model.device
        self.alone_on_cpu = False  # Libraries that shard or reduce gradients take dense ones only.
        self.padding: int | None = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.block_size = BlockSize.of(self.blocks, model.config.get_text_config())
        self.room = Room(sum(weight.nbytes for weight in model.parameters()))  # A run puts in what training holds.
        self.plan = MemoryPlan.unlimited(recompute=self.recompute)  # And what long rows need to fit beside that.
        self.logit_transform = LogitTransform.of(model.config.get_text_config())
        self.temperature = 1.0
        in_block = {module: name for block in self.blocks for name, module in block.named_modules()}
        self.sites = {
            module: Site(seed, name, in_block.get(module, name))
            for name, module in model.named_modules()
            if isinstance(module, nn.Dropout) or (module in in_block and hasattr(module, "is_causal"))
        }
        # Found before a strategy shards the weights.
        self._leaner = [
            *grouped_experts(self.blocks),
            *(leaner_norms(self.blocks) if self.device.type == "cuda" else ()),
        ]
        self.notes: list[Note] = []  # From the start-up comparison.
        self.compiler: BlockCompiler | None = None
        self._installation: ExitStack | None = None

    def install(self) -> Self:
        """Wrap the model's modules, until `uninstall`."""
        self._installation = stack = ExitStack()
        stack.enter_context(without_hub_kernels(self.model))
        for module, site in self.sites.items():
            if part := getattr(module, "tensor_part", None):
                site.hold_part(*part)
        stack.enter_context(wrapped(self.wrappers()))
        for change in self.changes():
            stack.enter_context(change)
        return self

    def uninstall(self) -> None:
        """Leave the model as it was."""
        if self._installation is not None:
            self._installation.close()
        self._installation = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For a while, unless it is installed already."""
        with ExitStack() as stack:
            if self._installation is None:
                stack.callback(self.uninstall)
                self.install()
            yield

    @contextmanager
    def inferring(self) -> Iterator[None]:
        with self.installed(), torch.no_grad(), in_mode(self.model, training=False):
            yield

    def sample_at(self, temperature: float) -> None:
        """From now on, take log-probabilities as the sampler does: at this temperature, and from fp32 logits."""
        self.temperature = temperature
        self.logit_transform = LogitTransform.of(self.model.config.get_text_config()).for_sampling(temperature)

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        """A module's later wrappers go around its earlier ones."""
        yield from ((table, partial(self._embed, table)) for table in self.word_tables())
        yield from self._leaner
        yield from rotary_wrappers(self.model)
        if (tower := vision_tower(self.model)) is not None:
            yield tower, partial(run_tower, tower, list(own_weights(self.model)))
            yield from ((block, with_contiguous_states) for block in find_blocks(tower)[:1])
        if self.decoder is not None:
            yield self.decoder, self._decode
        for block in dict.fromkeys(self.blocks):
            yield block, partial(self._run_block, self.blocks.index(block), block is self.blocks[-1])

    def changes(self) -> Iterator[AbstractContextManager[None]]:
        yield from (assigned(block, "gradient_checkpointing", False) for block in self._self_checkpointing)
        if self.padding is None and self.decoder is None:
            # A decoder's classifier wants a padding id, to pool before it. No real token has this one.
            config = self.model.config.get_text_config()
            yield from [assigned(config, "pad_token_id", -1)] if hasattr(config, "pad_token_id") else []

    def word_tables(self) -> list[nn.Module]:
        return [] if self.embeddings is None else [self.embeddings]

    def output_bias(self) -> Tensor | None:
        has_copy = hasattr(self.decoder, "modules_to_save")  # Which peft trains in the layer's place.
        return (self.decoder if has_copy else getattr(self.decoder, "original_module", self.decoder)).bias

    @abstractmethod
    def rows_read(self, values: Tensor, inputs: Any) -> Tensor:
        """[rows read, width], from what the head takes or gives."""

    def _embed(self, table: nn.Module, stock: Callable[..., Tensor], ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (call := current.call) is None:
            return stock(ids, *args, **kwargs)
        with ExitStack() as stack:
            if self.alone_on_cpu and isinstance(table, nn.Embedding) and table.weight.is_leaf:
                # Where a dense gradient is there to add to, the rows used are added, and no second table is filled.
                tied = getattr(self.decoder, "weight", None) is table.weight
                stack.enter_context(assigned(table, "sparse", tied or table.weight.grad is not None))
            words = stock(ids.clamp(min=0) if self.padding is None else ids, *args, **kwargs)
        return words if call.inputs.noise is None else words + call.inputs.noise.to(words.dtype)

    def _decode(self, stock: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        if (call := current.call) is None or not self.chunks_vocabulary:
            return stock(hidden)
        if call.inputs.targets is None and "head" not in call.inputs.outputs:
            return stock(hidden)
        rows, bias = self.rows_read(hidden, call.inputs), self.output_bias()
        if call.inputs.targets is None:
            call.head = HeadRows(rows, self.decoder.weight, bias, self.logit_transform)
            return rows[:1].sum()
        targets, by_row = call.inputs.targets, "log_probabilities" in call.inputs.outputs
        weight, table = head_weights(self.decoder)
        call.loss = chunked_cross_entropy(rows, weight, bias, targets, self.logit_transform, by_row, table)
        return call.loss

    def _run_block(self, place: int, is_last: bool, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (call := current.call) is None:
            return stock(*args, **kwargs)
        if is_last and "states" in call.inputs.outputs and args:
            call.states = args[0]
        inputs, repeats = call.inputs, call.uses.get(f"block {place}", 0)
        call.uses[f"block {place}"] = repeats + 1
        if repeats:  # As in ALBERT, whose layers are one block. Each needs masks of its own.
            inputs = inputs._replace(keys=inputs.keys * int(token_keys(derive("repeat", repeats))[0]))
        savings = self.plan.savings(inputs.keys.numel())
        if savings.tiles:
            inputs = inputs._replace(tiles=True, prunes=False)  # Pruning would hold three more copies of the states.
        elif self.compiler is not None:
            stock = self.compiler.choose(self.blocks[place], stock, inputs, args, kwargs)
        run = partial(within_call, inputs, stock)
        if not (torch.is_grad_enabled() and (self.recompute or savings.recompute)):
            return run(*args, **kwargs)
        # Saving the generator's state is a wait that no CUDA graph can hold.
        recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=self.draws_masks)
        if place >= savings.offloaded:
            return recomputed(run, *args, **kwargs)
        states = states_in(args, kwargs).contiguous()
        with offloading(states, call.offloaded) as call.offloaded:
            return recomputed(partial(_on_states, run, *with_states(torch.empty(0), args, kwargs)), states)


def _on_states(run: Callable[..., Any], args: Any, kwargs: dict[str, Any], states: Tensor) -> Any:
    args, kwargs = with_states(states, args, kwargs)
    return run(*args, **kwargs)


@contextmanager
def without_hub_kernels(model: Any) -> Iterator[None]:
    """With them, transformers resets modules' `forward` at each change of mode."""
    with ExitStack() as stack:
        if getattr(model, "use_kernels", False):
            model.set_use_kernels(False)
            stack.callback(model.set_use_kernels, True)
        yield
