"""Operators that are linear in their complex operands, and so are the real operator on each part."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tico.export.converters.complex_numbers.arithmetic import add, conj, mul
from tico.export.converters.complex_numbers.pairs import Complex, bilinear, converts_complex, is_complex, pair
from tico.export.converters.indexing.writing import along
from tico.export.converters.network.linear import matmul
from tico.export.registry import CONVERTERS, Converting, require
from tico.ir import Value

_LINEAR_IN = {
    (0,): """
        alias alias_copy clone contiguous detach detach_ lift_fresh lift_fresh_copy positive resolve_conj resolve_neg
        view view_copy _unsafe_view reshape flatten.using_ints unflatten.int unsqueeze squeeze squeeze.dim squeeze.dims
        ravel permute permute_copy transpose.int t expand broadcast_to repeat flip roll cat stack slice.Tensor
        slice_copy.Tensor narrow narrow_copy select.int select_copy.int split.Tensor split.sizes split_with_sizes
        split_with_sizes_copy chunk unbind.int unbind_copy.int diagonal diagonal_copy unfold unfold_copy tril triu
        view_as reshape_as expand_as embedding index_select gather index.Tensor _unsafe_index.Tensor take
        sum sum.dim_IntList mean mean.dim cumsum dropout _pad_circular
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    """,
    (0, 1): "slice_scatter select_scatter diagonal_scatter",
    (0, 2): "index_put _unsafe_index_put constant_pad_nd masked_scatter",
    (0, 3): "index_copy scatter.src scatter.value scatter_add pad",
}
"""By the places of the arguments that hold the numbers. The others hold indices, sizes and options."""


def _part(g: Converting, x: Any, name: str) -> Any:
    if isinstance(x, list):
        return [_part(g, item, name) for item in x]
    if isinstance(x, Value | Complex):
        return getattr(pair(g, x, g.result.dtype), name)
    return x if x is None else getattr(complex(x), name)


def _on_each_part(places: tuple[int, ...], g: Converting, *args: Any, **options: Any) -> Any:
    def convert(name: str) -> Any:
        own = (_part(g, x, name) if place in places else x for place, x in enumerate(args))
        return CONVERTERS[g.call.target](g, *own, **options)

    if not g.results:
        return []
    real = convert("real")
    if not is_complex(g.call):  # a sum into a real dtype, or a real tensor that takes its shape from a complex one
        return real
    return list(map(Complex, real, convert("imag"))) if isinstance(real, list) else Complex(real, convert("imag"))


for _places, _names in _LINEAR_IN.items():
    converts_complex(_names)(partial(_on_each_part, _places))


@converts_complex("index_add")
def index_add(g: Converting, *args: Any, alpha: Any) -> Complex:
    require(not is_complex(alpha), "its alpha cannot be complex; multiply the source by it")
    return _on_each_part((0, 3), g, *args, alpha=alpha)


@converts_complex("mm bmm matmul mv dot")
def product(g: Converting, a: Complex, b: Complex) -> Complex:
    return bilinear(g, partial(matmul, g), a, b)


converts_complex("vdot")(lambda g, a, b: product(g, conj(g, a), b))


@converts_complex("addmm addmv baddbmm")
def addmm(g: Converting, bias: Complex, a: Complex, b: Complex, *, beta: Any, alpha: Any) -> Complex:
    result = mul(g, product(g, a, b), alpha)
    return result if beta == 0 else add(g, result, bias, beta)


def _without_bias(g: Converting, *options: Any) -> Callable[[Value, Value], Value]:
    return lambda x, weight: CONVERTERS[g.call.target](g, x, weight, None, *options)


@converts_complex("linear")
def linear(g: Converting, x: Complex, weight: Complex, bias: Complex | None) -> Complex:
    result = bilinear(g, _without_bias(g), x, weight)
    return add(g, result, bias, 1) if bias else result


@converts_complex("convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
@converts_complex("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def convolution(g: Converting, x: Complex, weight: Complex, bias: Complex | None, *options: Any) -> Complex:
    result = bilinear(g, _without_bias(g, *options), x, weight)
    channels = result.real.rank - weight.real.rank + 1
    return add(g, result, bias.map(lambda part: along(g, part, result.real, channels)), 1) if bias else result
