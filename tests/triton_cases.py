"""Kinds of attention for the fused kernels. As a script, it puts the Triton kernel through them and prints JSON.

That takes a process of its own, since Triton decides whether to interpret or to compile when it is imported.
"""

import json
import sys
from unittest import mock

import torch
from simulator.attention import plain

from truestep.models.dropout import attention_columns
from truestep.models.packed.band import Pattern
from truestep.models.packed.fused import Dropout, Sequences

BOUNDARIES = torch.tensor([0, 1, 1, 40, 180], dtype=torch.int32)  # One token, none, part of a tile, and three tiles.
CASES = {
    "dropout": {"pattern": Pattern(False, None), "rate": 0.3},
    "causal-capped-grouped": {"pattern": Pattern(True, None, softcap=1.5), "key_heads": 1, "rate": 0.1},
    "causal-window-sinks": {"pattern": Pattern(True, 20), "sinks": True},
    "global-first": {"pattern": Pattern(False, 9, global_first=True), "rate": 0.1},
    "window": {"pattern": Pattern(False, 66), "widths": (24, 8)},
    "wide": {"pattern": Pattern(True, None, softcap=50.0), "widths": (256, 256), "heads": 1, "key_heads": 1},
    "latent": {"pattern": Pattern(True, None), "widths": (192, 128), "heads": 1, "key_heads": 1},
}


def arguments(dtype, pattern, rate=0.0, heads=2, key_heads=2, widths=(16, 16), sinks=False, device="cpu"):
    torch.manual_seed(0)
    tokens, longest = int(BOUNDARIES[-1]), 150
    shapes = (heads, widths[0]), (key_heads, widths[0]), (key_heads, widths[1])
    tensors = [torch.randn(tokens, *shape).to(device, dtype) for shape in shapes]
    keys = (torch.randint(-(2**31), 2**31, (tokens, 1), dtype=torch.int32) | 1).to(device)
    dropout = Dropout(rate, keys, attention_columns((7, 0, 1), heads, longest, keys.device)) if rate else None
    sinks = torch.randn(heads).to(device) if sinks else None
    return *tensors, sinks, Sequences(BOUNDARIES.to(device), longest), pattern, widths[0] ** -0.5, dropout


def worst_error(kernel, given):
    """Compare the output and each gradient with those of the plain formula."""
    *tensors, _, pattern, scale, dropout = given
    leaves = [tensor.to("cpu", torch.float32, copy=True).requires_grad_() for tensor in tensors if tensor is not None]
    options = vars(pattern) | {"sinks": [*leaves, None][3]}
    if dropout:
        options |= {"rate": dropout.rate, "keys": dropout.keys.cpu(), "columns": dropout.columns.cpu()}
    expected = plain(*leaves[:3], BOUNDARIES, scale, **options)
    errors = torch.randn_like(expected).to(tensors[0])
    gradients = torch.autograd.grad(expected, leaves, errors.cpu().float())
    output, logsumexp = kernel.forward(*given)
    pairs = zip((output, *kernel.backward(errors, output, logsumexp, *given)), (expected, *gradients), strict=True)
    return torch.stack([(ours.cpu() - right).norm() / right.norm() for ours, right in pairs]).max().item()


def interpret(module):
    """Triton's interpreter has no bf16."""
    return {
        name: [worst_error(module, arguments(dtype, **case)) for dtype in (torch.float32, torch.float16)]
        for name, case in CASES.items()
    }


def compile_ahead(module):
    """Build the three kernels for an H100 and for a consumer GPU, and return the shared memory that each takes."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    shared = []

    def build(kernel, *values, grid, warmup, num_warps, num_stages, **constants):
        given = dict(zip(kernel.arg_names, values, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        types = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
        aligned = {(place,): [["tt.divisibility", 16]] for place, one in enumerate(values) if torch.is_tensor(one)}
        source = triton.compiler.ASTSource(kernel, types, constants, aligned)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        shared.append(triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared)

    with mock.patch.object(triton.JITFunction, "run", build):
        for name, capability, width in (("dropout", 90, 64), ("causal-window-sinks", 86, 128), ("wide", 86, 256)):  # noqa: B007
            given = arguments(torch.bfloat16, **CASES[name] | {"widths": (width, width)})
            output, logsumexp = module.forward(*given)
            module.backward(output, output, logsumexp, *given)
    return shared


if __name__ == "__main__":
    from truestep.models.packed import triton_attention

    print(json.dumps({"interpret": interpret, "compile": compile_ahead}[sys.argv[1]](triton_attention)))
