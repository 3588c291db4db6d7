"""The launches that ttnn makes for a call, each with its work. A declaration's `priced_as` picks the function."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tico.program.buffers import is_view
from tico.program.calls import FUNCTIONS
from tico.program.calls.elementwise import OPERAND_ACTIVATIONS
from tico.program.calls.matmul import BANKED_CONFIG, NARROW, blocks_of, fused_activation
from tico.program.calls.table import resized, specs_of, tiles_of
from tico.program.cost.products import (
    Blocking,
    Product,
    attention_work,
    banked_work,
    convolution_work,
    decoding_work,
    one_of_a_stack,
    product_work,
)
from tico.program.cost.rates import LAUNCH, PASSES, RATES, Work, cycles_of
from tico.program.cost.streams import broadcasts, pages_in, streamed
from tico.program.sharding import BLOCK
from tico.program.specs import DRAM, GELU_FROM_TABLE, ROW_MAJOR, TILE, TILE_SIZE, Memory, Spec, TtnnObject, round_up
from tico.program.steps import Call
from tico.program.target import Target

_ACTIVATIONS = {"GELU": "gelu", "GELU_TANH": "function", "SIGMOID": "function", "SILU": "function", "TANH": "function"}
"""The others are plain arithmetic."""


def launches_of(call: Call, target: Target) -> list[Work]:
    return [] if is_view(call) else PRICES[FUNCTIONS[call.function].priced_as](call, target)


def cycles_of_call(call: Call, target: Target) -> float:
    return sum(map(cycles_of, launches_of(call, target)))


def option(call: Call, name: str) -> Any:
    """From whichever of the call's configs has it."""
    found = (item.option(name) for item in call.kwargs.values() if isinstance(item, TtnnObject))
    return next((item for item in found if item is not None), None)


def passes_of(call: Call) -> int:
    fidelity = option(call, "math_fidelity")
    return PASSES[fidelity.name] if fidelity else 1


def _operands(call: Call) -> tuple[list[Spec], list[Spec]]:
    """As much as the call reads and writes."""
    function = FUNCTIONS[call.function]
    reads = [x.spec for x in replace(call, kwargs=function.own_arguments(call.kwargs)).operands]
    writes = [x.spec for x in call.results]
    if function.writes is not None:
        reads.remove(call.args[function.writes].spec)
        writes = [replace(writes[0], shape=reads[0].shape)] if reads else writes
    if function.picks_from is not None:
        whole = call.args[function.picks_from].spec
        reads[reads.index(whole)] = min(whole, replace(whole, shape=writes[0].shape), key=lambda x: x.nbytes)
    return reads, writes


def _launch(kernels: list[str], reads: list[Spec], writes: list[Spec], target: Target) -> Work:
    cores = min(math.prod(target.grid), max(map(pages_in, (*reads, *writes))))
    return streamed(kernels, reads, writes, cores, target)


def _streams(kernel: str, call: Call, target: Target) -> list[Work]:
    return [_launch([kernel], *_operands(call), target)]


def _norm(call: Call, target: Target) -> list[Work]:
    """Sharded by width, each core takes its part of the one row."""
    reads, writes = _operands(call)
    if share := option(call, "block_w"):
        reads, writes = (
            [replace(x, shape=(*x.shape[:-1], share * TILE_SIZE)) for x in part] for part in (reads, writes)
        )
    return [_launch(["norm"], reads, writes, target)]


def _all_reduce(call: Call, target: Target) -> list[Work]:
    """Along each axis of the mesh, a reduce-scatter and then an all-gather."""
    whole, launches = call.results[0].spec, []
    for chips in (count for count in target.mesh if count > 1):
        line, part = replace(target, mesh=(1, chips)), replace(whole, shape=(TILE_SIZE, _part_of(whole, chips)))
        launches += [_launch(["link"], [whole], [part], line), _launch(["link"], [part], [whole], line)]
    return launches


def _part_of(x: Spec, chips: int) -> int:
    """The width of a row of tiles that holds a chip's part."""
    return math.ceil(pages_in(x) / chips) * TILE_SIZE


