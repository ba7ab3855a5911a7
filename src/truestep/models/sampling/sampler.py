"""Samples answers from a causal model as it is, in groups of sequences that fit in memory."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from truestep.core.devices import is_out_of_memory, upload
from truestep.core.errors import first_line
from truestep.core.pictures import View
from truestep.models.embedded import embedded_tokens
from truestep.models.sampling.choice import choose
from truestep.models.sampling.decoders import Cached, Whole
from truestep.models.sampling.lean import sampling

_MOST_SEQUENCES = {"cuda": 1024}
_MOST_ELSEWHERE = 64  # A CPU's matrix products are near their peak rate from here on.
_MOST_UNCACHED = 4  # Each then has logits for all of its tokens.
_TOKENS_UNSEEN = 16  # A GPU runs so many steps before the host looks for answers that have ended.
_ENDED_SHARE = 1 / 8  # Taking sequences out copies the cache, which pays from this share on.


class Draw(NamedTuple):
    """One answer to sample."""

    prompt: tuple[int, ...]
    key: int  # 64 bits, from which all of its noise follows.
    views: tuple[View, ...] = ()  # The prompt's pictures.

    @property
    def start(self) -> tuple[Any, ...]:
        """What draws share if their prompt is computed once."""
        return self.prompt, *(view.picture.digest for view in self.views)


class Decoding(NamedTuple):
    max_new_tokens: int
    limit: int  # Of a prompt and its answer together.
    stops: Collection[int]
    temperature: float = 1.0
    top_p: float = 1.0
    # Where a text ends a turn, and no token: whether these tokens have it.
    has_ended: Callable[[list[int]], bool] | None = None


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # With the end token.
    is_finished: bool = False  # Whether the model ended it, and no limit.
    entropy: float = 0.0  # The sum over its tokens. NaN if the model's logits were not finite.


class Sampler:
    """`together` takes whether this process has an answer left, and tells whether any has, where all must keep step."""

    def __init__(self, model: Any, device: torch.device, together: Callable[[bool], bool] | None = None) -> None:
        self.model, self.device, self.together = model, device, together
        self.fault: str | None = None  # Why the model's cache is not used.

    def groups(self, draws: Sequence[Draw], decoding: Decoding, size: int) -> list[list[Draw]]:
        """Put draws of like length together, the longest first. One prompt's stay together if they fit."""
        ordered = sorted(draws, key=lambda draw: (-len(draw.prompt), draw.start, draw.key))
        size = size if self.fault is None else min(size, _MOST_UNCACHED)
        groups: list[list[Draw]] = []
        for (prompt, *_), alike in groupby(ordered, key=lambda draw: draw.start):
            own = list(alike)
            # Near the limit, a long prompt's padding would take room from a short one.
            longest = len(groups[-1][0].prompt) if groups else 0
            is_tight = longest > len(prompt) and longest + decoding.max_new_tokens > decoding.limit
            if groups and len(groups[-1]) + len(own) <= size and not is_tight:
                groups[-1] += own
            else:
                groups += [own[start : start + size] for start in range(0, len(own), size)]
        return groups

    def fitting(self, length: int, free: float | None = None) -> int:
        """Count the sequences of this length that can run together. `free` is the bytes beside the weights on a GPU."""
        config, on_gpu = self.model.config.get_text_config(), self.device.type == "cuda"
        heads, width = getattr(config, "num_attention_heads", None) or 1, getattr(config, "hidden_size", 4096)
        head_width = getattr(config, "head_dim", None) or width // heads
        cached = 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_width
        depth = getattr(config, "num_hidden_layers", 32)
        each = 4 * (length * (cached * depth + 8 * width) + 4 * config.vocab_size)  # The cache, a block, the logits.
        room = (free or torch.cuda.mem_get_info(self.device)[0]) / 2 if on_gpu else psutil.virtual_memory().total / 8
        return int(np.clip(room / each, 1, _MOST_SEQUENCES.get(self.device.type, _MOST_ELSEWHERE)))

    @cached_property
    def uses_cache(self) -> bool:
        """Try the cache against whole passes, with padding, a repeated prompt and a sequence that leaves."""
        size = embedded_tokens(self.model)
        prompts, logits = [np.arange(5, 5 + length) % size for length in (6, 3)], []
        try:
            for kind in (Cached, Whole):
                decoder = kind(self.model, self.device, 16)
                with sampling(self.model):
                    first = decoder.start(prompts, np.array([0, 1, 1]))
                    second = decoder.step(upload(np.array([7, 8, 9]) % size, self.device))
                    decoder.keep(upload(np.array([0, 2]), self.device))
                    third = decoder.step(upload(np.array([6, 5]) % size, self.device))
                logits.append(torch.cat([first, second, third]))
            error = ((logits[0] - logits[1]).norm() / logits[1].norm()).item()
            is_exact = self.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
            self.fault = f"differs by {error:.1g}" if error > (1e-3 if is_exact else 0.1) else None
        except Exception as failure:  # Whatever stops the fast path, whole passes are there.
            if is_out_of_memory(failure):
                raise
            self.fault = f"fails ({first_line(failure)})"
        return self.fault is None

    def __call__(self, draws: Sequence[Draw], decoding: Decoding) -> list[Sample]:
        """Sample one group. The caller turns gradients and dropout off."""
        decoder = (Cached if self.uses_cache else Whole)(self.model, self.device, decoding.limit)
        distinct = {draw.start: draw for draw in draws}
        places = {start: place for place, start in enumerate(distinct)}
        prompts, views = [np.array(one.prompt) for one in distinct.values()], [one.views for one in distinct.values()]
        room = [min(decoding.max_new_tokens, decoding.limit - len(draw.prompt)) for draw in draws]
        samples, rows = [Sample() for _ in draws], list(range(len(draws)))
        keys = upload(np.array([draw.key for draw in draws], dtype=np.uint64).view(np.int64), self.device)
        interval, unseen = 1 if self.device.type == "cpu" else _TOKENS_UNSEEN, []
        most = decoding.max_new_tokens if self.together else max(room)

        def is_open(row: int) -> bool:
            return not samples[row].is_finished and len(samples[row].ids) < room[row]

        with sampling(self.model):
            logits = decoder.start(prompts, np.array([places[draw.start] for draw in draws]), views)
            for position in range(most):
                tokens, entropy = choose(logits, keys, position, decoding.temperature, decoding.top_p)
                unseen.append(torch.stack([tokens.float(), entropy]))  # fp32 holds any id below 16 million.
                if len(unseen) == interval or position + 1 == most:
                    by_row = torch.stack(unseen, 2).tolist()  # The one wait for the device.
                    for row, *own in zip(rows, *by_row, strict=True):
                        _extend(samples[row], zip(*own, strict=True), room[row], decoding)
                    unseen, kept = [], [place for place, row in enumerate(rows) if is_open(row)]
                    if not (self.together or bool)(bool(kept)):
                        break
                    if len(kept := kept or [0]) <= (1 - _ENDED_SHARE) * len(rows):
                        decoder.keep(staying := upload(np.array(kept), self.device))
                        rows, keys, tokens = [rows[place] for place in kept], keys[staying], tokens[staying]
                logits = decoder.step(tokens)
        return samples


def _extend(sample: Sample, steps: Iterable[tuple[float, ...]], room: int, decoding: Decoding) -> None:
    for token, entropy in steps:
        if sample.is_finished or len(sample.ids) >= room:
            return
        sample.ids.append(int(token))
        sample.entropy += entropy
        sample.is_finished = token in decoding.stops or bool(decoding.has_ended and decoding.has_ended(sample.ids))
