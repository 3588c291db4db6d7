"""The most that a file may ask for. docs/format.md has the same table, and a test holds the two together."""

from typing import NamedTuple

from tico.ir import GraphError, Node


class FileLimit(NamedTuple):
    most: int
    what: str


LIMITS = {
    "rank": FileLimit(64, "dimensions of a tensor"),
    "operators": FileLimit(1_000_000, "operators in a subgraph, or operator codes"),
    "tensors": FileLimit(4_000_000, "tensors in a subgraph, or buffers"),
    "subgraphs": FileLimit(1024, "subgraphs, signatures or metadata entries"),
    "calls": FileLimit(1024, "calls of a subgraph by IF and WHILE, counting those in a shared one at each use"),
    "nesting": FileLimit(16, "levels of branches and loops inside each other"),
    "sharing": FileLimit(16, "times its own size in tables, vectors and strings, counting shared ones at each use"),
    "name": FileLimit(4096, "characters in the path of a source file or a module"),
    "json": FileLimit(400, "levels of nesting in the metadata"),
    "structure": FileLimit(192, "levels of nesting in an argument or result"),
    "depth": FileLimit(64, "levels of nesting in a dynamic size"),
    "terms": FileLimit(512, "terms in a dynamic size, or factors in one term"),
    "product": FileLimit(2048, "terms in a shape's product, before like ones are joined"),
    "factors": FileLimit(200_000, "symbols and numbers in a dynamic size, or in a shape's product"),
    "window": FileLimit(1 << 24, "as the stride, dilation or padding of a convolution or pool"),
    "tensor": FileLimit(1 << 38, "bytes in one tensor"),
    "memory": FileLimit(1 << 39, "bytes of inputs, state and computed tensors at one time"),
}


class BeyondLimit(GraphError):
    """A file, or a call of it, asks for more than `LIMITS` allows."""


def _subject(where: object) -> object:
    return f"{where.op} at {where.source}" if isinstance(where, Node) else where or "it"


def within(limit: str, amount: float, where: object = None) -> None:
    most, what = LIMITS[limit]
    if amount > most:
        count = f"{amount:,}" if amount < 10**24 else "more than 10**24"
        raise BeyondLimit(f"{_subject(where)} asks for {count} {what}, and the limit is {most:,}")
