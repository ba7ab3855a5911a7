"""Where the sequences of a micro-batch stand, and the keys of their randomness."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from truestep.core.examples import Example, Tokens
from truestep.core.keys import Keys, derive, mix
from truestep.core.pictures import views_of
from truestep.models.dropout import token_keys


class Layout:
    """Where each sequence of each pass stands, and the key of each of its tokens."""

    def __init__(self, examples: Sequence[Example], passes: int, key: Keys) -> None:
        self.sequences: list[Tokens] = [tokens for example in examples for tokens in example.sequences] * passes
        self.views = [views for example in examples for views in views_of(example)] * passes
        self.lengths = np.array([len(tokens.ids) for tokens in self.sequences])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.size = int(self.lengths.sum())
        self.positions = np.arange(self.size) - np.repeat(self.starts, self.lengths)
        self.first_pass_size = self.size // passes
        self.ids = np.concatenate([tokens.ids for tokens in self.sequences], dtype=np.int64)
        types = [tokens.types for tokens in self.sequences if tokens.types is not None]
        self.types = np.concatenate(types, dtype=np.int64) if types else None
        pairs = zip(self.starts, self.sequences, strict=True)
        read = [start + tokens.read for start, tokens in pairs if tokens.read is not None]
        self.read = np.concatenate(read, dtype=np.int64) if read else None  # None where the head pools.
        self.passes, self._examples, self._key = passes, examples, key

    @cached_property
    def sequence_keys(self) -> Keys:
        places = np.array([(example.row, at) for example in self._examples for at in range(len(example.sequences))])
        keys = mix(mix(self._key, places[:, 0]), places[:, 1])
        return np.concatenate([mix(keys, number) for number in range(self.passes)])

    @cached_property
    def token_keys(self) -> np.ndarray:
        return token_keys(mix(np.repeat(self.sequence_keys, self.lengths), self.positions))

    def shared_keys(self, rows: int) -> np.ndarray:
        """For the rows of a tensor that the whole batch shares, such as a table of relative positions."""
        return token_keys(mix(mix(self._key, derive("shared")), np.arange(rows)))

    def noise(self, width: int, bound: float) -> np.ndarray:
        """Uniform noise for the word embeddings of each token, and zeros for those of the first pass."""
        noise = np.zeros((self.size, width), dtype=np.float32)
        for start, length, key in zip(self.starts, self.lengths, self.sequence_keys, strict=True):
            if start >= self.first_pass_size:
                np.random.default_rng(int(key)).random(out=noise[start : start + length], dtype=np.float32)
        noise[self.first_pass_size :] = (2 * noise[self.first_pass_size :] - 1) * bound
        return noise


def extended(values: np.ndarray, rows: int, fill: int = 0) -> np.ndarray:
    """With rows of `fill` at the end, up to this many."""
    if len(values) == rows:
        return values
    return np.concatenate([values, np.full((rows - len(values), *values.shape[1:]), fill, dtype=values.dtype)])
