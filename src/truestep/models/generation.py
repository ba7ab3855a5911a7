"""Text through transformers' `generate`: greedy, by beams or sampled. A prompt gets the same answer in any batch."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from truestep.core.keys import seed_from
from truestep.core.patching import assigned
from truestep.data.tokens.languages import Languages
from truestep.models.architectures import is_encoder_decoder
from truestep.models.saving import quietly
from truestep.models.settings import GenerationSettings

MAX_NEW_TOKENS = 512
_BATCH_SIZE = 16

Prompts = Mapping[int, Sequence[int]]  # Tokens by the row's number, which keys its samples.


class Answer(NamedTuple):
    text: str
    is_finished: bool  # Whether the model ended it, and no limit.


def stop_tokens(model: Any, tokenizer: Any, end_of_turn: str) -> list[int]:
    """The model's own end tokens, and the end of a turn if that is one token."""
    own = model.generation_config.eos_token_id
    stops = [tokenizer.get_added_vocab().get(end_of_turn), tokenizer.eos_token_id, *np.ravel(own).tolist()]
    return [token for token in dict.fromkeys(stops) if token is not None]


def usual_limit(model: Any) -> int:
    """The new tokens of an answer, unless the caller says. An encoder-decoder's `max_length` counts its start token."""
    if not is_encoder_decoder(model):
        return MAX_NEW_TOKENS
    own = model.generation_config
    return own.max_new_tokens or (own.max_length or MAX_NEW_TOKENS + 1) - 1


def generate(
    model: Any, tokenizer: Any, prompts: Prompts, end_of_turn: str, settings: GenerationSettings
) -> dict[int, Answer]:
    """A causal model's continuation of each prompt, up to the end of its turn."""
    limit, most = _length_of(model) or tokenizer.model_max_length, settings.max_new_tokens or usual_limit(model)
    stops = stop_tokens(model, tokenizer, end_of_turn)
    answers = {row: Answer("", False) for row, prompt in prompts.items() if len(prompt) >= limit}
    # Near the model's limit, a long prompt would take room from the short ones beside it.
    alone = [{row: prompt} for row, prompt in prompts.items() if limit - most < len(prompt) < limit]
    for batch in [*alone, *_batches({row: prompt for row, prompt in prompts.items() if len(prompt) <= limit - most})]:
        longest = max(map(len, batch.values()))
        # Not from the model's own, whose sampling settings and penalties would change the answers unasked.
        config = GenerationConfig(
            max_new_tokens=min(most, limit - longest),
            num_beams=settings.beams or 1,
            eos_token_id=stops,
            pad_token_id=stops[0],
            stop_strings=None if end_of_turn in tokenizer.get_added_vocab() else [end_of_turn],
        )
        for row, output in _outputs(model, tokenizer, batch, config, settings, "left"):
            tokens, has_stopped = _until(stops, output[longest:])
            text, closing = tokenizer.decode(tokens), ""
            if config.stop_strings:  # Where a token ends the turn, its spelling is text like any other.
                text, closing, _ = text.partition(end_of_turn)
            answers[row] = Answer(text, has_stopped or bool(closing))
    return answers


def teach_to_stop(model: Any, tokenizer: Any, end: int) -> None:
    """Give an encoder-decoder the end token that its targets have, and a start and a padding token if it has none."""
    config, generation = model.config, model.generation_config
    if end not in (stops := [token for token in np.ravel(generation.eos_token_id).tolist() if token is not None]):
        generation.eos_token_id = [end, *stops] if stops else end
    starts = (getattr(config.get_text_config(), "bos_token_id", None), tokenizer.bos_token_id, tokenizer.cls_token_id)
    usual = {"decoder_start_token_id": (*starts, end), "pad_token_id": (tokenizer.pad_token_id, end)}
    for name, tokens in usual.items() if config.get_text_config() is not config else ():
        known = (getattr(config, name, None), getattr(generation, name), *tokens)
        for holder in (config, generation):
            setattr(holder, name, next(token for token in known if token is not None))


def start_in_language(config: Any, model: Any, language: int, sample: Sequence[int]) -> None:
    """Set a generation config to begin as the decoder does in training, when it is given the target `sample`."""
    config.forced_bos_token_id = language if sample[0] == language else None
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if shift and shift(labels=torch.tensor([sample]))[0, 0] == language:  # mBART moves the last token to the front.
        config.decoder_start_token_id = language


