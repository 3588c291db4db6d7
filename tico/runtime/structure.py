"""Between a module's own arguments and results, and the flat tensors of its Graph."""

import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from torch.utils import _pytree as pytree

from tico.errors import InputError
from tico.ir import Entry, Parameter, Tree
from tico.runtime.inputs import with_defaults


class Record(dict[str, Any]):
    """Stands in for a result whose class the program has not imported. Fields are keys and attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _same_constant(a: Any, b: Any) -> bool:
    if isinstance(a, str) and not isinstance(b, str):
        return a == str(b)  # a dtype or a device is stored by its name
    return isinstance(b, bool | int | float | str | None) and (a == b or (a != a and b != b))


def _children(tree: Tree, item: Any, path: str) -> Iterator[tuple[Tree, Any, str]]:
    if tree.kind in ("tuple", "list", "namedtuple"):
        if not isinstance(item, tuple | list) or len(item) != len(tree.children):
            came = f"{len(item)} items" if isinstance(item, tuple | list) else type(item).__name__
            raise InputError(f"{path} should be a {tree.kind} of {len(tree.children)} items, and is {came}.")
        yield from ((child, part, f"{path}[{i}]") for i, (child, part) in enumerate(zip(tree.children, item)))
        return
    if not isinstance(item, Mapping):
        item = {key: getattr(item, key) for key in tree.keys if hasattr(item, str(key))}
    if set(item) != set(tree.keys):
        raise InputError(f"{path} should have the keys {list(tree.keys)}, and has {list(item)}.")
    yield from ((child, item[key], f"{path}[{key!r}]") for key, child in zip(tree.keys, tree.children))


def flatten(tree: Tree, item: Any, path: str, found: dict[int, Any]) -> None:
    """Put the tensors of `item` into `found`, by their places."""
    if tree.kind == "tensor":
        found[tree.value] = item
    elif tree.kind == "constant":
        if not _same_constant(tree.value, item):
            raise InputError(
                f"{path} was fixed at {tree.value!r} by the export, and is {item!r}. Export again with it."
            )
    elif tree.kind != "number":
        for child, part, where in _children(tree, item, path):
            flatten(child, part, where, found)


def _misfit(entry: Entry, came: str) -> InputError:
    names = [
        p.name + ("=None" if is_optional(entry, p) else "=" * p.keyword_only)
        for p in sorted(entry.parameters, key=lambda p: p.keyword_only)
    ]
    return InputError(f"The model takes ({', '.join(names)}), and got {came}.")


def is_optional(entry: Entry, parameter: Parameter) -> bool:
    return parameter.tree.kind == "tensor" and parameter.tree.value in entry.defaults


def bind(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What the caller gave for each input of the Graph. Optional inputs and constants may be left out."""
    positional = [parameter.name for parameter in entry.parameters if not parameter.keyword_only]
    if len(args) > len(positional):
        raise _misfit(entry, f"{len(args)} positional arguments")
    given = dict(zip(positional, args))
    for name, item in kwargs.items():
        if name in given or not any(name == parameter.name for parameter in entry.parameters):
            raise _misfit(entry, f"{name!r}{' twice' if name in given else ''}")
        given[name] = item
    found: dict[int, Any] = {}
    for parameter in entry.parameters:
        if is_optional(entry, parameter) and given.get(parameter.name) is None:
            continue
        if parameter.name in given:
            flatten(parameter.tree, given[parameter.name], parameter.name, found)
        elif any(leaf.kind == "tensor" for leaf in parameter.tree.leaves()):
            raise _misfit(entry, f"no {parameter.name!r}")
    return with_defaults(entry, found)


Binder = Callable[[Sequence[Any], Mapping[str, Any]], Sequence[Any]]


def binder(entry: Entry) -> Binder:
    """`bind` for one entry. It is quick where each input is an argument, and all come in order or all by name."""
    count = len(entry.graph.inputs)
    plain = [parameter for parameter in entry.parameters if parameter.tree.kind == "tensor"]
    if [parameter.tree.value for parameter in plain] != list(range(count)):
        return partial(bind, entry)
    names = dict.fromkeys(parameter.name for parameter in plain).keys()
    in_order = plain == entry.parameters[:count] and not any(parameter.keyword_only for parameter in plain)

    def quickly(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if entry.defaults and any(item is None for item in (*args, *kwargs.values())):
            return bind(entry, args, kwargs)
        if in_order and not kwargs and len(args) == count:
            return args
        if not args and len(names) == count and kwargs.keys() == names:
            return [kwargs[name] for name in names]
        return bind(entry, args, kwargs)

    return quickly


def _imported_class(name: str) -> type | None:
    """The class, if the program has imported it itself: a file never makes us import anything."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found
    # Classes defined inside functions have no path, but torch knows those that it has flattened.
    known = [kind for kind in pytree.SUPPORTED_NODES if f"{kind.__module__}:{kind.__qualname__}" == name]
    return known[-1] if known else None


@cache
def _stand_in(fields: tuple[str, ...]) -> Any:
    return namedtuple("Result", fields, rename=True)  # type: ignore[misc]


def _namedtuple(tree: Tree, items: list[Any]) -> Any:
    kind: Any = _imported_class(tree.value)
    if kind is not None and kind.__module__ == "torch.return_types":
        return kind(items)
    if kind is None or not issubclass(kind, tuple) or getattr(kind, "_fields", None) != tree.keys:
        kind = _stand_in(tree.keys)
    return tuple.__new__(kind, items)


def _record(tree: Tree, items: list[Any]) -> Any:
    """Fills the fields in directly. The constructor would be code that the file picks."""
    kind: Any = _imported_class(tree.value)
    fields = getattr(kind, "__dataclass_fields__", {})
    if not fields or not set(tree.keys) <= set(fields):
        return Record(zip(tree.keys, items))
    record = kind.__new__(kind)
    for name in fields:
        object.__setattr__(record, name, None)
    for name, item in zip(tree.keys, items):
        object.__setattr__(record, name, item)
        if isinstance(record, dict):  # as Hugging Face's outputs are
            record[name] = item
    return record


_BUILDERS = {
    "tuple": lambda tree, items: tuple(items),
    "list": lambda tree, items: items,
    "dict": lambda tree, items: (OrderedDict if tree.value == "ordered" else dict)(zip(tree.keys, items)),
    "namedtuple": _namedtuple,
    "record": _record,
}


def unflatten(tree: Tree, tensors: Sequence[Any]) -> Any:
    if tree.kind == "tensor":
        return tensors[tree.value]
    if tree.kind == "constant":
        return tree.value
    if tree.kind == "number":
        tensor = tensors[tree.value]
        return tensor if tensor.is_meta else tensor.item()
    return _BUILDERS[tree.kind](tree, [unflatten(child, tensors) for child in tree.children])
