"""Chooses each sequence's next token, with noise that is a pure function of the sequence's key and the position.

It is the Gumbel-max trick in two rounds: among blocks of the vocabulary, then within the block that has won. That takes
a few hundred random numbers and not one for each token. Unlike a search in the cumulative sum, it rarely gives another
token when the logits round otherwise.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256
# SplitMix64's constants, as in `keys.mix`. torch multiplies signed integers alone.
_STEP, *_FACTORS = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def choose(logits: Tensor, keys: Tensor, position: int, temperature: float, top_p: float = 1) -> tuple[Tensor, Tensor]:
    """Return a token for each row, and the entropy that it was drawn with. That is NaN where the logits are."""
    if not temperature:
        highest, tokens = logits.max(-1)
        return tokens, 0 * highest
    # From the highest, so that a temperature near 0 cannot overflow.
    scaled = logits if temperature == 1 else (logits - logits.amax(-1, keepdim=True)) / temperature
    log_chances = scaled.log_softmax(-1).clamp_(min=-200)
    chances = log_chances.exp()
    entropy = -log_chances.mul_(chances).sum(-1)
    if top_p < 1:
        ordered = chances.sort(descending=True).values
        least = ordered.masked_fill(ordered.cumsum(-1) - ordered >= top_p, 1).amin(-1, keepdim=True)
        chances = chances.masked_fill(chances < least, 0)
    if missing := -chances.shape[1] % _BLOCK:
        chances = F.pad(chances, (0, missing))
    blocks = chances.unflatten(1, (-1, _BLOCK))
    waits = _exponentials(keys, position, blocks.shape[1] + _BLOCK)
    block = (blocks.sum(-1) / waits[:, _BLOCK:]).argmax(-1)
    within = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + (within / waits[:, :_BLOCK]).argmax(-1), entropy


def _exponentials(keys: Tensor, position: int, count: int) -> Tensor:
    """Draw [keys, count] numbers from the exponential distribution. Every device gives the same bits."""
    x = keys[:, None] + torch.arange(position * count + 1, (position + 1) * count + 1, device=keys.device) * _STEP
    for shift, factor in zip((30, 27), _FACTORS, strict=True):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return -((((x >> 41) & (2**23 - 1)).float() + 0.5) / 2**23).log()
