"""`tt-export ops`: what is supported and where it runs, read from the registries."""

import textwrap
from collections.abc import Iterable
from typing import Any

import tico.lowering.rules  # noqa: F401 (they register themselves)
from tico.export.capture.decompose import decomposition_table
from tico.export.registry import CONVERTERS
from tico.ir import Op, ops
from tico.lowering.select.registry import RULES


def _names(operators: Iterable[Any]) -> list[str]:
    """`aten.add` for all its overloads, and nothing that is only for gradients or writes in place."""
    names = {
        str(op).rpartition(".")[0] for op in operators if str(op).startswith("aten.") and not op._schema.is_mutable
    }
    return sorted(name.removeprefix("aten.") for name in names if "backward" not in name)


def _on_ttnn(op: Op) -> str:
    if op is ops.DEQUANTIZE:
        return "once, as the weight is uploaded"
    if RULES.get(op):
        return "device"
    return "device, decomposed" if op.composite else "host"


def operators_page() -> str:
    converted = _names(CONVERTERS)
    decomposed = [name for name in _names(decomposition_table()) if name not in converted]
    rows = [
        f"| {name} | {'decomposed into builtins' if op.composite else 'builtin'} | {_on_ttnn(op)} |"
        for name, op in sorted(ops.BY_NAME.items())
    ]
    parts = [
        "# Operators",
        "Written by `tt-export ops`. Export refuses what is not here, and any argument that it cannot honour.\n"
        "[Conformance](conformance.md) has the results on PyTorch's own samples.",
        "## Where each Graph operator runs",
        "All run on `cpu`. On the ttnn devices a rule may refuse a dtype or a shape: that operator then runs on the\n"
        "host, and `tt-export check` names it with the reason.",
        "\n".join(["| Operator | In the file | With ttnn |", "|---|---|---|", *rows]),
        "## ATen operators with a converter",
        textwrap.fill(", ".join(f"`{name}`" for name in converted), 120),
        "## ATen operators that are decomposed",
        "Each is exported where the operators that it decomposes to are.",
        textwrap.fill(", ".join(f"`{name}`" for name in decomposed), 120),
    ]
    return "\n\n".join(parts)
