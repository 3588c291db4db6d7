"""Between the schema's tables and plain dictionaries with the schema's own field names."""

import re
from functools import cache
from typing import Any

import numpy as np

from tico.ir import DType
from tico_schema import circle as schema

_IRREGULAR_TABLES = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], "Pool2DOptions"),
    **dict.fromkeys(["SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "ReducerOptions"),
    **dict.fromkeys(["REDUCE_ANY", "REDUCE_ALL"], "ReducerOptions"),
}
_ENUM_FIELDS = {
    "padding": schema.Padding,
    "activation": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
    **dict.fromkeys(["in_data_type", "out_data_type", "output_type", "out_type"], schema.TensorType),
}


@cache
def enum_names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


def tensor_type(dtype: DType) -> int:
    return getattr(schema.TensorType, dtype.name)


@cache
def _table_of(builtin: str) -> str | None:
    """CONV_2D has Conv2DOptions, and so on."""
    by_letters = {name.lower(): name for name in enum_names(schema.BuiltinOptions).values()}
    return _IRREGULAR_TABLES.get(builtin) or by_letters.get(builtin.replace("_", "").lower() + "options")


@cache
def _fields(table: str) -> dict[str, str]:
    """From our name of each field to the bindings' name."""
    fields = {re.sub("([A-Z])", r"_\1", name).lower(): name for name in vars(getattr(schema, table + "T")())}
    return {name.replace("fused_activation_function", "activation"): bound for name, bound in fields.items()}


def set_options(operator: Any, builtin: str, options: dict[str, Any]) -> None:
    table = _table_of(builtin)
    if table is None:
        assert not options, f"{builtin} has no options"
        return
    operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
    operator.builtinOptions = getattr(schema, table + "T")()
    for name, item in options.items():
        if name in _ENUM_FIELDS:
            item = getattr(_ENUM_FIELDS[name], item.name if isinstance(item, DType) else item)
        setattr(operator.builtinOptions, _fields(table)[name], item)


def get_options(operator: Any, builtin: str) -> dict[str, Any]:
    """Every field of the operator's table, with the schema's defaults where the file has none."""
    table = _table_of(builtin)
    if table is None:
        return {}
    if operator.builtinOptionsType not in (0, getattr(schema.BuiltinOptions, table)):
        raise ValueError("it has another operator's options")
    found = operator.builtinOptions or getattr(schema, table + "T")()
    options = {}
    for name, bound in _fields(table).items():
        item = getattr(found, bound)
        if name in _ENUM_FIELDS:
            names = enum_names(_ENUM_FIELDS[name])
            if item not in names:
                raise ValueError(f"its {name} is {item}, which this release does not know")
            item = DType[names[item]] if _ENUM_FIELDS[name] is schema.TensorType else names[item]
        options[name] = item.tolist() if isinstance(item, np.ndarray) else item
    return options
