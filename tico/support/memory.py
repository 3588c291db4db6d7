"""All that a module can remember between calls, so that a change to it can be found and undone.

That is its attributes and what they hold, and for the user's own code also class attributes, closures and globals.
"""

import io
import pickle
import random
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tico.support.user_code import is_library, package_of

Path = tuple[Any, ...]
"""The keys that lead from a module to a place, as in ("_modules", "cell", "past", 0)."""

REGISTRIES = ("_modules", "_buffers", "_parameters")
_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, slice, np.generic, torch.dtype, torch.device)
_MOST_ITEMS = 1 << 16
"""A larger collection is data, such as a vocabulary, and only its length is watched."""
_ABSENT: Any = object()


class _Kind(NamedTuple):
    """How to read the parts of one kind of object, and how to write them all back."""

    read: Callable[[Any], dict[Any, Any]]
    write: Callable[[Any, dict[Any, Any]], object] | None = None
    has_names: bool = False
    """Whether its keys are names that appear in code."""


def _is_own(file: str | None) -> bool:
    return file is not None and not is_library(file) and not package_of(file)


def _file_of(kind: type) -> str | None:
    in_a_notebook = "<main>" if kind.__module__ == "__main__" else None
    unregistered = None if kind.__module__ in sys.modules else "<loaded>"
    return getattr(sys.modules.get(kind.__module__), "__file__", in_a_notebook or unregistered)


@lru_cache(1024)
def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _attributes(item: Any) -> dict[str, Any]:
    slots = {name: getattr(item, name) for name in _slots(type(item)) if hasattr(item, name)}  # type: ignore[arg-type]
    return {**getattr(item, "__dict__", {}), **slots, "__class__": type(item)}


def _set_attributes(item: Any, parts: dict[str, Any]) -> None:
    special = (*_slots(type(item)), "__class__")  # type: ignore[arg-type]
    for name in special:
        if (now := getattr(item, name, _ABSENT)) is not parts.get(name, now):
            object.__setattr__(item, name, parts[name])
        elif now is not _ABSENT and name not in parts:
            object.__delattr__(item, name)
    if hasattr(item, "__dict__"):
        plain = {name: part for name, part in parts.items() if name not in special}
        if list(plain) != list(vars(item)):
            vars(item).clear()
        vars(item).update(plain)


def _class_attributes(kind: type) -> dict[str, Any]:
    own = vars(kind).items() if _is_own(_file_of(kind)) else ()
    parts = {name: part for name, part in own if name == "__call__" or not name.startswith("__")}
    return parts and {**parts, "__bases__": kind.__bases__}


def _set_class_attributes(kind: type, parts: dict[str, Any]) -> None:
    for name in _class_attributes(kind).keys() - parts.keys():
        delattr(kind, name)
    for name, part in parts.items():
        if name != "__bases__" and vars(kind).get(name, _ABSENT) is not part:
            setattr(kind, name, part)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _defaults(function: FunctionType) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    return dict(zip(code.co_varnames[code.co_argcount - len(values) :], values))


