"""Tells the tokens whose rows a model has never learnt. Adapters cannot make up for those, so the rows train too."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.core.examples import Example, Integers
from truestep.data.corpus.sequences import Corpus
from truestep.data.tokens.framing import framing_of
from truestep.data.tokens.store import ExampleStore
from truestep.models.embedded import embedded_tokens
from truestep.models.slabs import slabs

# Of a usual row's length. SmolLM2's <|im_end|> is 0.015 from its neighbour before tuning and 0.14 after.
_LEAST_DISTANCE = 0.05
_CHANCE = 6  # Standard deviations. Among a million random directions, the nearest is about five away.


def can_end_with(model: Any, token: int) -> bool:
    """Tell whether the config names the token as an end, and the output layer can tell it from the others."""
    is_named = token in np.ravel(model.config.get_text_config().eos_token_id).tolist()
    return is_named and not _neighbours(model.get_output_embeddings().weight, [token])[0].item()


def unlearnt_tokens(model: Any, tokenizer: Any, examples: Iterable[Example]) -> list[int]:
    """List the added tokens in these examples that have a twin or no kin, in either of the model's tables."""
    framing, count = framing_of(tokenizer).pattern, embedded_tokens(model)
    added = [
        token
        for text, token in tokenizer.get_added_vocab().items()
        if text.strip() and not framing.fullmatch(text) and token < count and token != tokenizer.unk_token_id
    ]
    if not (tokens := _used(added, examples)):
        return []
    tables = {table.weight for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table}
    signs = torch.stack([sign for table in tables for sign in _neighbours(table, tokens)]).any(0)
    return [token for token, is_unlearnt in zip(tokens, signs.tolist(), strict=True) if is_unlearnt]


def _neighbours(table: Tensor, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """Tell which rows have a twin, and which are no nearer to any other than a random one would be.

    Tokens that training never saw all get the same gradient, and new ones start at the mean or at random.
    """
    table = table.detach()
    own, mean = table[tokens].float(), table.mean(0, keepdim=True, dtype=torch.float32)
    parts = [
        (torch.cdist(own, rows), F.normalize(own) @ F.normalize(rows).T, rows.norm(dim=1))
        for _, rows in slabs(table, torch.float32)
    ]
    distances, cosines, lengths = (torch.cat(part, -1) for part in zip(*parts, strict=True))
    # The nearest is the row itself.
    nearest = torch.cat([distances, torch.cdist(own, mean)], 1).kthvalue(2).values
    likest = cosines.topk(2).values[:, 1]
    return nearest <= _LEAST_DISTANCE * lengths.median(), likest < _CHANCE / math.sqrt(table.shape[1])


def _used(tokens: Collection[int], examples: Iterable[Example]) -> list[int]:
    parts: Iterable[Integers]
    if isinstance(examples, Corpus | ExampleStore):
        parts = (examples.tokens[start : start + 2**24] for start in range(0, len(examples.tokens), 2**24))
    else:
        parts = (sequence.ids for example in examples for sequence in example.sequences)
    wanted, found = np.zeros(max(tokens, default=0) + 2, dtype=bool), set[int]()
    wanted[list(tokens)] = True
    for ids in parts if tokens else ():
        found.update(ids[wanted.take(ids, mode="clip")].tolist())
    return sorted(found)
