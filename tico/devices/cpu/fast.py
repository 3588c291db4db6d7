"""From a Graph to its fast schedule. Every rewrite here preserves NaN, infinities and fully masked rows."""

from collections.abc import Callable, Iterable

from tico.devices.cpu.aliases import Aliases
from tico.devices.cpu.binding import BoundKernel, Context
from tico.devices.cpu.hoisting import hoisting
from tico.devices.cpu.kernels import caches, layers, paged, routers
from tico.devices.cpu.kernels.control import bind_control
from tico.devices.cpu.kernels.direct import bind_directly
from tico.devices.cpu.quantized import fold_quantized_weights
from tico.devices.cpu.schedule import Schedule
from tico.devices.cpu.streaming import multiply_in_blocks, streamed
from tico.ir import Builder, DType, Graph, Node, Op, Rewrite, Value, ops, rewrite
from tico.rewrites.movement.merge_movement import merge_movement
from tico.rewrites.patterns.attention_operands import group_queries
from tico.rewrites.patterns.gelu import fuse_gelu
from tico.rewrites.patterns.rms_norm import fuse_norm_weight, fuse_rms_norm
from tico.rewrites.patterns.silu import fuse_silu

_PACKING = (ops.FULLY_CONNECTED, ops.BATCH_MATMUL, ops.CONV_2D, ops.DEPTHWISE_CONV_2D)


def _bind_control(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    return bind_control(node, lambda graph: fast_schedule(graph, context))


_BINDERS: dict[Op, Callable[[Node, Context, Aliases], BoundKernel]] = {
    **dict.fromkeys((ops.IF, ops.WHILE), _bind_control),
    layers.LINEAR: layers.bind_linear,
    layers.CONVOLUTION: layers.bind_convolution,
    layers.MAX_POOL: layers.bind_max_pool,
    caches.UPDATE_STATE: caches.bind_update,
    caches.TRIMMED_ATTENTION: caches.bind_attention,
    caches.USED_PART: caches.bind_used_part,
    ops.TOPK_V2: routers.bind_top_k,
    paged.FIND_ROWS: paged.bind_find_rows,
    paged.WRITE_ROWS: paged.bind_write_rows,
    paged.ATTEND: paged.bind_attend,
}


def _in_float32(rule: Rewrite) -> Rewrite:
    """Apply a pattern to float32 only. In half floats each of its operators has to round as it did in the model."""

    def apply(g: Builder, node: Node) -> Value | None:
        result = rule.apply(g, node) if node.output.dtype is DType.FLOAT32 else None  # type: ignore[arg-type]
        assert result is None or isinstance(result, Value)
        gelu = result and result.made_by(ops.GELU)
        return None if gelu and not gelu.attrs["approximate"] else result  # torch's exact GELU gives NaN for inf

    return Rewrite(rule.name, rule.ops, apply)


_PATTERNS = [*map(_in_float32, (fuse_gelu, fuse_silu, fuse_rms_norm, fuse_norm_weight)), group_queries]
_LAYERS = [
    layers.find_linear,
    layers.find_convolution,
    layers.find_max_pool,
    merge_movement,
    layers.stay_in_torchs_order,
    layers.fuse_activation,
    layers.fuse_residual,
]


def fast_schedule(graph: Graph, context: Context) -> Schedule:
    """`graph` is rewritten on the way."""
    if context.weights.fit_in_memory:  # otherwise each call dequantises one weight at a time
        fold_quantized_weights(graph, context.weights.dequantized)
    hoist = hoisting(_PACKING)
    if context.weights.are_streamed:
        rewrite(graph, [multiply_in_blocks])
    rewrite(graph, [hoist, *_PATTERNS])
    rewrite(graph, [hoist, *_LAYERS, *caches.cache_rewrites(graph), *paged.paged_rewrites(graph)])
    aliases = Aliases(graph, allocating=_BINDERS.keys() - {ops.TOPK_V2, caches.USED_PART})
    calls: Iterable[BoundKernel]
    calls = (_BINDERS.get(node.op, bind_directly)(node, context, aliases) for node in graph.nodes)
    calls = map(streamed, calls) if context.weights.are_streamed else calls
    return Schedule(graph, context, calls, aliases.owned_results())
