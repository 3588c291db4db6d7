"""The conditions on dynamic sizes that a capture assumed. A session refuses sizes that break one."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
from torch.export import ExportedProgram

from tico.errors import ExportError
from tico.export.registry import Unsupported, aten
from tico.export.symbols import Symbols
from tico.ir import Dim
from tico.ir.dims import maximum, minimum, surely_at_most
from tico.passes.core.editing import arguments, calls, example

_MARGINS: dict[str, Callable[[Dim], list[Dim]]] = {
    "==": lambda difference: [difference, -difference],
    "!=": lambda difference: [maximum(difference, -difference) - 1],
    ">=": lambda difference: [difference],
    ">": lambda difference: [difference - 1],
    "<=": lambda difference: [-difference],
    "<": lambda difference: [-difference - 1],
}


def _margins(guard: Any, symbols: Symbols) -> list[Dim]:
    """Dimensions that are all at least 0 exactly where the guard holds."""
    kind = type(guard).__name__
    if kind == "BooleanTrue":
        return []
    if kind == "And":
        return [margin for part in guard.args for margin in _margins(part, symbols)]
    if kind == "Or":
        worst: list[Dim] = [reduce(minimum, [0, *_margins(part, symbols)]) for part in guard.args]
        return [reduce(maximum, worst)]
    if not guard.is_Relational:
        raise Unsupported("it is no comparison")
    return _MARGINS[guard.rel_op](symbols.expression(guard.lhs) - symbols.expression(guard.rhs))


def _input_fakes(program: ExportedProgram) -> list[Any]:
    given = set(program.graph_signature.user_inputs)
    return [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in given]


def _shape_env(program: ExportedProgram) -> Any:
    sizes = (size for fake in _input_fakes(program) for size in getattr(fake, "shape", ()))
    return next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)


def restore_guards(program: ExportedProgram) -> None:
    """A .pt2 keeps its guards only as code. Running that on the fake inputs records them again."""
    environment = _shape_env(program)
    if environment is not None and not environment.guards and getattr(program, "_guards_code", None):
        check = getattr(program.module(), "_guards_fn", None)
        if check is None:
            raise ExportError("The program has guards on its sizes, but no example inputs. Save it with them.")
        specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
        check(*(node.meta.get("val") for node, spec in specs if spec.kind.name == "USER_INPUT"))


def _squeezed(program: ExportedProgram) -> Iterator[Any]:
    """Dynamic sizes that a squeeze has kept. It would drop them at 1, which the capture never considers."""
    for node in calls(program, (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)):
        x, *dims = arguments(node)
        shape = example(x).shape
        axes = range(len(shape)) if not dims or not shape else dims if isinstance(dims[0], int) else dims[0]
        yield from (shape[axis] for axis in axes if isinstance(shape[axis], torch.SymInt))


def _dimensions_in(guard: Any, program: ExportedProgram) -> str:
    return " and ".join(
        f"dimension {axis} of {node.name}"
        for node in program.graph.find_nodes(op="placeholder")
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols & guard.free_symbols
    )


def conditions_of(program: ExportedProgram, symbols: Symbols) -> list[Dim]:
    environment = _shape_env(program)
    if environment is None:
        return []
    deferred = [check for checks in environment.deferred_runtime_asserts.values() for check in checks]
    margins = [symbols.dim(size) - 2 for size in _squeezed(program)]
    for guard in (environment.replace(item.expr) for item in (*environment.guards, *deferred)):
        try:
            margins += _margins(guard, symbols) if symbols.knows(guard) else []
        except Unsupported as why:
            raise ExportError(
                f"The model's path depends on {_dimensions_in(guard, program)} by more than integer arithmetic, as in "
                "`if length ** 0.5 > 2`, and a file cannot check that. Leave that static."
            ) from why
    return [margin for margin in dict.fromkeys(margins) if not surely_at_most(0, margin)]
