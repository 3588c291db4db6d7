"""JSON forms of what the metadata holds beside plain values: attributes, dimensions and structures."""

from collections.abc import Callable
from typing import Any

from tico.circle.expressions import INT64, Expressions
from tico.circle.limits import LIMITS, within
from tico.ir import Dim, DType, GraphError, Origin, Sym, Tree
from tico.ir.dims import FUNCTIONS, Apply, Symbol, product, symbol
from tico.ir.ops.declare import expect

_MOST_LETTERS = 64  # expressions are sorted by their text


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


def from_json(item: Any, expressions: Expressions) -> Any:
    """Read an operator's attribute from its JSON form."""
    match item:
        case list():
            return tuple(from_json(part, expressions) for part in item)
        case {"dtype": name}:
            return DType(name)
        case dict():
            return dim_from_json(item, expressions)
    return item


def _is_size(item: Any) -> bool:
    return type(item) is int and item in INT64


def _term(factors: list[Any], expressions: Expressions) -> Dim:
    within("terms", len(factors) - 1)
    dims = [dim_from_json(factor, expressions) for factor in factors]
    expressions.check_product(dims, "terms")
    expressions.check(term := product(dims))
    return term


def dim_from_json(item: Any, expressions: Expressions) -> Dim:
    dim: Dim = 0
    match list(item.items()) if isinstance(item, dict) else None:
        case None if _is_size(item):
            return item
        case [("symbol", [str(name), low, high])] if _is_size(low) and (high is None or _is_size(high)):
            expect(len(name) <= _MOST_LETTERS, "a dynamic dimension has too long a name")
            if low < 0 or (high is not None and high < low):
                raise GraphError(f"the dynamic dimension {name} runs from {low} to {high}")
            dim = symbol(name, low, high)
        case [("terms", list(terms))] if all(isinstance(term, list) for term in terms):
            within("terms", len(terms))
            for term in terms:
                dim += _term(term, expressions)
                within("terms", len(dim.terms) if isinstance(dim, Sym) else 1)
        case [(function, [a, b])] if function in FUNCTIONS:
            left, right = dim_from_json(a, expressions), dim_from_json(b, expressions)
            if function == "floordiv" and right == 0:
                raise GraphError("a dynamic size is divided by zero")
            dim = FUNCTIONS[function](left, right)
        case _:
            raise GraphError(f"{item!r:.80} in its metadata is no dimension")
    if not isinstance(dim, Sym) and dim not in INT64:
        raise GraphError("a size in its metadata is beyond int64")
    expressions.check(dim)
    return dim


def tree_to_json(tree: Tree) -> list[Any]:
    return [tree.kind, tree.value, to_json(tree.keys), [tree_to_json(child) for child in tree.children]]


def _is_plain(item: Any) -> bool:
    return isinstance(item, bool | int | float | str | None)


def _is_key(item: Any) -> bool:
    return all(map(_is_key, item)) if isinstance(item, list) else _is_plain(item)


def _key(item: Any) -> Any:
    return tuple(map(_key, item)) if isinstance(item, list) else item


def _is_place(value: Any, keys: list[Any], count: int) -> bool:
    return type(value) is int and value >= 0 and not keys and not count


def _is_sequence(value: Any, keys: list[Any], count: int) -> bool:
    return value is None and not keys


def _is_dict(value: Any, keys: list[Any], count: int) -> bool:
    return value in (None, "ordered") and _is_key(keys) and len(set(_key(keys))) == len(keys) == count


def _is_class(value: Any, keys: list[Any], count: int) -> bool:
    return all(isinstance(name, str) for name in (value, *keys)) and _is_dict(None, keys, count)


TREE_KINDS: dict[str, Callable[[Any, list[Any], int], bool]] = {
    **dict.fromkeys(("tensor", "number"), _is_place),
    "constant": lambda value, keys, count: _is_plain(value) and not keys and not count,
    **dict.fromkeys(("tuple", "list"), _is_sequence),
    "dict": _is_dict,
    **dict.fromkeys(("namedtuple", "record"), _is_class),
}
"""Whether a value, keys and a number of children suit the kind."""


def tree_from_json(item: Any, depth: int = 0) -> Tree:
    within("structure", depth)
    match item:
        case [str(kind), value, list(keys), list(parts)] if kind in TREE_KINDS and TREE_KINDS[kind](
            value, keys, len(parts)
        ):
            return Tree(kind, value, _key(keys), tuple(tree_from_json(part, depth + 1) for part in parts))
    raise GraphError(f"{item!r:.80} in its metadata is no structure of an argument or a result")


def origin_to_name(origin: Origin) -> str:
    """`conv2d@0,2,3,1` is the node conv2d, permuted; a final `~` says that it is reshaped too."""
    perm = "" if origin.perm is None else "@" + ",".join(map(str, origin.perm))
    return origin.node + perm + "~" * origin.reshaped


def origin_from_name(name: str) -> Origin | None:
    if not name or name[0] == "%":
        return None
    node, _, order = name.removesuffix("~").partition("@")
    axes = order.split(",") if order else []
    if axes and (len(axes) > LIMITS["rank"].most or set(axes) != set(map(str, range(len(axes))))):
        raise GraphError(f"the tensor name {name!r:.80} has no permutation")
    return Origin(node, tuple(map(int, axes)) or None, name.endswith("~"))
