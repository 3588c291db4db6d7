"""The operator version that a builtin needs, so that an older runtime refuses it rather than misreads it."""

from collections.abc import Callable

from tico.ir import DType, Node

Needs = Callable[[Node], bool]


def _above_rank_4(node: Node) -> bool:
    return node.output.rank > 4


def _of(dtype: DType) -> Needs:
    return lambda node: dtype in (node.inputs[0].dtype, node.output.dtype)


_VERSIONS: dict[str, dict[int, Needs]] = {
    "ABS": {5: _of(DType.INT32)},
    "ADD": {4: _of(DType.INT64)},
    "BROADCAST_TO": {2: lambda node: True},
    "CAST": {7: _of(DType.BFLOAT16), 5: _of(DType.FLOAT16)},
    "CONV_2D": {6: lambda node: node.inputs[0].shape[3] != node.inputs[1].shape[3]},
    "DEPTHWISE_CONV_2D": {2: lambda node: node.attrs["dilation"] != (1, 1)},
    "DIV": {2: _above_rank_4},
    "FULLY_CONNECTED": {5: lambda node: node.output.rank != 2},
    "GATHER": {5: lambda node: node.attrs["batch_dims"] != 0, 3: _of(DType.BOOL)},
    "GATHER_ND": {5: _of(DType.BOOL)},
    "MAXIMUM": {3: _above_rank_4},
    "MINIMUM": {3: _above_rank_4},
    "MUL": {5: _of(DType.INT64)},
    "PAD": {4: _above_rank_4},
    "PADV2": {4: _above_rank_4},
    "RESIZE_BILINEAR": {3: lambda node: node.attrs["half_pixel_centers"]},
    "RESIZE_NEAREST_NEIGHBOR": {3: lambda node: node.attrs["half_pixel_centers"] or node.attrs["align_corners"]},
    "REVERSE_V2": {2: _of(DType.BOOL)},
    "SIGN": {2: _of(DType.INT32)},
    "SLICE": {5: _above_rank_4},
    "STRIDED_SLICE": {4: _above_rank_4, 3: _of(DType.BOOL)},
    "SUB": {4: _of(DType.INT64), 3: _above_rank_4},
    "TRANSPOSE": {4: _above_rank_4, 3: _of(DType.BOOL)},
    "TRANSPOSE_CONV": {4: lambda node: node.attrs["activation"] != "NONE", 3: lambda node: True},
}


def version_of(builtin: str, node: Node) -> int:
    return max((version for version, needs in _VERSIONS.get(builtin, {}).items() if needs(node)), default=1)
