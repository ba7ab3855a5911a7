"""From a user's items to a batch, for a model that takes token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from truestep.api.supervised import LABEL_KEYS, Supervised
from truestep.core.errors import InputError
from truestep.core.examples import IGNORED
from truestep.engine.loader import Collate
from truestep.engine.tensors import pad_alike


def choose_collate(model: nn.Module, given: Collate | None, tokenizer: Any, max_length: int | None) -> Collate:
    if given is None:
        return PaddingCollate(model, tokenizer, max_length)
    return _OnlyInputs(given, Supervised(model).names) if type(given).__module__.startswith("transformers.") else given


class _OnlyInputs:
    """transformers' collators count on its Trainer to remove the columns that the model does not take."""

    def __init__(self, collate: Collate, names: set[str]) -> None:
        self.collate, self.names = collate, {*names, *LABEL_KEYS, "special_tokens_mask"}

    def __call__(self, items: list[Any]) -> Any:
        if isinstance(items[0], Mapping):
            items = [{key: value for key, value in item.items() if key in self.names} for item in items]
        return self.collate(items)


class PaddingCollate:
    """torch's default, except that dicts of token lists are padded, and a `text` (and `text_pair`) is tokenised."""

    def __init__(self, model: nn.Module, tokenizer: Any, max_length: int | None) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self.takes_tokens = getattr(model, "main_input_name", None) == "input_ids"
        holders = (getattr(model, "config", None), tokenizer)
        self.padding = next((pad for one in holders if (pad := getattr(one, "pad_token_id", None)) is not None), 0)

    def __call__(self, items: Sequence[Any]) -> Any:
        if not isinstance(items[0], Mapping):
            return default_collate(list(items))
        if self.tokenizer is not None and "input_ids" not in items[0] and "text" in items[0]:
            items = [self._tokenised(dict(item)) for item in items]
        if "input_ids" not in items[0]:
            if self.takes_tokens:
                raise InputError(
                    f"the model takes input_ids, and the items have {', '.join(items[0])}. "
                    'Tokenise them, or call the column "text" and give a tokenizer.'
                )
            return default_collate([dict(item) for item in items])
        batch = {key: self._stack(key, [item[key] for item in items]) for key in items[0]}
        if "attention_mask" not in batch and len({len(item["input_ids"]) for item in items}) > 1:
            batch["attention_mask"] = self._stack("", [[1] * len(item["input_ids"]) for item in items])
        return batch

    def _tokenised(self, item: dict[str, Any]) -> dict[str, Any]:
        texts = item.pop("text"), item.pop("text_pair", None)
        return item | dict(self.tokenizer(*texts, truncation=True, max_length=self.max_length))

    def _stack(self, key: str, values: list[Any]) -> Any:
        fill = self.padding if key == "input_ids" else IGNORED if key in LABEL_KEYS else 0
        if not _is_numeric(values[0]):
            return [str(value) for value in values]  # A column that is only carried along.
        if isinstance(values[0], list) and values[0] and isinstance(values[0][0], list):
            values = [self._stack(key, rows) for rows in values]  # One sequence for each choice.
        tensors = [torch.as_tensor(np.float32(value) if isinstance(value, float) else value) for value in values]
        dtype = next((tensor.dtype for tensor in tensors if tensor.numel()), torch.int64)
        tensors = [tensor if tensor.numel() else tensor.to(dtype) for tensor in tensors]  # torch takes [] for floats.
        return torch.stack(pad_alike(tensors, fill, from_dimension=0))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value[:1]))
    return not isinstance(value, str | Mapping | None)
