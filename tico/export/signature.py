"""The Python structure of a program's arguments and results."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tico.errors import ExportError
from tico.ir import Entry, Parameter, Tree


def constant(item: Any) -> Tree:
    if isinstance(item, torch.dtype | torch.device):
        item = str(item)
    if not isinstance(item, bool | int | float | str | None):
        raise ExportError(f"The model takes or returns a {type(item).__name__}. Use tensors, numbers and strings.")
    return Tree("constant", item)


def _class_name(kind: Any) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def to_tree(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    children = tuple(to_tree(spec.child(i), leaves) for i in range(spec.num_children))
    kind: Any = spec.type if isinstance(spec.type, type) else spec.context  # a namedtuple's class is its context
    if fields := getattr(kind, "_fields", None) or (issubclass(kind, tuple) and getattr(kind, "__match_args__", None)):
        return Tree("namedtuple", _class_name(kind), tuple(fields), children)
    if issubclass(kind, tuple | list):
        return Tree("tuple" if issubclass(kind, tuple) else "list", children=children)
    if dataclasses.is_dataclass(kind) and isinstance(spec.context, list):
        # torch notes the fields that are set and those that are None; Hugging Face only the former.
        keys = spec.context[0] if spec.context and isinstance(spec.context[0], list) else spec.context
        if len(keys) == len(children):
            return Tree("record", _class_name(kind), tuple(keys), children)
    elif issubclass(kind, Mapping):
        keys = spec.context[1] if hasattr(kind, "default_factory") else spec.context
        if all(isinstance(key, bool | int | float | str | None) for key in pytree.tree_leaves(keys)):
            return Tree("dict", "ordered" if kind is OrderedDict else None, tuple(keys), children)
    raise ExportError(
        f"The model takes or returns a {kind.__name__}, whose structure a file cannot hold. "
        "Use tuples, lists, dataclasses, and dicts with plain keys."
    )


def parameters_of(program: ExportedProgram, leaves: Sequence[Tree], positional: Sequence[str]) -> list[Parameter]:
    args, kwargs = to_tree(program.call_spec.in_spec, iter(leaves)).children
    signature = program.module_call_graph[0].signature
    names = list(getattr(signature, "forward_arg_names", None) or ())[: len(args.children)]
    names += [f"arg{i}" for i in range(len(names), len(args.children))]
    parameters = [Parameter(name, tree) for name, tree in zip(names, args.children)]
    keywords = dict(zip(kwargs.keys, kwargs.children))
    # A keyword may also be given by position, as long as that means the same to `forward`.
    for name in positional[len(parameters) :]:
        if name not in keywords:
            break
        parameters.append(Parameter(name, keywords.pop(name)))
    return parameters + [Parameter(name, tree, keyword_only=True) for name, tree in keywords.items()]


def make_optional(entry: Entry, defaults: Mapping[str, int]) -> None:
    """Let a call leave these arguments out. One with a dynamic size that no other input has stays required."""
    entry.defaults = {p.tree.value: defaults[p.name] for p in entry.parameters if p.name in defaults}
    entry.defaults = {place: fill for place, fill in entry.defaults.items() if entry.can_size(place)}


def _paths(tree: Tree, path: tuple[str, ...]) -> Iterator[tuple[int, tuple[str, ...]]]:
    if tree.kind in ("tensor", "number"):
        yield tree.value, path
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children):
        yield from _paths(child, (*path, str(key)))


def tensor_names(roots: Sequence[tuple[str, Tree]]) -> dict[int, str]:
    """A different name for each place, from the way to it: `pair.0`, `batch.mask`."""
    names: dict[str, int] = {}
    for root, tree in roots:
        for place, path in _paths(tree, (root,) if root else ()):
            name = ".".join(path).encode(errors="backslashreplace").decode() or "output"  # a key need not be Unicode
            while name in names:
                name += "_"
            names[name] = place
    return {place: name for name, place in names.items()}
