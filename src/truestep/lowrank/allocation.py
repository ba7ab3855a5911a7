"""Share a budget of parameters among layers, each next parameter going where it removes the most error."""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.lowrank.decomposition import Spectrum


class _Options(NamedTuple):
    """What one layer can be, cheapest first. The last option, None, is to stay dense."""

    ranks: list[int | None]
    costs: NDArray[np.int64]
    errors: NDArray[np.float64]


def budget(shapes: list[tuple[int, ...]], keep: float) -> int:
    """The parameters that `keep` allows matrices of these shapes, which must be enough for rank 1 in each."""
    total = sum(math.prod(shape) for shape in shapes)
    least = sum(min(sum(shape) + 1, math.prod(shape)) for shape in shapes)
    if keep * total < least:
        smallest = math.ceil(1e4 * least / total) / 1e4
        raise InputError(f"--keep {keep:g} leaves less than rank 1 for each layer. This model needs {smallest:g}.")
    return int(keep * total)


def allocate(spectra: Mapping[str, Spectrum], keep: float) -> dict[str, int | None]:
    """Each layer's rank, or None where it is better left dense."""
    options = {name: _options(spectrum) for name, spectrum in spectra.items()}
    chosen = dict.fromkeys(options, 0)
    left = budget([spectrum.weight.shape for spectrum in spectra.values()], keep)
    left -= sum(layer.costs[0] for layer in options.values())
    offers: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        """Queue the layer's best affordable step, which may pass over several ranks on its way to dense."""
        _, costs, errors = options[name]
        now = chosen[name]
        steps = np.arange(now + 1, np.searchsorted(costs, costs[now] + left, side="right"))
        if len(steps):
            slopes = (errors[steps] - errors[now]) / (costs[steps] - costs[now])
            heapq.heappush(offers, (slopes.min(), name, steps[slopes.argmin()]))

    for name in options:
        offer(name)
    while offers:
        _, name, step = heapq.heappop(offers)
        price = options[name].costs[step] - options[name].costs[chosen[name]]
        if price <= left:
            chosen[name], left = step, left - price
        offer(name)
    return {name: options[name].ranks[step] for name, step in chosen.items()}


def _options(spectrum: Spectrum) -> _Options:
    outputs, inputs = spectrum.weight.shape
    per_rank, dense = outputs + inputs + 1, outputs * inputs
    # Matrix kernels work in blocks of 8, so the ranks between cost as much time as the next multiple.
    stride = 8 if min(outputs, inputs) >= 256 else 1
    ranks = [rank for rank in range(1, (dense - 1) // per_rank + 1) if rank < stride or rank % stride == 0]
    remaining = spectrum.gains.flip(0).cumsum(0).flip(0).cpu().numpy()
    costs = np.array([*(rank * per_rank for rank in ranks), dense])
    return _Options([*ranks, None], costs, np.append(remaining[ranks], 0.0))
