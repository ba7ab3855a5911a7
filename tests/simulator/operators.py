"""Every operator on the simulated GPU: CUDA's rules for its arguments, and then the CPU's kernel."""

from functools import cache, partial

import torch
from torch import Tensor
from torch._decomp import decompositions

from simulator import attention, costs
from simulator.device import gpu, nested, on_host, on_meta, tensors_in

aten = torch.ops.aten
# The host needs their values, or the size of their results.
_WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_WAITS |= {"_unique2", "unique_consecutive", "unique_dim"}
_INDEXERS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_IN_CPP = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_IN_CPP |= {"empty", "empty_strided"}
_libraries = []  # A registration lasts as long as its library.


def install():
    _libraries.extend([torch.library.Library("_", "IMPL"), library := torch.library.Library("aten", "IMPL")])
    _libraries[0].fallback(run, "CUDA")
    own = {"copy_": _copy, "resize_": _resize, "record_stream": lambda tensor, stream: None} | attention.OPERATORS
    for name, kernel in own.items():
        library.impl(name, kernel, "CUDA")
    library.impl("scaled_dot_product_attention", attention.choose_kernel, "AutogradCUDA")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        base, _, overload = name.partition(".")
        if namespace == "aten" and base not in _IN_CPP and name not in own and _would_be_decomposed(qualified, base):
            library.impl(name, partial(run, getattr(getattr(aten, base), overload or "default")), "CUDA")


def _would_be_decomposed(qualified, base):
    """Whether torch would build from other operators one that CUDA runs as a single kernel."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    if has("CUDA") or (has("CompositeImplicitAutograd") and not has("CPU")):
        return base == "_fused_rms_norm"
    composite = "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    is_fused = base.startswith("_foreach_") or base in ("_grouped_mm", "convolution", "convolution_backward")
    return is_fused or (has("CPU") and any(map(has, composite)))


@cache
def _signature(operator):
    """Return its name, its arguments' names, and the names of those that it writes to."""
    arguments = operator._schema.arguments
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    return operator.overloadpacket.__name__, [argument.name for argument in arguments], written


def run(operator, *args, **kwargs):
    name, names, written_names = _signature(operator)
    given = dict(zip(names, args, strict=False)) | kwargs
    inputs = tensors_in(list(given.values()))
    _check_devices(operator, name, given)
    if name in _WAITS or (name in _INDEXERS and any(map(_is_read_by_host, tensors_in(given["indices"])))):
        gpu.wait(name)
    if name == "_grouped_mm" and args[0].dtype != torch.bfloat16:
        gpu.wait("_grouped_mm loops over its offsets")
    if name == "_local_scalar_dense" and gpu.shapes_only:
        return True if args[0].dtype == torch.bool else 0.0 if args[0].is_floating_point() else 0

    # Python gets a number where the caller gave one for a tensor, and only the packet finds the overload for it.
    kernel = _OWN_FORMS.get(operator, operator.overloadpacket if "bitwise" in name or "shift" in name else operator)
    if isinstance(out := kwargs.get("out"), Tensor):
        inputs = tensors_in([value for key, value in given.items() if key != "out"])
        if not out.numel():
            _resize(out, kernel(*nested(on_meta, args), **nested(on_meta, kwargs)).shape)
    written = [given[key] for key in written_names]
    cost_of = partial(costs.of_operator, name, args, kwargs, inputs)
    results = gpu.launch(
        name, lambda _, a, k: kernel(*a, **k), (str(operator), args, kwargs), cost_of, tensors_in(written)
    )
    if not written:
        return results
    return None if not operator._schema.returns else written[0] if len(written) == 1 else tuple(written)


def _check_devices(operator, name, given):
    """Only scalars and indices may come from the host."""
    tensors = tensors_in([value for key, value in given.items() if not (name in _INDEXERS and key == "indices")])
    if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({operator})")


def _is_read_by_host(index):
    return index.dtype == torch.bool or index.is_cpu


def _copy(target, source, non_blocking=False):
    source = torch.as_tensor(source)
    if target.is_cuda != source.is_cuda and (gpu.capture or not non_blocking):
        gpu.wait("a copy between host and device")
    if gpu.shapes_only and target.dtype == torch.int32:  # Attention's cost follows from its boundaries.
        on_host(target).copy_(on_host(source))
    elif gpu.shapes_only and target.is_cpu and target.numel() < 10**6:
        target.fill_(0.5)  # Losses and norms, which have to be finite.
    cost_of = partial(costs.of_operator, "copy_", (), {}, [source])
    if target.is_cuda != source.is_cuda:
        cost_of = partial(costs.of_transfer, source)
    gpu.launch("copy_", Tensor.copy_, (target, source), cost_of, [target])
    return target


def _resize(tensor, shape, memory_format=None):
    return tensor if tuple(tensor.shape) == tuple(shape) else tensor.set_(tensor.new_empty(shape))


def _upcasting(softmax):
    return lambda scores, axis, half_to_float: softmax(scores.float() if half_to_float else scores, axis, False)


def _downcasting(backward):
    return lambda errors, output, axis, dtype: backward(errors, output, axis, output.dtype).to(dtype)


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    if not left.is_meta:
        return aten._grouped_mm(left, right, offs, bias, out_dtype)
    return left.new_empty(*([len(offs)] if right.ndim == 2 else []), len(left), right.shape[-1])


def _addmm_into(total, left, right, dtype, *, out, **options):
    return torch.addmm(total, left.to(dtype), right.to(dtype), out=out, **options)


# What CUDA has and the CPU lacks.
_OWN_FORMS = {
    aten._softmax.default: _upcasting(aten._softmax.default),
    aten._log_softmax.default: _upcasting(aten._log_softmax.default),
    aten._softmax_backward_data.default: _downcasting(aten._softmax_backward_data.default),
    aten._log_softmax_backward_data.default: _downcasting(aten._log_softmax_backward_data.default),
    aten.histc.default: lambda values, *args, **kwargs: values.float().histc(*args, **kwargs).to(values.dtype),
    aten._grouped_mm.default: _grouped_mm,
    aten._fused_rms_norm.default: decompositions._fused_rms_norm,
    aten._fused_rms_norm_backward.default: decompositions._fused_rms_norm_backward,
    aten.mm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    aten.addmm.dtype_out: _addmm_into,
}
