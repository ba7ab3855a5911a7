"""Every place where truestep replaces a part of transformers for a while. Check these against each new version."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, core_model_loading, modeling_utils
from transformers.utils import chat_template_utils

from truestep.core.patching import assigned
from truestep.core.weights import HALF


def _read_as_stored(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
    tensor = stored[...]
    return tensor.to(device=device, dtype=None if tensor.dtype in HALF else dtype)


# By purpose: the owner, the name and what stands in. Where that is None, the caller gives it.
_PATCHES: dict[str, list[tuple[Any, str, Any]]] = {
    "loading": [
        # transformers builds an fp32 model, and casting a half-precision tensor to that would copy it.
        (core_model_loading, "_materialize_copy", _read_as_stored),
        # It would ask the hub, in the user's name, to convert a pickled model.
        (modeling_utils, "auto_conversion", lambda *args, **options: None),
    ],
    "saving": [
        # It loads a generation config with, say, a temperature and no `do_sample`, but refuses to save it.
        (GenerationConfig, "validate", lambda *args, **options: None),
        # To unwrap a model, accelerate imports DeepSpeed, which takes seconds and prints. Ours is never wrapped.
        (modeling_utils, "unwrap_model", lambda model: model),
    ],
    # It decides the names, the shards and the index of a model whose values are written later, block by block.
    "streaming": [(modeling_utils, name, None) for name in ("safe_save_file", "split_torch_state_dict_into_shards")],
    # It passes no function on to a chat template, so the clock is set where `strftime_now` reads it.
    "clock": [(chat_template_utils, "datetime", None)],
}


@contextmanager
def patched(purpose: str, **stand_ins: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, stand_in in _PATCHES[purpose]:
            stack.enter_context(assigned(owner, name, stand_in or stand_ins[name]))
        yield
