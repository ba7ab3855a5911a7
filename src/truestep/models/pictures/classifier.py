"""Runs a model of pictures alone. They all have one size, so there is no padding to save."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.forward import Request
from truestep.core.patching import Wrapper, in_mode
from truestep.models.call import Call, current
from truestep.models.dropout import Site, drop, rate_names
from truestep.models.keyed import DropoutFunctions
from truestep.models.layout import Layout
from truestep.models.runner import Runner

_TOKENS = 128  # What a picture counts as in a micro-batch.


class PictureBatch(NamedTuple):
    pixel_values: Tensor
    keys: Tensor  # A column with each picture's dropout key.
    outputs: tuple[str, ...]
    targets: None = None


class PictureRunner(Runner):
    """Dropout is keyed. BatchNorm keeps its statistics, since a batch's would depend on the split."""

    name = "unpadded"

    def cost(self, tokens: int, sequences: int, longest: int) -> int:
        return sequences

    @property
    def token_budget(self) -> int:
        return super().token_budget // _TOKENS

    def inputs(self, layout: Layout, request: Request, targets: np.ndarray | None) -> PictureBatch:
        pixels = [view.processor.pixels(view.picture)["pixel_values"] for (view,) in layout.views]
        if len({one.shape for one in pixels}) > 1:
            raise InputError("this model's processor leaves pictures in different sizes. Choose another model.")
        return PictureBatch(
            self.upload(torch.cat(pixels).numpy()), self.upload(layout.token_keys[:, None]), request.outputs
        )

    def call_model(self, inputs: PictureBatch) -> Any:
        return self.model(pixel_values=inputs.pixel_values, return_dict=True)

    def rows_read(self, values: Tensor, inputs: PictureBatch) -> Tensor:
        return values

    def word_tables(self) -> list[nn.Module]:
        return []

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Dropout):
                yield module, partial(_drop, module, self.sites[module])
            elif isinstance(module, nn.modules.batchnorm._BatchNorm):
                yield module, partial(_with_kept_statistics, module)
            elif type(module).__name__.endswith("DropPath"):
                yield module, partial(_drop_path, module, Site(self.seed, name, name))
            elif names := rate_names(module):
                yield module, partial(_in_scope, module, Site(self.seed, name, name), names)
        yield from super().wrappers()


def _drop(module: nn.Dropout, site: Site, stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    if (call := current.call) is None or not module.training or module.p == 0:
        return stock(values)
    return _by_picture(call, site, values, module.p)


def _in_scope(module: nn.Module, site: Site, names: list[str], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Key the dropout that a module, such as attention, gets from one of torch's functions."""
    if (call := current.call) is None or not module.training or not any(getattr(module, name) for name in names):
        return stock(*args, **kwargs)
    with DropoutFunctions(partial(_by_picture, call, site)):
        return stock(*args, **kwargs)


def _by_picture(call: Call, site: Site, values: Tensor, rate: float) -> Tensor:
    rows = values.reshape(len(call.inputs.keys), -1)
    return drop(rows, rate, call.inputs.keys, site.columns(rows, site.count_use(call.uses))).view(values.shape)


def _drop_path(module: Any, site: Site, stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Drop a whole branch for some pictures, as stochastic depth does."""
    if (call := current.call) is None or not module.training or not module.drop_prob:
        return stock(values)
    ones = values.new_ones(len(values), 1)
    kept = drop(ones, module.drop_prob, call.inputs.keys, site.columns(ones, site.count_use(call.uses)))
    return values * kept.view(-1, *[1] * (values.ndim - 1))


def _with_kept_statistics(module: nn.Module, stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    with in_mode(module, training=False):
        return stock(values)
