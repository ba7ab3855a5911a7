"""Text from a saved model: through the sampler, or transformers' `generate` for beams and encoder-decoders."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count, dropwhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
)

from truestep.core.errors import InputError
from truestep.core.keys import seed_from
from truestep.core.patching import assigned
from truestep.core.pictures import View
from truestep.data.tokens.languages import Languages
from truestep.models.architectures import is_encoder_decoder
from truestep.models.pictures.inputs import stock_inputs
from truestep.models.sampling.choice import choose
from truestep.models.sampling.lean import without_routing
from truestep.models.sampling.sampler import Decoding, Draw, Sample, Sampler
from truestep.models.saving import quietly
from truestep.models.settings import GenerationSettings

MAX_NEW_TOKENS = 512
_BATCH_SIZE = 16
_NOT_FINITE = "the model gives outputs that are not finite, so it has no answers. Train it with a lower --lr."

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


def decoding_for(
    model: Any, tokenizer: Any, end_of_turn: str, max_new_tokens: int, limit: int | None = None
) -> Decoding:
    """Say when an answer ends. The model's own sampling settings and penalties would change it unasked."""

    def has_ended(ids: list[int]) -> bool:
        return end_of_turn in tokenizer.decode(ids[-len(end_of_turn.encode()) - 1 :])

    limit, stops = limit or _length_of(model) or tokenizer.model_max_length, stop_tokens(model, tokenizer, end_of_turn)
    # Where a token ends the turn, its spelling is text like any other.
    by_text = None if end_of_turn in tokenizer.get_added_vocab() else has_ended
    # No answer could go on after a picture's token, which has no picture.
    stops += filter(None, [getattr(model.config, "image_token_id", None)])
    return Decoding(max_new_tokens, min(limit, 2**62), stops, has_ended=by_text)


def answer_text(ids: Sequence[int], tokenizer: Any, decoding: Decoding, end_of_turn: str, **options: bool) -> str:
    """Decode an answer without what ends it."""
    text = tokenizer.decode(_until(decoding.stops, list(ids))[0], **options)
    return text.partition(end_of_turn)[0] if decoding.has_ended else text


def generate(
    sampler: Sampler,
    tokenizer: Any,
    prompts: Prompts,
    end_of_turn: str,
    settings: GenerationSettings,
    views: Mapping[int, tuple[View, ...]] = {},
) -> dict[int, Answer]:
    """Continue each prompt with a causal model, up to the end of its turn."""
    model = sampler.model
    decoding = decoding_for(model, tokenizer, end_of_turn, settings.max_new_tokens or usual_limit(model))
    decoding = decoding._replace(temperature=settings.temperature, top_p=settings.top_p)
    answers = {row: Answer("", False) for row, prompt in prompts.items() if len(prompt) >= decoding.limit}
    draws = ((_draw(row, prompt, settings), row) for row, prompt in prompts.items() if row not in answers)
    rows = {draw._replace(views=views.get(row, ())): row for draw, row in draws}
    with torch.no_grad(), quietly():
        if (settings.beams or 1) > 1 and not hasattr(model, "generate"):
            raise InputError("an ONNX folder cannot search with --beams. Leave it out, or use the model itself.")
        is_ours = (sampler.uses_cache or not hasattr(model, "generate")) and (settings.beams or 1) == 1
        longest = max(map(len, prompts.values()), default=0) + decoding.max_new_tokens
        # transformers would hand a batch's pictures to the wrong beams.
        size = sampler.fitting(longest) if is_ours else 1 if any(views.values()) else _BATCH_SIZE
        for group in sampler.groups(list(rows), decoding, size):
            own = {rows[draw]: draw.prompt for draw in group}
            searched = _by_transformers(model, tokenizer, own, decoding, end_of_turn, settings, views)
            for row, sample in zip(own, sampler(group, decoding) if is_ours else searched, strict=True):
                if math.isnan(sample.entropy):
                    raise InputError(_NOT_FINITE)
                answers[row] = Answer(answer_text(sample.ids, tokenizer, decoding, end_of_turn), sample.is_finished)
    return answers


def _by_transformers(
    model: Any,
    tokenizer: Any,
    prompts: Prompts,
    decoding: Decoding,
    end_of_turn: str,
    settings: GenerationSettings,
    views: Mapping[int, Sequence[View]],
) -> Iterator[Sample]:
    """Search with beams, or run a model whose cache only its own `generate` can handle."""
    longest, stops = max(map(len, prompts.values())), list(decoding.stops)
    config = GenerationConfig(
        max_new_tokens=min(decoding.max_new_tokens, decoding.limit - longest),
        num_beams=settings.beams or 1,
        eos_token_id=stops,
        pad_token_id=stops[0],
        stop_strings=[end_of_turn] if decoding.has_ended else None,
    )
    for _, output in _outputs(
        model, tokenizer, prompts, config, settings, "left", [views.get(row, ()) for row in prompts]
    ):
        tokens, has_stopped = _until(stops, output[longest:])
        yield Sample(tokens, has_stopped or bool(decoding.has_ended and decoding.has_ended(tokens)))


def _draw(row: int, prompt: Sequence[int], settings: GenerationSettings) -> Draw:
    return Draw(tuple(prompt), seed_from(settings.seed, "sample", row, str(list(prompt))))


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


class _Chooser(LogitsProcessor):
    """Refuses logits that are not finite and, at a temperature, leaves only the token that the sampler would choose."""

    def __init__(self, prompts: Prompts, settings: GenerationSettings, device: torch.device) -> None:
        self.keys = torch.tensor([_draw(row, prompt, settings).key for row, prompt in prompts.items()], device=device)
        self.settings, self._positions = settings, count()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.amax(-1).isfinite().all():
            raise InputError(_NOT_FINITE)
        if not (temperature := self.settings.temperature):
            return scores
        tokens, _ = choose(scores, self.keys, next(self._positions), temperature, self.settings.top_p)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)


def _outputs(
    model: Any,
    tokenizer: Any,
    batch: Prompts,
    config: Any,
    settings: GenerationSettings,
    padding_side: str,
    views: Sequence[Sequence[View]] = (),
) -> Iterator[tuple[int, list[int]]]:
    prompts = [torch.tensor(prompt, device=model.device) for prompt in batch.values()]
    ids = pad_sequence(prompts, True, config.pad_token_id or 0, padding_side)
    real = pad_sequence([torch.ones_like(prompt) for prompt in prompts], True, 0, padding_side)
    samplers = LogitsProcessorList([_Chooser(batch, settings, model.device)])
    # Swapped in, not passed, because the model's own would fill in what this one leaves out.
    with assigned(model, "generation_config", config), without_routing(model), quietly():
        output = model.generate(
            ids, attention_mask=real, logits_processor=samplers, tokenizer=tokenizer, **stock_inputs(views, ids)
        )
    return zip(batch, output.tolist(), strict=True)


def _batches(prompts: Prompts) -> Iterator[Prompts]:
    """Of like length, the longest first."""
    rows = sorted(prompts, key=lambda row: -len(prompts[row]))
    for start in range(0, len(rows), _BATCH_SIZE):
        yield {row: prompts[row] for row in rows[start : start + _BATCH_SIZE]}


def _until(stops: Collection[int], tokens: list[int]) -> tuple[list[int], bool]:
    """The tokens before the first stop, and whether there is one."""
    end = next((at for at, token in enumerate(tokens) if token in stops), len(tokens))
    return tokens[:end], end < len(tokens)


def _length_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)
