"""Between the schema's tables of options and plain dictionaries with the schema's own field names."""

from functools import cache
from typing import Any

from tico.circle.flat import Flat, Table, defaults_of
from tico.ir import DType, Op, ops
from tico_schema.layout import ENUMS, TABLES

OPERAND_ATTRS: dict[Op, tuple[str, ...]] = {
    ops.RESHAPE: ("shape",),
    ops.TRANSPOSE: ("perm",),
    ops.BROADCAST_TO: ("shape",),
    ops.TILE: ("multiples",),
    ops.MIRROR_PAD: ("padding",),
    ops.RANGE: ("start", "limit", "delta"),
    ops.SCATTER_ND: ("shape",),
    ops.CUMSUM: ("axis",),
    ops.TOPK_V2: ("k",),
    ops.RESIZE_BILINEAR: ("size",),
    ops.RESIZE_NEAREST_NEIGHBOR: ("size",),
    **dict.fromkeys(ops.REDUCTIONS, ("axes",)),
}
"""Attributes that Circle takes as int32 operands after the others. The rest are options of the same name."""


_IRREGULAR_TABLES = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], "Pool2DOptions"),
    **dict.fromkeys(["SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "ReducerOptions"),
    **dict.fromkeys(["REDUCE_ANY", "REDUCE_ALL"], "ReducerOptions"),
}
_TABLE_NUMBERS = ENUMS["BuiltinOptions"][1]


@cache
def enum_names(enum: str) -> dict[int, str]:
    return {number: name for name, number in ENUMS[enum][1].items()}


def tensor_type(dtype: DType) -> int:
    return ENUMS["TensorType"][1][dtype.name]


@cache
def _table_of(builtin: str) -> str | None:
    """CONV_2D has Conv2DOptions, and so on."""
    by_letters = {name.lower(): name for name in _TABLE_NUMBERS}
    return _IRREGULAR_TABLES.get(builtin) or by_letters.get(builtin.replace("_", "").lower() + "options")


@cache
def _fields(table: str) -> dict[str, tuple[str, str]]:
    """From our name of each field to the schema's name and type."""
    fields = filter(None, TABLES[table])
    return {name.replace("fused_activation_function", "activation"): (name, kind) for name, kind, _ in fields}


@cache
def _bound_name(field: str) -> str:
    first, *others = field.split("_")
    return first + "".join(map(str.capitalize, others))


def set_options(operator: Any, builtin: str, options: dict[str, Any]) -> None:
    """`operator` is one of the bindings' objects."""
    from tico_schema import circle as schema  # imported late, since reading does not need the bindings

    table = _table_of(builtin)
    if table is None:
        assert not options, f"{builtin} has no options"
        return
    operator.builtinOptionsType = _TABLE_NUMBERS[table]
    operator.builtinOptions = getattr(schema, table + "T")()
    for name, item in options.items():
        field, kind = _fields(table)[name]
        if kind in ENUMS:
            item = ENUMS[kind][1][item.name if isinstance(item, DType) else item]
        setattr(operator.builtinOptions, _bound_name(field), item)


def get_options(flat: Flat, operator: Table, builtin: str) -> dict[str, Any]:
    """Every field of the operator's table, with the schema's defaults where the file has none."""
    table, number, place = _table_of(builtin), operator["builtin_options_type"], operator["builtin_options"]
    if table is None:
        return {}
    if number not in (0, _TABLE_NUMBERS[table]):
        raise ValueError("it has another operator's options")
    found = flat.table(place, table) if number and place else defaults_of(table)
    options = {}
    for name, (field, kind) in _fields(table).items():
        item = found[field]
        if kind in ENUMS:
            names = enum_names(kind)
            if item not in names:
                raise ValueError(f"its {name} is {item}, which this release does not know")
            item = DType.__members__.get(names[item]) if kind == "TensorType" else names[item]
        options[name] = item
    return options
