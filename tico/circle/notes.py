"""JSON forms of what the metadata holds beside plain values: attributes, dimensions and structures."""

from typing import Any

from tico.ir import Dim, DType, Origin, Sym, Tree
from tico.ir.dims import FUNCTIONS, Apply, Symbol, product, symbol


def to_json(item: Any) -> Any:
    if isinstance(item, tuple | list):
        return [to_json(part) for part in item]
    if isinstance(item, DType):
        return {"dtype": item.value}
    if isinstance(item, Sym):
        return {"terms": [[n, *map(to_json, atoms)] for atoms, n in item.terms]}
    if isinstance(item, Symbol):
        return {"symbol": [item.name, item.low, item.high]}
    if isinstance(item, Apply):
        return {item.function: to_json((item.left, item.right))}
    return item


def from_json(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(from_json(part) for part in item)
    if not isinstance(item, dict):
        return item
    ((kind, parts),) = item.items()
    if kind == "dtype":
        return DType(parts)
    if kind == "symbol":
        return symbol(str(parts[0]), int(parts[1]), None if parts[2] is None else int(parts[2]))
    if kind == "terms":
        return sum(product(map(dim_from_json, term)) for term in parts)
    return FUNCTIONS[kind](*map(dim_from_json, parts))


def dim_from_json(item: Any) -> Dim:
    dim = from_json(item)
    if not isinstance(dim, int | Sym):
        raise ValueError(f"{item!r} is no dimension")
    return dim


def tree_to_json(tree: Tree) -> list[Any]:
    return [tree.kind, tree.value, to_json(tree.keys), [tree_to_json(child) for child in tree.children]]


def tree_from_json(item: Any) -> Tree:
    kind, value, keys, children = item
    return Tree(kind, value, from_json(keys), tuple(map(tree_from_json, children)))


def origin_to_name(origin: Origin) -> str:
    """`conv2d@0,2,3,1` is the node conv2d, permuted; a final `~` says that it is reshaped too."""
    perm = "" if origin.perm is None else "@" + ",".join(map(str, origin.perm))
    return origin.node + perm + "~" * origin.reshaped


def origin_from_name(name: str) -> Origin | None:
    if not name or name.startswith("%"):
        return None
    node, _, perm = name.removesuffix("~").partition("@")
    return Origin(node, tuple(map(int, perm.split(","))) if perm else None, name.endswith("~"))
