"""The pair that stands for a complex tensor, and the converters that take such pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from tico.export.converters.promotion import operand, overloads
from tico.export.registry import CONVERTERS, Function, require
from tico.ir import Builder, DType, Value
from tico.support.arguments import as_tuple

COMPLEX_INPUT = "a file has no complex inputs; pass torch.view_as_real(x), and undo that with torch.view_as_complex"
COMPLEX_STATE = "a file has no complex state; keep torch.view_as_real(x) in the buffer"
COMPLEX_RESULT = "a file has no complex results; return torch.view_as_real(y), or y.real and y.imag"

_FOR_COMPLEX: dict[Any, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Complex:
    """Both parts have the tensor's shape. A converter's `g.result` is the type of one part."""

    real: Value
    imag: Value

    def map(self, function: Callable[..., Value], *args: Any) -> "Complex":
        return Complex(function(self.real, *args), function(self.imag, *args))


def converts_complex(names: str) -> Callable[[Function], Function]:
    """Register a converter for the calls in which an operand or a result is complex."""

    def register(function: Function) -> Function:
        _FOR_COMPLEX.update(dict.fromkeys(overloads(names), function))
        return function

    return register


def converts_always(names: str, *others: Any) -> Callable[[Function], Function]:
    """Register the only converter of operators that are about complex numbers."""

    def register(function: Function) -> Function:
        for table in (CONVERTERS, _FOR_COMPLEX):
            table.update(dict.fromkeys((*overloads(names), *others), function))
        return function

    return register


def is_complex(item: Any) -> bool:
    """Of a number, a pair, a fake tensor, or the node that makes one."""
    if isinstance(item, fx.Node):
        return any(map(is_complex, as_tuple(item.meta.get("val"))))
    return isinstance(item, complex | Complex) or (isinstance(item, Tensor) and item.is_complex())


def converter_of(call: fx.Node) -> Callable[..., Any]:
    if not any(map(is_complex, (call, *call.all_input_nodes, *call.args, *call.kwargs.values()))):
        return CONVERTERS[call.target]
    require(call.target in _FOR_COMPLEX, "it has no converter for complex numbers; apply it to .real and .imag")
    return _FOR_COMPLEX[call.target]


def real_parts(item: Any) -> tuple[Any, ...]:
    return (item.real, item.imag) if isinstance(item, Complex) else (item,)


def each_part(x: Any, function: Callable[..., Value], *args: Any) -> Any:
    """`function` of a real tensor, or of both parts of a complex one."""
    return x.map(function, *args) if isinstance(x, Complex) else function(x, *args)


def pair(g: Builder, x: Any, dtype: DType) -> Complex:
    """A tensor or a number, real or complex, with parts of `dtype`."""
    if is_complex(x):
        return Complex(operand(g, x.real, dtype), operand(g, x.imag, dtype))
    real = operand(g, x, dtype)
    return Complex(real, g.full(real.shape, 0, dtype))


def bilinear(g: Builder, product: Callable[[Any, Any], Value], a: Any, b: Any) -> Complex:
    """A product of which at least one factor is complex. A real factor saves half the work."""
    if not is_complex(a):
        return Complex(product(a, b.real), product(a, b.imag))
    if not is_complex(b):
        return Complex(product(a.real, b), product(a.imag, b))
    real = g.sub(product(a.real, b.real), product(a.imag, b.imag))
    return Complex(real, g.add(product(a.real, b.imag), product(a.imag, b.real)))


def interleaved(g: Builder, z: Complex) -> Value:
    """The parts along a new last axis."""
    return g.concat([g.unsqueeze(part, -1) for part in (z.real, z.imag)], -1)