def _activation(activation: TtnnObject | None) -> str | None:
    if activation is None or not activation.args:
        return None
    return "table" if activation == GELU_FROM_TABLE else _ACTIVATIONS.get(activation.args[0].name, "arithmetic")


def _elementwise(kernel: str, call: Call, target: Target) -> list[Work]:
    reads, writes = _operands(call)
    activations = (one for keyword in (*OPERAND_ACTIVATIONS, "activations") for one in call.kwargs.get(keyword, ()))
    fused = filter(None, map(_activation, activations))
    return [_launch([kernel, *fused] + ["broadcast"] * broadcasts(reads, writes[0]), reads, writes, target)]


def _move(call: Call, target: Target) -> list[Work]:
    """What cuts through tiles goes by way of row-major layout."""
    reads, writes = _operands(call)
    function, (args, kwargs) = FUNCTIONS[call.function], specs_of((call.args, call.kwargs))
    path = function.path(*args, **function.own_arguments(kwargs)) or {}
    if writes[0].layout is not TILE or not path.get("unaligned"):
        return [_launch(["tilize"] * (len({x.layout for x in (*reads, *writes)}) > 1), reads, writes, target)]
    rows, result = ([replace(x, layout=ROW_MAJOR) for x in part] for part in (reads, writes))
    untilize, tilize = _launch(["tilize"], reads, rows, target), _launch(["tilize"], result, writes, target)
    return [untilize, _launch([], rows, result, target), tilize]


def _reorder(call: Call, target: Target) -> list[Work]:
    (x,), (result,) = _operands(call)
    keeps_tiles = sorted(x.shape[-2:]) == sorted(result.shape[-2:])
    return [
        _launch([] if x.layout is ROW_MAJOR else ["arithmetic" if keeps_tiles else "regroup"], [x], [result], target)
    ]


def product_of(call: Call) -> Product:
    a, b = specs_of(call.args)
    if b.memory is Memory.BANKED:  # only `banked_work` gains by it
        b = replace(b, memory=DRAM)
    if call.kwargs.get("transpose_b"):
        b = replace(b, shape=(*b.shape[:-2], b.shape[-1], b.shape[-2]))
    return Product(a, b, call.results[0].spec, passes_of(call), _activation(fused_activation(**call.kwargs)))


def _product(call: Call, target: Target) -> list[Work]:
    product, config = product_of(call), call.kwargs.get("program_config")
    if config is None:
        return [product_work(product, _chosen_by_ttnn(product, "core_grid" in call.kwargs, target), target)]
    if config.path == BANKED_CONFIG:
        return [banked_work(product, config.option("in0_block_w"), target)]
    return [product_work(product, _blocking(config, 1 if product.has_one_matrix else product.items), target)]


