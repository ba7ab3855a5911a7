"""Keyed randomness: every draw is a pure function of what it is for, so no generator has a state to carry."""

import zlib

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


def mix(key: Keys, values: NDArray[np.integer] | int) -> Keys:
    """Fold `values` into `key`, element by element, with the SplitMix64 generator's step and finaliser."""
    x = key + (np.atleast_1d(np.asarray(values, dtype=np.uint64)) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def derive(*parts: int | str) -> Keys:
    """One key, in an array of length 1, from parts such as (seed, "dropout", step)."""
    key = np.zeros(1, dtype=np.uint64)
    for part in parts:
        key = mix(key, zlib.crc32(part.encode()) if isinstance(part, str) else int(part))
    return key


def seed_from(*parts: int | str) -> int:
    return int(derive(*parts)[0]) >> 1


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(seed_from(*parts))
