"""Graph rewrites that turn several operators into what ttnn runs in one launch.

`PATTERNS` give ordinary operators, which any device can run. Later stages also give fused operators, each
declared beside its pattern.
Each stage runs until nothing matches, and the next builds on what it found.
"""

from collections.abc import Collection
from dataclasses import replace

from tico.ir import Graph, Rewrite, Value, rewrite
from tico.ir.digits import Digits
from tico.lowering.fusion.activation import fuse_activation
from tico.lowering.fusion.attention.head_padding import cancel_unpad, pad_heads, pad_in_weights, unpad_in_weights
from tico.lowering.fusion.attention.heads import find_heads, merge_heads
from tico.lowering.fusion.attention.large_masks import shrink_mask
from tico.lowering.fusion.attention.qkv import fuse_qkv
from tico.lowering.fusion.attention.query_scale import scale_query_weights
from tico.lowering.fusion.attention.rotary import fuse_rotary
from tico.lowering.fusion.attention.rotary_pairs import fuse_rotary_pairs
from tico.lowering.fusion.attention.sequence_first import merge_batch_first, project_batch_first, split_batch_from_heads
from tico.lowering.fusion.caches.biased_paging import attend_with_bias
from tico.lowering.fusion.caches.decoding import fuse_decoding
from tico.lowering.fusion.caches.paging import fuse_pages
from tico.lowering.fusion.experts import fuse_experts, spread_experts
from tico.lowering.fusion.residual import fuse_residual
from tico.lowering.fusion.transposes import (
    apply_before_transpose,
    merge_transposes,
    squeeze_transpose,
    transpose_before_constants,
)
from tico.lowering.select.nonfinite import tested_values
from tico.rewrites.constants.fold_scale_and_shift import fuse_into_weights
from tico.rewrites.constants.folding import fold_lazily
from tico.rewrites.movement.merge_movement import merge_movement
from tico.rewrites.patterns.attention import fuse_attention
from tico.rewrites.patterns.attention_operands import absorb_scale, drop_known_mask, group_queries
from tico.rewrites.patterns.fixed_gather import drop_gather_in_order
from tico.rewrites.patterns.gelu import fuse_gelu
from tico.rewrites.patterns.linear import matmul_to_linear
from tico.rewrites.patterns.near_one import fuse_expm1, fuse_log1p
from tico.rewrites.patterns.relative_masks import make_mask_relative
from tico.rewrites.patterns.rms_norm import fuse_norm_weight, fuse_rms_norm, narrow_rms_norm
from tico.rewrites.patterns.silu import fuse_silu
from tico.rewrites.patterns.windows import windows_to_linear

PATTERNS = [
    fuse_gelu,
    fuse_silu,
    fuse_log1p,
    fuse_expm1,
    fuse_rms_norm,
    narrow_rms_norm,
    fuse_norm_weight,
    fuse_attention,
    absorb_scale,
    group_queries,
    shrink_mask,
    drop_known_mask,
    matmul_to_linear,
    drop_gather_in_order,
    windows_to_linear,
]
_FOR_ATTENTION_KERNEL = [pad_heads, cancel_unpad, pad_in_weights, unpad_in_weights, scale_query_weights]


def _except_for(rule: Rewrite, kept: Collection[Value]) -> Rewrite:
    return replace(rule, apply=lambda g, node: None if node.output in kept else rule.apply(g, node))


def fuse(graph: Graph, precision: str, assumes_alignment: bool = True) -> None:
    """Change `graph`, which has concrete shapes, in place."""
    decoding = [] if precision == "fp32" else [fuse_decoding(graph)]
    paging = [] if precision == "fp32" else fuse_pages(graph, assumes_alignment)
    # Fused attention gives zeros for NaN. A product spreads NaN, and rounds coordinates.
    tested = tested_values(graph)
    kept = {fuse_attention: tested, windows_to_linear: tested | Digits(graph).needed}
    stages = [
        [_except_for(fuse_experts, tested), *([attend_with_bias] if paging else [])],
        [_except_for(spread_experts, tested)],
        [_except_for(rule, kept[rule]) if rule in kept else rule for rule in PATTERNS],
        [make_mask_relative, fuse_into_weights, fuse_rotary, fuse_rotary_pairs, merge_movement, split_batch_from_heads],
        [project_batch_first, merge_batch_first, transpose_before_constants],
        [find_heads, *([] if precision == "fp32" else _FOR_ATTENTION_KERNEL)],
        [fuse_qkv, *decoding, merge_heads, apply_before_transpose, merge_transposes, fuse_activation, fuse_residual],
        *([[*paging, merge_transposes]] if paging else []),
        [squeeze_transpose],
    ]
    for stage in stages:
        rewrite(graph, [fold_lazily, *stage])