def _blocking(config: TtnnObject, turns: int = 1) -> Blocking:
    height, width, block_h, block_w, sub_h, sub_w, depth = blocks_of(config)
    return Blocking(height, width, depth, turns, height // block_h, width // block_w, (sub_h, sub_w))


def _sparse_product(call: Call, target: Target) -> list[Work]:
    """ttnn fills the result with zeros, and then takes the matrices in turn."""
    (a, b), result = specs_of(call.args), call.results[0].spec
    one = product_work(one_of_a_stack(a, b, passes_of(call)), _blocking(call.kwargs["program_config"]), target)
    turns = call.density * b.shape[1]
    work = {name: units if RATES[name].resource == LAUNCH else units * turns for name, units in one.items()}
    return [_launch([], [], [result], target), work]


def _chosen_by_ttnn(product: Product, has_grid: bool, target: Target) -> Blocking:
    """Without a grid or shards, ttnn computes a batch one item at a time."""
    folds_batch = has_grid or not product.a.memory.is_interleaved
    rows, _, columns = product.sizes
    rows *= product.items if folds_batch else 1
    down, across = target.grid
    if min(rows, columns) == 1 or max(rows, columns) > NARROW * min(rows, columns):
        down, across = (1, down * across) if columns >= rows else (down * across, 1)
    return product.on_grid(down, across, folds_batch)


def _convolution(call: Call, target: Target) -> list[Work]:
    """ttnn shards the image, gives each core the pixels around its own, and multiplies."""
    image, result = call.kwargs["input_tensor"].spec, call.results[0].spec
    lines, window_width = call.kwargs["kernel_size"]
    channels, scheme = call.kwargs["in_channels"], option(call, "shard_layout")
    channels = round_up(channels) if image.layout is TILE else channels
    shards = replace(image, memory=Memory.SHARDED)
    inner = lines * tiles_of(window_width * channels) * TILE_SIZE  # groups are filled up with zeros
    weights = Spec((inner, result.shape[-1]), option(call, "weights_dtype") or image.dtype, TILE, DRAM)
    product = Product(shards, weights, result, passes_of(call), _activation(option(call, "activation")))
    down, across = target.grid if scheme and scheme.name == BLOCK else (math.prod(target.grid), 1)
    blocking = product.on_grid(down, across, folds_batch=True)
    is_moved = image.memory.is_interleaved or (scheme is not None and image.scheme not in (None, scheme.name))
    before = [_launch([], [image], [shards], target)] * is_moved
    if max(lines, window_width, *call.kwargs.get("stride", ())) == 1:
        return [*before, product_work(product, blocking, target)]
    block_height = tiles_of(option(call, "act_block_h_override") or 0) or blocking.height
    depth = math.ceil(tiles_of(inner) / (lines if across == 1 else across))
    blocking = replace(blocking, depth=depth, weight_reads=math.ceil(blocking.height / block_height))
    return [*before, _launch([], [shards], [shards], target), convolution_work(product, blocking, lines, target)]


def _pool(call: Call, target: Target) -> list[Work]:
    (image,), writes = _operands(call)
    shards = replace(image, memory=Memory.SHARDED)
    return [_launch([], [image], [shards], target), _launch(["other"], [shards], writes, target)]


def _attention(call: Call, target: Target) -> list[Work]:
    q, k, _ = specs_of(call.args)
    mask, is_causal = specs_of(call.kwargs.get("attn_mask")), call.kwargs.get("is_causal", True)
    chunks = option(call, "q_chunk_size") or TILE_SIZE, option(call, "k_chunk_size") or TILE_SIZE
    work = dict(attention_work(q, k, mask, chunks, passes_of(call), is_causal, target))
    if option(call, "exp_approx_mode") is False:
        work["function"] = work["attention score"]
    return [work]


def _seen(call: Call, table: Spec) -> Spec:
    """The keys of each sequence, if it reads its whole page table, or as much of it as its window lets it."""
    cache = call.args[1].spec
    keys = table.shape[1] * cache.shape[2]
    keys = min(keys, call.kwargs.get("sliding_window_size", keys))
    return replace(cache, shape=(table.shape[0], cache.shape[1], keys, cache.shape[3]))


def _paged_decoding(call: Call, target: Target) -> list[Work]:
    keys = _seen(call, call.kwargs["page_table_tensor"].spec)
    return [decoding_work(call.args[0].spec, keys, option(call, "k_chunk_size"), passes_of(call), target)]


def _paged_prefill(call: Call, target: Target) -> list[Work]:
    """The chunk is the last of the keys, so on average a query sees half of it."""
    q, keys = call.args[0].spec, _seen(call, call.args[3].spec)
    count = max(keys.shape[2] - q.shape[2] // 2, min(keys.shape[2], q.shape[2] // 2))
    keys, chunk = replace(keys, shape=resized(keys.shape, 2, count)), option(call, "k_chunk_size")
    work = dict(attention_work(q, keys, None, (option(call, "q_chunk_size"), chunk), passes_of(call), False, target))
    return [work | {"function": work["attention score"]}]


PRICES: dict[str, Callable[[Call, Target], list[Work]]] = {
    **{kernel: partial(_elementwise, kernel) for kernel in ("arithmetic", "function", "gelu")},
    **{kernel: partial(_streams, kernel) for kernel in ("softmax", "other")},
    "link": _all_reduce,
    "reduction": partial(_streams, "arithmetic"),
    "norm": _norm,
    "move": _move,
    "reorder": _reorder,
    "product": _product,
    "sparse product": _sparse_product,
    "convolution": _convolution,
    "pool": _pool,
    "attention": _attention,
    "paged decoding": _paged_decoding,
    "paged prefill": _paged_prefill,
}
