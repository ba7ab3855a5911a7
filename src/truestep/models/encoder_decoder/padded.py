"""Any encoder-decoder, called as its documentation says, with keyed dropout.

An example has two sequences: the source, and the target, whose positions are read. The runner shifts the target.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.examples import IGNORED, Integers
from truestep.core.forward import Request
from truestep.core.patching import Wrapper, assigned
from truestep.models.call import calling, current
from truestep.models.dropout import Site
from truestep.models.encoder_decoder.side import KeyedDraws, Side
from truestep.models.layout import Layout
from truestep.models.runner import Runner


class Pairs(NamedTuple):
    source: Side
    target: Side
    read: Tensor  # Among the places of the target's side, row after row.
    targets: Tensor | None
    outputs: tuple[str, ...]


class PaddedPairRunner(Runner):
    name = "padded"

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        decoder = model.get_decoder()  # That of an EncoderDecoderModel has the head too.
        self.stacks = {"source": model.get_encoder(), "target": getattr(decoder, "base_model", decoder)}
        scopes = {*self.stacks.values(), *self.blocks}
        self._scopes = {one: Site(self.seed, name, name) for name, one in model.named_modules() if one in scopes}

    def cost(self, tokens: int, sequences: int, longest: int) -> int:
        return sequences * longest

    def inputs(self, layout: Layout, request: Request, targets: np.ndarray | None) -> Pairs:
        if request.reads_tokens:
            raise InputError("an encoder-decoder's hidden states cannot be matched. Give --teacher-hidden-weight 0.")
        assert layout.read is not None
        source_lengths, target_lengths = layout.lengths[::2], layout.lengths[1::2]
        in_target = np.repeat(np.arange(len(layout.lengths)) % 2 == 1, layout.lengths)
        step_key = abs(int(layout.shared_keys(1)[0]))

        def side(ids: Integers, own: np.ndarray, lengths: Integers, noise: np.ndarray | None = None) -> Side:
            return Side(
                ids=self.upload(self.arranged(ids, lengths, self.padding or 0)),
                keys=self.upload(self.arranged(layout.token_keys[own], lengths, 1)),
                step_key=step_key,
                noise=None if noise is None else self.upload(self.arranged(noise[own], lengths)),
                mask=self.upload(self.arranged(np.ones_like(ids), lengths)),
            )

        source = side(layout.ids[~in_target], ~in_target, source_lengths, self.noise(layout, request))
        target = side(self._decoder_inputs(layout.ids[in_target], target_lengths), in_target, target_lengths)
        places = np.flatnonzero(self.arranged(in_target[in_target], target_lengths))
        read = places[np.cumsum(in_target)[layout.read] - 1]
        return Pairs(source, target, self.upload(read), self.upload(targets), request.outputs)

    def arranged(self, values: np.ndarray, lengths: Integers, fill: int = 0) -> np.ndarray:
        """From a value for each token of one side to the shape that the model takes."""
        return _padded(values, lengths, fill)

    def call_model(self, inputs: Pairs) -> Any:
        output = self.model(
            input_ids=inputs.source.ids,
            attention_mask=inputs.source.mask,
            decoder_input_ids=inputs.target.ids,  # Its padding comes last, where no real token looks.
            use_cache=False,
            return_dict=True,
        )
        if current.call is not None and current.call.loss is not None:
            output.logits = output.logits.flatten()[0]  # BART has added its bias to the loss, as if that were logits.
        return output

    def rows_read(self, values: Tensor, inputs: Pairs) -> Tensor:
        return values.flatten(0, 1).index_select(0, inputs.read)

    def word_tables(self) -> list[nn.Module]:
        return list(dict.fromkeys(stack.get_input_embeddings() for stack in self.stacks.values()))

    def output_bias(self) -> Tensor | None:
        bias = getattr(self.model, "final_logits_bias", None)
        return super().output_bias() if bias is None else bias[0]

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        # Inside the wrapper that recomputes a block, so that it runs again too.
        yield from ((block, partial(self._in_block, block)) for block in self.blocks)
        yield from super().wrappers()
        yield from ((stack, partial(self._in_stack, side, stack)) for side, stack in self.stacks.items())

    def changes(self) -> Iterator[AbstractContextManager[None]]:
        yield from super().changes()
        # Each of T5's stacks has a copy of the config.
        configs = {id(module.config): module.config for module in (self.model, *self.stacks.values())}
        for config in configs.values():
            yield assigned(config, "_attn_implementation_internal", self.attention())

    def attention(self) -> str:
        """The fused kernels draw their own dropout masks."""
        return "eager"

    def _decoder_inputs(self, labels: Integers, lengths: Integers) -> Integers:
        """As the model makes them from labels. mBART, for one, starts from a target's last token."""
        table = torch.from_numpy(_padded(labels, lengths, IGNORED))
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            shifted = self.model.prepare_decoder_input_ids_from_labels(labels=table)
        else:
            shifted = F.pad(table[:, :-1], (1, 0), value=self.model.config.decoder_start_token_id)
        return shifted[table != IGNORED].numpy()

    def _in_stack(self, side: str, stack: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (call := current.call) is None:
            return stock(*args, **kwargs)
        with calling(getattr(call.inputs, side)._replace(site=self._scopes[stack])), _keyed(stack.training):
            return stock(*args, **kwargs)

    def _in_block(self, block: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (call := current.call) is None:
            return stock(*args, **kwargs)
        # In the backward pass, a block runs without its stack around it.
        with calling(call.inputs._replace(site=self._scopes[block])), _keyed(block.training):
            return stock(*args, **kwargs)


def _keyed(needed: bool) -> AbstractContextManager[Any]:
    return KeyedDraws() if needed else nullcontext()


def _padded(values: np.ndarray, lengths: Integers, fill: int) -> np.ndarray:
    real = np.arange(lengths.max()) < lengths[:, None]
    table = np.full((*real.shape, *values.shape[1:]), fill, dtype=values.dtype)
    table[real] = values
    return table
