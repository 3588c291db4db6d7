"""A timed launch of a profile, as the work that the cost model counts for it. docs/cost.md describes a row."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tico.program.cost.products import Blocking, Product, convolution_work, product_work
from tico.program.cost.rates import PASSES, Work
from tico.program.cost.streams import broadcasts, streamed, tiles_in
from tico.program.specs import DRAM, L1, ROW_MAJOR, TILE, DataType, Memory, Spec
from tico.program.target import Target, target_of

Row = dict[str, Any]

_KERNELS = {
    "GroupNorm": ["group norm"],
    "Softmax": ["softmax"],
    "Norm": ["norm"],
    "Embedding": [],
    "Pool": ["other"],
    "Halo": [],
    "Accumulation": ["arithmetic"],
    "Reduce": ["arithmetic"],
    "Rotary": ["arithmetic"] * 3,
}
"""By a part of the operation's name; the first that matches counts. The others go by their family."""
_FAMILIES = {"shard": [], "reorder": [], "tilize": ["tilize"], "norm": ["norm"], "collective": ["link"]}
_FUNCTIONS = re.compile("EXP|GELU|SILU|SIGMOID|TANH|ERF|LOG\\b|SQRT|RECIP|SIN\\b|COS\\b|POW|DIV|SOFTPLUS")


class Timed(NamedTuple):
    source: str
    family: str
    work: Work
    hertz: float
    seconds: float
    repeats: int


def read_rows(path: Path) -> list[Timed]:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    return [_timed(row) for row in rows]


def _timed(row: Row) -> Timed:
    target = target_of(row["arch"].removesuffix("_b0"))
    if row["family"] == "collective":
        chips, links = _number(row, "ring_size") or 2, _number(row, "num_links") or target.links
        target = replace(target, mesh=(1, chips), links=links)
    is_product = row["family"] in ("matmul", "conv") and len(row["inputs"]) > 1 and row["outputs"]
    work = (_product if is_product else _stream)(row, row["cores"] or math.prod(target.grid), target)
    return Timed(row["source"], row["family"], work, target.hertz, row["ns"] / 1e9, row["repeats"])


def _specs(tensors: list[Row]) -> list[Spec]:
    def spec(x: Row) -> Spec:
        layout = TILE if x["layout"] == "TILE" else ROW_MAJOR
        memory = DRAM if "DRAM" in x["memory"] else L1 if "INTERLEAVED" in x["memory"] else Memory.SHARDED
        dtype = DataType.__members__.get(x["dtype"], DataType.BFLOAT8_B)  # the others are of one byte
        return Spec((1, 1, *(x["logical"] if layout is TILE else x["shape"])), dtype, layout, memory)

    return [spec(x) for x in tensors if math.prod(x["shape"])]


def _number(row: Row, name: str) -> int | None:
    found = re.search(rf"\b{name}\W+(\d+)", json.dumps(row["attributes"]))
    return int(found[1]) if found and int(found[1]) else None


def _stream(row: Row, cores: int, target: Target) -> Work:
    reads, writes = _specs(row["inputs"]), _specs(row["outputs"])
    if not reads or not writes:
        return {"launch": 1}
    operation = row["op"]
    if re.search("Embedding|Slice(?!Write)|InterleavedToShardedPartial", operation):  # these read a part
        reads = [replace(x, shape=writes[0].shape) if tiles_in(x) > tiles_in(writes[0]) else x for x in reads]
    if re.search("SliceWrite|ShardedToInterleavedPartial|Move|Reshard|Copy", operation):  # the second is the result
        reads, writes = reads[:1], [replace(writes[0], shape=reads[0].shape)]
    if "Cache" in operation:
        writes = reads = [min(reads[:2], key=tiles_in)]
    return streamed(_kernels(row, reads, writes[0]), reads, writes, cores, target)


def _kernels(row: Row, reads: list[Spec], result: Spec) -> list[str]:
    if row["family"] == "eltwise":
        kernel = "function" if _FUNCTIONS.search(json.dumps(row["attributes"])) else "arithmetic"
        return [kernel] + ["broadcast"] * broadcasts(reads, result)
    if re.search("Reshape|Permute|Transpose", row["op"]) and result.layout is TILE:
        keeps_tiles = sorted(reads[0].shape[-2:]) == sorted(result.shape[-2:])
        return ["arithmetic" if keeps_tiles else "regroup"]
    by_name = (kernels for name, kernels in _KERNELS.items() if name in row["op"] and row["family"] != "collective")
    return next(by_name, _FAMILIES.get(row["family"], ["other"]))


def _product(row: Row, cores: int, target: Target) -> Work:
    a, b = _specs(row["inputs"])[:2]
    result = _specs(row["outputs"])[0]
    is_banked = b.memory is DRAM and "SHARDED" in row["inputs"][1]["memory"]
    product = Product(a, b, result, PASSES.get(row["fidelity"], 1), is_banked=is_banked)
    blocking = _blocking(row, product, cores)
    if row["family"] == "matmul":
        return product_work(product, blocking, target)
    weight_reads = math.ceil(blocking.height / (_number(row, "act_block_h_ntiles") or blocking.height))
    depth = _number(row, "act_block_w_ntiles") or blocking.depth
    blocking = replace(blocking, depth=depth, weight_reads=weight_reads)
    return convolution_work(product, blocking, _number(row, "window_hw") or 1, target)


def _blocking(row: Row, product: Product, cores: int) -> Blocking:
    """What the row's config says, and for the rest what follows from its cores and its shards."""
    rows, _, columns = product.sizes
    placement = row["inputs"][0]["memory"]
    text = json.dumps(row["attributes"])
    folds_batch = "SHARDED" in placement or "user_core_coord" in text or bool(_number(row, "fuse_batch"))
    folds_batch |= cores > rows * columns
    rows *= product.items if folds_batch else 1
    if "HEIGHT" in placement or (folds_batch and not product.has_one_matrix):
        across = 1
    elif rows == 1 and "Minimal" not in row["op"]:
        across = cores
    else:
        grids = (n for n in range(1, cores + 1) if cores % n == 0)
        across = min(grids, key=lambda n: math.ceil(rows * n / cores) + math.ceil(columns / n) + abs(n - cores / n))
    even = product.on_grid(cores // across, across, folds_batch)
    if "Minimal" in row["op"]:  # every row of its grid takes part, whether or not it has rows of the result
        return replace(even, depth=_number(row, "K_block_size") or even.depth, is_multicast=True)
    height = _number(row, "per_core_M") or even.height
    return replace(
        even,
        height=height,
        width=_number(row, "per_core_N") or even.width,
        depth=_number(row, "in0_block_w") or even.depth,
        weight_reads=math.ceil(height / (_number(row, "out_block_h") or height)),
    )
