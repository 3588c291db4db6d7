"""The operator version that a builtin needs, so that an older runtime refuses it rather than misreads it."""

from collections.abc import Callable

from tico.ir import DType, Node

Needs = Callable[[Node], bool]


def _above_rank_4(node: Node) -> bool:
    return node.output.rank > 4


def _of(*dtypes: DType) -> Needs:
    return lambda node: node.inputs[0].dtype in dtypes or node.output.dtype in dtypes


def _indexed_by(dtype: DType) -> Needs:
    return lambda node: node.inputs[-1].dtype is dtype


_VERSIONS: dict[str, dict[int, Needs]] = {
    "ABS": {5: _of(DType.INT32)},
    "ADD": {6: _of(DType.FLOAT16), 4: _of(DType.INT64)},
    "ARG_MAX": {3: _of(DType.BOOL)},
    "ARG_MIN": {3: _of(DType.BOOL)},
    "BROADCAST_TO": {2: lambda node: True},
    "CAST": {7: _of(DType.BFLOAT16), 5: _of(DType.FLOAT16, DType.FLOAT64), 3: _of(DType.INT8)},
    "CONV_2D": {6: lambda node: node.inputs[0].shape[3] != node.inputs[1].shape[3]},
    "DEPTHWISE_CONV_2D": {2: lambda node: node.attrs["dilation"] != (1, 1)},
    "DEQUANTIZE": {
        6: lambda node: node.attrs["bits"] == 4,
        5: lambda node: node.inputs[1].numel != 1,
        2: _of(DType.INT8),
    },
    "DIV": {2: _above_rank_4},
    "DYNAMIC_UPDATE_SLICE": {6: _of(DType.BFLOAT16), 3: _of(DType.FLOAT16), 2: _indexed_by(DType.INT64)},
    "FLOOR_DIV": {2: _of(DType.FLOAT32)},
    "FULLY_CONNECTED": {5: lambda node: node.output.rank != 2},
    "GATHER": {6: _indexed_by(DType.INT16), 5: lambda node: node.attrs["batch_dims"] != 0, 3: _of(DType.BOOL)},
    "GATHER_ND": {5: _of(DType.BOOL), 4: _indexed_by(DType.INT16)},
    "MAXIMUM": {3: _above_rank_4},
    "MINIMUM": {3: _above_rank_4},
    "MUL": {8: _of(DType.FLOAT16), 5: _of(DType.INT64)},
    "PAD": {5: _of(DType.BOOL), 4: _above_rank_4},
    "PADV2": {5: _of(DType.BOOL), 4: _above_rank_4},
    "RESIZE_BILINEAR": {3: lambda node: node.attrs["half_pixel_centers"]},
    "RESIZE_NEAREST_NEIGHBOR": {3: lambda node: node.attrs["half_pixel_centers"] or node.attrs["align_corners"]},
    "REVERSE_V2": {2: _of(DType.BOOL)},
    "SIGN": {2: _of(DType.INT32)},
    "SLICE": {5: _above_rank_4},
    "STRIDED_SLICE": {4: _above_rank_4, 3: _of(DType.BOOL)},
    "SUB": {4: _of(DType.INT64), 3: _above_rank_4},
    "TRANSPOSE": {
        8: lambda node: node.output.rank > 6 or node.output.dtype is DType.BFLOAT16,
        6: lambda node: node.output.rank > 5,
        4: _above_rank_4,
        3: _of(DType.BOOL),
    },
    "TRANSPOSE_CONV": {4: lambda node: node.attrs["activation"] != "NONE", 3: lambda node: True},
}

_NARROW = {
    "ARG_MAX ARG_MIN GREATER LESS_EQUAL STRIDED_SLICE SUB SUM": (2, 1),
    "ABS GATHER MAXIMUM MINIMUM NOT_EQUAL SLICE": (2, 4),
    "CONCATENATION GREATER_EQUAL LESS PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 TOPK_V2": (2, 3),
    "ADD EQUAL TRANSPOSE": (2, 5),
    "BROADCAST_TO FLOOR_DIV": (3, 3),
    "DYNAMIC_UPDATE_SLICE": (1, 4),
    "FLOOR_MOD REDUCE_PROD": (2, 2),
    "GATHER_ND": (1, 3),
    "MUL": (2, 7),
    "REVERSE_V2": (3, 1),
}
"""The versions for a first operand of int8 and of int16."""

_BY_OPERAND = {
    (builtin, dtype): version
    for builtins, versions in _NARROW.items()
    for builtin in builtins.split()
    for dtype, version in zip((DType.INT8, DType.INT16), versions)
}


def version_of(builtin: str, node: Node) -> int:
    versions = [version for version, needs in _VERSIONS.get(builtin, {}).items() if needs(node)]
    return max([1, *versions, *(_BY_OPERAND.get((builtin, x.dtype), 1) for x in node.inputs[:1])])
