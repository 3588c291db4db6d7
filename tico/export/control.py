"""`torch.cond` and `torch.while_loop` as IF and WHILE."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, fx

from tico.export.converters.complex_numbers.pairs import Complex, real_parts
from tico.export.registry import Converting, require
from tico.export.symbols import Symbols
from tico.ir import Builder, DType, Value, ops
from tico.ir.control import Build, branch, loop
from tico.ir.ops.declare import same_shape

Convert = Callable[[Builder, fx.GraphModule, Sequence[Any]], Sequence[Any]]
"""Converts a nested graph with that Builder, given what stands for its placeholders. It returns its outputs."""

_DIFFERENT = "its branches give different shapes or numbers; pad both to one shape, and return the length as a tensor"
_RELATIONS = {
    "==": ops.EQUAL,
    "!=": ops.NOT_EQUAL,
    "<": ops.LESS,
    "<=": ops.LESS_EQUAL,
    ">": ops.GREATER,
    ">=": ops.GREATER_EQUAL,
}
_CONNECTIVES = {"And": ops.LOGICAL_AND, "Or": ops.LOGICAL_OR}


def as_flag(g: Builder, test: Any, symbols: Symbols) -> Value:
    """A test of sizes, as torch's sympy expression has it, as a boolean tensor."""
    kind = type(test).__name__
    if test.is_Relational:
        sides = (g.constant(symbols.expression(side), DType.INT64) for side in (test.lhs, test.rhs))
        return g.op(_RELATIONS[test.rel_op], *sides)
    if kind in _CONNECTIVES:
        return reduce(partial(g.op, _CONNECTIVES[kind]), (as_flag(g, part, symbols) for part in test.args))
    if kind == "Not":
        return g.op(ops.LOGICAL_NOT, as_flag(g, test.args[0], symbols))
    require(kind in ("BooleanTrue", "BooleanFalse"), f"its condition {test} is no comparison of integers")
    return g.constant(bool(test), DType.BOOL)


def _tensors(items: Sequence[Any]) -> list[Value]:
    """A complex tensor crosses as two real ones, and a dynamic size need not cross."""
    return [part for item in items for part in real_parts(item) if isinstance(part, Value)]


def _refilled(items: Sequence[Any], tensors: Sequence[Value]) -> list[Any]:
    """The inverse of `_tensors`."""
    given = iter(tensors)

    def refilled(item: Any) -> Any:
        if isinstance(item, Complex) or (isinstance(item, Tensor) and item.is_complex()):
            return Complex(next(given), next(given))
        return next(given) if isinstance(item, Value | Tensor) else item

    return list(map(refilled, items))


def _build(convert: Convert, module: fx.GraphModule, operands: Sequence[Any]) -> Build:
    return lambda g, *given: _tensors(convert(g, module, _refilled(operands, given)))


def cond(
    g: Converting, convert: Convert, predicate: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Any
) -> list[Any]:
    fakes = g.call.meta["val"]
    require(not any(isinstance(fake, torch.SymInt) for fake in fakes), _DIFFERENT)
    if not isinstance(predicate, Value):
        return list(convert(g, then if predicate else otherwise, operands))
    shapes: list[Any] = []

    def side(module: fx.GraphModule) -> Build:
        def build(inner: Builder, *given: Value) -> Sequence[Value]:
            outputs = _build(convert, module, operands)(inner, *given)
            require(all(same_shape(x.shape, shape) for x, shape in zip(outputs, shapes)), _DIFFERENT)
            shapes.extend(x.shape for x in outputs)
            return outputs

        return build

    flag = g.reshape(g.cast(predicate, DType.BOOL), ())
    return _refilled(fakes, branch(g, flag, _tensors(operands), side(then), side(otherwise)))


def while_loop(
    g: Converting, convert: Convert, condition: fx.GraphModule, body: fx.GraphModule, carried: Any, shared: Any
) -> list[Any]:
    require(all(isinstance(item, Value | Complex) for item in carried), "it carries a Python number; make it a tensor")
    operands = [*carried, *shared]

    def test(inner: Builder, *given: Value) -> list[Value]:
        (flag,) = convert(inner, condition, _refilled(operands, given))
        return [inner.reshape(flag, ()) if isinstance(flag, Value) else inner.constant(flag, DType.BOOL)]

    return _refilled(carried, loop(g, _tensors(carried), _tensors(shared), test, _build(convert, body, operands)))


CONTROL: dict[str, Callable[..., list[Any]]] = {"cond": cond, "while_loop": while_loop}
"""By the name of torch's operator."""
