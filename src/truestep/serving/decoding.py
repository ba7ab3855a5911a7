"""What generating costs a causal model: the size of its cache, and the time for each token."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, StoppingCriteria, StoppingCriteriaList

from truestep.core.patching import assigned
from truestep.models.saving import quietly

_NEW_TOKENS = 16
_ROUNDS = 2


class _Clock(StoppingCriteria):
    """Notes when each token is there, and stops nothing."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        input_ids[0, -1].item()  # Taking a value to the host waits for a GPU to finish.
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def decoding_costs(model: Any, texts: Tensor) -> dict[str, float]:
    """For greedy generation of the last tokens of texts of this [batch, length]. Reading the prompt is not timed."""
    new = min(_NEW_TOKENS, texts.shape[1] - 1)
    prompts, steps = texts[:, : texts.shape[1] - new].to(model.device), list[float]()
    # With no end token, every text runs to its full length. The last token is chosen and never read, hence one more.
    endless = GenerationConfig(max_new_tokens=new + 1, use_cache=True, return_dict_in_generate=True)
    for _ in range(_ROUNDS):
        clock = _Clock()
        with assigned(model, "generation_config", endless), quietly():
            output = model.generate(
                prompts, attention_mask=torch.ones_like(prompts), stopping_criteria=StoppingCriteriaList([clock])
            )
        steps.extend(np.diff(clock.times))
    caches = [value for value in output.values() if isinstance(value, Cache)]
    held = sum(_bytes_in(vars(layer)) for cache in caches for layer in cache.layers)
    return {"cache_bytes_per_token": held / texts.numel(), "ms_per_token": 1000 * float(np.median(steps))}


def _bytes_in(value: Any) -> int:
    """Keys and values, or a recurrent layer's states. A counter is no part of them."""
    if isinstance(value, Tensor):
        return value.nbytes if value.is_floating_point() else 0
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sum(map(_bytes_in, parts))
