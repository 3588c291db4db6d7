"""What a unit of each kind of work costs, in cycles of the chip's clock.

`python -m benchmarks.cost ROWS.jsonl --fit` gives the numbers in `FITTED`. They come from 4,983 calls that
Tenstorrent timed on cards and published under the Apache-2.0 licence; docs/cost.md names the sources.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

Work = Mapping[str, float]
"""The units of each rate that one launch needs. They are its busiest core's, unless all cores share the resource."""

LAUNCH, RESULT, ACTIVATION = "launch", "writing the result", "fused activation"
SERIAL = (LAUNCH, RESULT, ACTIVATION)
"""Nothing overlaps with these. The other resources work at the same time."""
OVERLAP = 4
"""Their times are combined by the norm of this order."""
MATRIX, VECTOR, UNPACKER, PACKER = "matrix engine", "vector unit", "unpacker", "packer"
READER, WRITER, DRAM, NOC, LATENCY, LINK = "reader", "writer", "DRAM", "NoC", "latency", "links between chips"


class Rate(NamedTuple):
    resource: str
    cycles: float
    unit: str


FITTED = {
    "launch": Rate(LAUNCH, 1990, "launch"),
    "product setup": Rate(LAUNCH, 669, "launch"),
    "dram": Rate(DRAM, 1.51, "cycle at the peak rate"),
    "dram banks": Rate(DRAM, 1.05, "cycle at the peak rate"),
    "dram result": Rate(RESULT, 3.49, "cycle at the peak rate"),
    "l1 result": Rate(RESULT, 0.144, "byte"),
    "l1": Rate(NOC, 0.028, "byte"),
    "link": Rate(LINK, 2.26, "cycle at the peak rate"),
    "dram page": Rate(READER, 573, "page"),
    "l1 page": Rate(READER, 133, "page"),
    "read": Rate(READER, 0.0259, "byte"),
    "dram page out": Rate(WRITER, 129, "page"),
    "l1 page out": Rate(WRITER, 109, "page"),
    "multicast": Rate(READER, 0.0815, "byte"),
    "read weights": Rate(WRITER, 0.0367, "byte"),
    "multicast weights": Rate(WRITER, 0.0982, "byte"),
    "window row": Rate(READER, 26.3, "page"),
    "unpack": Rate(UNPACKER, 0.0225, "byte"),
    "pack": Rate(PACKER, 37.9, "tile"),
    "block": Rate(LATENCY, 1090, "block"),
    "arithmetic": Rate(VECTOR, 217, "tile"),
    "function": Rate(VECTOR, 2030, "tile"),
    "broadcast": Rate(READER, 1110, "tile"),
    "tilize": Rate(UNPACKER, 96.9, "tile"),
    "regroup": Rate(WRITER, 4240, "tile"),
    "norm": Rate(VECTOR, 815, "tile"),
    "softmax": Rate(VECTOR, 144, "tile"),
    "group norm": Rate(VECTOR, 7290, "tile"),
    "reduced row": Rate(VECTOR, 4590, "row of tiles"),
    "other": Rate(VECTOR, 1130, "tile"),
}
PUBLISHED = {
    "pass": Rate(MATRIX, 16, "pass over a pair of tiles"),
    "gelu": Rate(VECTOR, 2849, "tile"),
    "table": Rate(VECTOR, 223, "tile"),
    "hop": Rate(LAUNCH, 1000, "step from a chip to the next"),
    # These two give the published use of the matrix engine in attention: 37% with chunks of 64, and 60% with 128.
    "attention score": Rate(MATRIX, 85, "tile"),
    "attention chunk": Rate(MATRIX, 1300, "block"),
}
RATES = FITTED | PUBLISHED | {"activation": Rate(ACTIVATION, 1, "cycle of the vector unit, after the product")}
PASSES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}


def cycles_by_resource(work: Work) -> dict[str, float]:
    cycles: dict[str, float] = defaultdict(float)
    for name, units in work.items():
        cycles[RATES[name].resource] += units * RATES[name].cycles
    return cycles


def cycles_of(work: Work) -> float:
    """Resources that work together also wait for each other, so two that are equally busy take 19% longer."""
    cycles = cycles_by_resource(work)
    serial = sum(cycles.pop(resource, 0) for resource in SERIAL)
    return serial + sum(count**OVERLAP for count in cycles.values()) ** (1 / OVERLAP)