def transduce(
    model: Any, tokenizer: Any, sources: Prompts, settings: GenerationSettings, marked: tuple[int, Any] | None = None
) -> dict[int, Answer]:
    """Generate an encoder-decoder's text for each source, in the language that is `marked` or else in its own.

    Its own generation config holds, where the settings do not speak.
    """
    config, most = copy.deepcopy(model.generation_config), settings.max_new_tokens or usual_limit(model)
    if marked:
        start_in_language(config, model, *marked)
    starts = {config.forced_bos_token_id, tokenizer.bos_token_id, tokenizer.cls_token_id}
    starts |= set(languages.ids.values()) if (languages := Languages.of(tokenizer)) else set()
    config.max_new_tokens, config.max_length = min(most, _length_of(model) or most), None
    config.min_length = min(config.min_length or 0, config.max_new_tokens)
    config.num_beams = 1 if settings.temperature else settings.beams or config.num_beams
    config.do_sample, config.num_return_sequences, config.return_dict_in_generate = False, 1, False
    answers, stops = {}, np.ravel(config.eos_token_id).tolist()
    for batch in _batches(sources):
        for row, output in _outputs(model, tokenizer, batch, config, settings, "right"):
            tokens, has_stopped = _until(stops, output[1:])  # BART's start token is its end token.
            is_forced = config.forced_eos_token_id is not None and len(tokens) == config.max_new_tokens - 1
            kept = [token for token in dropwhile(starts.__contains__, tokens) if token != tokenizer.pad_token_id]
            text = tokenizer.decode(kept).strip()
            answers[row] = Answer(text, has_stopped and not is_forced)
    return answers


class _Sampler(LogitsProcessor):
    """Adds Gumbel noise, after which the highest score is a sample. Each row has a generator of its own."""

    def __init__(self, prompts: Prompts, settings: GenerationSettings, device: torch.device) -> None:
        self.warpers = LogitsProcessorList([TemperatureLogitsWarper(settings.temperature)])
        if settings.top_p < 1:
            self.warpers.append(TopPLogitsWarper(settings.top_p))
        seeds = (seed_from(settings.seed, "sample", row, str(list(prompt))) for row, prompt in prompts.items())
        self.generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        draws = torch.stack([scores.new_empty(scores.shape[1]).exponential_(generator=one) for one in self.generators])
        # From the highest, so that a temperature near 0 cannot overflow.
        warped = self.warpers(input_ids, scores - scores.amax(-1, keepdim=True))
        return warped - draws.clamp(min=torch.finfo(draws.dtype).tiny).log()


def _outputs(
    model: Any, tokenizer: Any, batch: Prompts, config: Any, settings: GenerationSettings, padding_side: str
) -> Iterator[tuple[int, list[int]]]:
    prompts = [torch.tensor(prompt, device=model.device) for prompt in batch.values()]
    ids = pad_sequence(prompts, True, config.pad_token_id or 0, padding_side)
    real = pad_sequence([torch.ones_like(prompt) for prompt in prompts], True, 0, padding_side)
    samplers = LogitsProcessorList([_Sampler(batch, settings, model.device)] if settings.temperature else [])
    # Swapped in, not passed, because the model's own would fill in what this one leaves out.
    with assigned(model, "generation_config", config), without_routing(model), quietly():
        output = model.generate(ids, attention_mask=real, logits_processor=samplers, tokenizer=tokenizer)
    return zip(batch, output.tolist(), strict=True)


def without_routing(model: Any) -> AbstractContextManager[Any]:
    """Turn off a mixture's balance loss, which fails on the one token that a step of generation has."""
    config = model.config.get_text_config()
    return assigned(config, "output_router_logits", False) if hasattr(config, "output_router_logits") else nullcontext()


def _batches(prompts: Prompts) -> Iterator[Prompts]:
    """Of like length, the longest first."""
    rows = sorted(prompts, key=lambda row: -len(prompts[row]))
    for start in range(0, len(rows), _BATCH_SIZE):
        yield {row: prompts[row] for row in rows[start : start + _BATCH_SIZE]}


def _until(stops: Sequence[int], tokens: list[int]) -> tuple[list[int], bool]:
    """The tokens before the first stop, and whether there is one."""
    end = next((at for at, token in enumerate(tokens) if token in stops), len(tokens))
    return tokens[:end], end < len(tokens)


def _length_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)
