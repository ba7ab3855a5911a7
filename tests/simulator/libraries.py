"""Kernels that come from outside torch: bitsandbytes' 4-bit weights, and truestep's attention in Triton."""

import sys
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from unittest import mock

import torch

from simulator import attention, operators

_libraries = []


def install():
    sys.modules["deepspeed"] = None  # It looks for CUDA's toolkit when it is imported.
    if find_spec("bitsandbytes"):
        _install_four_bits()
    stand_in = ModuleType("truestep.models.packed.triton_attention")
    stand_in.forward, stand_in.backward = _triton_forward, _triton_backward
    sys.modules[stand_in.__name__] = stand_in


def _install_four_bits():
    """Its CUDA back end is not loaded. Each unpacking is one kernel, as it is there."""
    from truestep.models.quantized import _library  # It keeps the import from fetching a kernel.

    with mock.patch("torch.cuda.is_available", return_value=False):
        _library()

    _libraries.append(library := torch.library.Library("bitsandbytes", "IMPL"))
    for name in ("dequantize_4bit", "dequantize_blockwise"):
        library.impl(name, partial(operators.run, getattr(torch.ops.bitsandbytes, name).default), "CUDA")


def _triton(query, key, value, sinks, sequences, pattern, scale, dropout, errors=None):
    inputs = [tensor.contiguous() for tensor in (query, key, value, sinks) if tensor is not None]
    options = vars(pattern) | (dropout._asdict() if dropout else {}) | {"scale": scale}
    options["boundaries"] = sequences.boundaries
    return attention.variable_length("triton_attention", inputs, sequences.longest, errors, **options)


def _triton_forward(query, *rest):
    return _triton(query, *rest), query.new_empty(query.shape[1::-1], dtype=torch.float32)


def _triton_backward(errors, output, logsumexp, *rest):
    return _triton(*rest, errors=errors)