def _variables(function: FunctionType) -> dict[str, Any]:
    parts, code = dict(vars(function)), function.__code__  # a decorator's `__wrapped__` is among these
    if _is_own(code.co_filename):
        parts |= {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # the cell is still empty
                parts[name] = cell.cell_contents
        parts |= _defaults(function)
    return parts


def _set_variables(function: FunctionType, parts: dict[str, Any]) -> None:
    cells, now = dict(zip(function.__code__.co_freevars, function.__closure__ or ())), _variables(function)
    for name, part in parts.items():
        if now.get(name, _ABSENT) is part:
            continue
        if name in cells:
            cells[name].cell_contents = part
        elif name in (defaults := _defaults(function)):
            function.__defaults__ = tuple((defaults | {name: part}).values())
        else:
            (vars(function) if name in vars(function) else function.__globals__)[name] = part


def _numbered(items: Any) -> dict[int, Any]:
    return dict(enumerate(items))


def _refill_sequence(items: Any, parts: dict[Any, Any]) -> None:
    items.clear()
    items.extend(parts.values())


def _refill_dict(items: Any, parts: dict[Any, Any]) -> None:
    items.clear()
    for key, part in parts.items():
        items[key] = part


def _refill_set(items: set[Any], parts: dict[Any, Any]) -> None:
    items.clear()
    items.update(parts)


def _array_bytes(array: np.ndarray) -> dict[Any, Any]:
    is_watched = array.flags.writeable and array.size <= _MOST_ITEMS and not array.dtype.hasobject
    return {...: array.tobytes()} if is_watched else {}


def _refill_array(array: np.ndarray, parts: dict[Any, Any]) -> None:
    array[...] = np.frombuffer(parts[...], array.dtype).reshape(array.shape)


def _random_state(generator: Any) -> dict[Any, Any]:
    return {...: pickle.dumps(generator.__getstate__())}


def _set_random_state(generator: Any, parts: dict[Any, Any]) -> None:
    generator.__setstate__(pickle.loads(parts[...]))


def _fields(*names: str) -> _Kind:
    return _Kind(lambda item: {name: getattr(item, name) for name in names})


_OBJECT = _Kind(_attributes, _set_attributes, has_names=True)
_LARGE = _Kind(lambda items: {...: len(items)})
_KINDS: list[tuple[Any, _Kind | None]] = [
    ((*_PLAIN, Tensor, io.IOBase, torch.jit.ScriptModule), None),
    ((nn.Module, SimpleNamespace, UserDict, UserList), _OBJECT),
    (dict, _Kind(lambda items: dict(items.items()), _refill_dict)),
    ((list, deque), _Kind(_numbered, _refill_sequence)),
    (tuple, _Kind(_numbered)),
    (set, _Kind(dict.fromkeys, _refill_set)),
    (np.ndarray, _Kind(_array_bytes, _refill_array)),
    (random.SystemRandom, None),
    ((random.Random, np.random.RandomState, np.random.BitGenerator), _Kind(_random_state, _set_random_state)),
    (np.random.Generator, _fields("bit_generator")),
    (type, _Kind(_class_attributes, _set_class_attributes, has_names=True)),
    (FunctionType, _Kind(_variables, _set_variables, has_names=True)),
    (MethodType, _fields("__self__", "__func__")),
    ((staticmethod, classmethod), _fields("__func__")),
    (property, _fields("fget", "fset")),
    (partial, _fields("func", "args", "keywords")),
]
_ITERATOR = _Kind(lambda _: {...: object()})
"""Nothing shows how far an iterator has come, so it always counts as changed."""


@lru_cache(1024)
def _kind_of_type(kind: type) -> _Kind | None:
    for bases, known in _KINDS:
        if issubclass(kind, bases):
            return known
    if (file := _file_of(kind)) and not is_library(file):
        return _OBJECT
    return _ITERATOR if issubclass(kind, Iterator) else None


def _kind_of(item: Any) -> _Kind | None:
    if isinstance(item, dict | list | tuple | set | deque) and len(item) > _MOST_ITEMS:
        return _LARGE
    return _kind_of_type(type(item))  # type: ignore[arg-type]


def _same(old: Any, new: Any) -> bool:
    """Whether two values are the same, apart from their parts, which are places of their own."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, _PLAIN):
        return repr(old) == repr(new)
    return _kind_of(old) is not None and not isinstance(old, nn.Module | FunctionType | type)


def is_registered(path: Path) -> bool:
    """Whether the place is a buffer or a parameter that torch knows of. A module in a plain list has none."""
    return len(path) > 1 and path[-2] in ("_buffers", "_parameters") and set(path[:-2:2]) <= {"_modules"}


def value_at(item: Any, path: Path) -> Any:
    """What is there now, or None."""
    for key in path:
        kind = _kind_of(item)
        item = kind.read(item).get(key) if kind else None
    return item


def put(item: Any, path: Path, value: Any) -> Any:
    """Put a value in a place, and return `item`, or its replacement if it is a tuple."""
    if not path:
        return value
    kind = _kind_of(item)
    assert kind
    parts = kind.read(item)
    old = parts.get(path[0], _ABSENT)
    parts[path[0]] = put(old, path[1:], value)
    if old is not parts[path[0]]:
        if isinstance(item, tuple):
            return getattr(item, "_make", type(item))(parts.values())
        if kind.write:
            kind.write(item, parts)
    return item


def _module_paths(module: nn.Module) -> dict[Path, Any]:
    return {
        tuple(key for name in path.split(".") if name for key in ("_modules", name)): part
        for path, part in module.named_modules()
    }


class Memory:
    """What each place in a module holds at one moment."""

    def __init__(self, module: nn.Module) -> None:
        self.places = _module_paths(module)  # first, so that a submodule goes by its own name
        self._holders: list[tuple[Any, _Kind, dict[Any, Any]]] = []
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        waiting, seen = deque(self.places.items()), set()
        while waiting:
            path, item = waiting.popleft()
            if id(item) in seen or (kind := _kind_of(item)) is None:
                continue
            if not isinstance(item, tuple):
                seen.add(id(item))
            self._holders.append((item, kind, parts := kind.read(item)))
            found = [((*path, key), part) for key, part in parts.items()]
            self.places.update(found)
            waiting.extend(found)

    @property
    def tensors(self) -> dict[Path, Tensor]:
        return {path: item for path, item in self.places.items() if isinstance(item, Tensor)}

    def changes_since(self, earlier: "Memory") -> list[Path]:
        """The places that are new, gone, or hold something else. A write into a tensor is not among them."""
        old, new = earlier.places, self.places
        return [path for path in old | new if not _same(old.get(path, _ABSENT), new.get(path, _ABSENT))]

    def variable(self, path: Path) -> Path:
        """The start of the path, up to the last attribute or variable on it."""
        for end in range(len(path), 0, -1):
            holder = _kind_of(self.places.get(path[: end - 1]))
            if (end > 1 and path[end - 2] in REGISTRIES) or (holder and holder.has_names):
                return path[:end]
        return path

    def keep_values(self, tensor: Tensor) -> None:
        """Have `restore` undo writes into this tensor too."""
        if id(tensor) not in self._values and tensor.layout is torch.strided and not tensor.is_meta:
            self._values[id(tensor)] = tensor, tensor.detach().clone()

    def restore(self) -> None:
        for item, kind, parts in self._holders:
            now = kind.read(item)
            if kind.write and (list(now) != list(parts) or any(now[key] is not parts[key] for key in parts)):
                kind.write(item, parts)
        for tensor, values in self._values.values():
            if tensor.shape != values.shape or tensor.dtype != values.dtype:
                tensor.data = values.clone()
            elif not torch.equal(tensor, values):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(values)


def remembered(module: nn.Module, written: Collection[str] = ()) -> Memory:
    """A Memory with the values of all tensors but the parameters, of which it has those named in `written`."""
    memory = Memory(module)
    parameters = module.named_parameters(remove_duplicate=False)
    named = {id(parameter) for name, parameter in parameters if name in written}
    for tensor in memory.tensors.values():
        if not isinstance(tensor, nn.Parameter) or id(tensor) in named:
            memory.keep_values(tensor)
    return memory


@contextmanager
def restored(memory: Memory) -> Iterator[Memory]:
    try:
        yield memory
    finally:
        memory.restore()
