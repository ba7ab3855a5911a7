"""Changes to a loaded model's layers, in one stated order. Every parameter keeps its stock name and its role."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from torch import nn

from truestep.core.messages import Note

WeightRole = Literal["matrix", "embedding", "output", "vector"]
_RECORD = "_truestep_transforms"  # On the model: the last stage, and the parameters' origins.


class Stage(IntEnum):
    """The order. Each stage works on the layers that those before it leave."""

    QUANTISING = 1
    AVERAGING = 2
    WINDOW = 3
    SHARED_HEADS = 4
    FACTORS = 5
    ADAPTERS = 6


class Transform(NamedTuple):
    stage: Stage
    apply: Callable[[Any], Iterable[Note] | None]  # Changes the model in place.


class Origin(NamedTuple):
    name: str  # Of the stock model's parameter that this one is, replaces or adapts.
    role: WeightRole


def transform(model: nn.Module, *transforms: Transform) -> list[Note]:
    """Apply the transforms in the order of their stages, and return their notes."""
    notes: list[Note] = []
    for stage, apply in sorted(transforms, key=lambda one: one.stage):
        if stage < (last := vars(model).get(_RECORD, (stage,))[0]):
            raise ValueError(f"the {stage.name} stage cannot follow {last.name}.")
        before = origins(model)
        notes.extend(apply(model) or ())
        vars(model)[_RECORD] = stage, before
    return notes


def forget_transforms(model: nn.Module) -> None:
    """Take the model for a stock one again, as it is once its adapters are merged."""
    vars(model).pop(_RECORD, None)


def origins(model: nn.Module) -> dict[str, Origin]:
    """Find each parameter's origin, by its present name. A new one takes after the layer in whose place it stands."""
    known: dict[str, Origin] = vars(model).get(_RECORD, (None, {}))[1]
    matrices = {name.rpartition(".")[0]: origin for name, origin in reversed(known.items()) if origin.role != "vector"}
    body = set(getattr(model, "base_model", model).modules())

    def origin(name: str, weight: nn.Parameter) -> Origin:
        *path, leaf = name.split(".")
        layers = [".".join(path[:end]) for end in range(len(path), 0, -1)]
        same = next(filter(None, (known.get(f"{layer}.{leaf}") for layer in layers[:2])), None)
        found = same or next(filter(None, map(matrices.get, layers)), None)
        if weight.ndim <= 1:  # Biases and norms are told by their shape, since names differ from model to model.
            return Origin(found.name if found else name, "vector")
        owner = model.get_submodule(".".join(path))
        role: WeightRole = "embedding" if isinstance(owner, nn.Embedding) else "matrix" if owner in body else "output"
        return found or Origin(name, role)

    return {name: origin(name, weight) for name, weight in model.named_parameters()}
