"""Checking the tensors of a call against the Graph's inputs, and finding the sizes of its dynamic dimensions."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tico.errors import InputError, TicoWarning
from tico.ir import Entry, Graph, GraphError, Sym, Value
from tico.ir.dims import as_linear, is_static, substitute
from tico.rewrites import simplify
from tico.runtime.conditions import hold, nearest_that_work


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def from_numpy(array: np.ndarray | np.generic, name: str) -> Tensor:
    """A tensor from an array of any byte order and strides."""
    native = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    if native.dtype.name == "bfloat16":
        return torch.from_numpy(native.view(np.int16)).view(torch.bfloat16)
    if native.dtype.kind not in "biuf" or native.dtype.itemsize > 8:
        raise InputError(f"{name} holds {array.dtype}, which is no type of number that a model takes.")
    return torch.from_numpy(native)


def converted(tensor: Tensor, expected: Value) -> Tensor:
    """In the input's dtype, where that only rounds floats or changes no value. Otherwise as it came."""
    result = tensor.to(expected.dtype.to_torch())
    if tensor.is_floating_point():
        return result if expected.dtype.is_float else tensor
    same = torch.equal(result.to(tensor.dtype), tensor) and torch.equal(result.double() < 0, tensor.double() < 0)
    return result if same else tensor


def as_tensor(item: Any, expected: Value) -> Tensor:
    """Arrays are converted, since numpy's float64 and int64 are rarely a choice. A tensor's dtype has to match."""
    if type(item) is Tensor and item.is_cpu and item.layout is torch.strided and not item.requires_grad:
        return item
    if isinstance(item, np.ndarray | np.generic):
        item = converted(from_numpy(item, expected.name), expected)
    if not isinstance(item, Tensor) or item.is_meta or item.layout is not torch.strided:
        came = "a tensor without dense data" if isinstance(item, Tensor) else type(item).__name__
        raise InputError(f"{expected.name} should be a tensor or array of {expected.type}, and is {came}.")
    return item.detach().cpu()


def _default(entry: Entry, place: int, given: Mapping[int, Any]) -> Tensor:
    inputs, shape = entry.graph.inputs, []
    for dim, source in zip(inputs[place].shape, entry.sizing_inputs(place)):
        if source is not None:
            tensor, expected = as_tensor(given[source[0]], inputs[source[0]]), inputs[source[0]]
            if tensor.ndim != expected.rank:
                raise InputError(f"{_mismatch(expected, tensor)}.")
            dim = tensor.shape[source[1]]
        shape.append(cast(int, dim))
    return torch.full(shape, entry.defaults[place], dtype=inputs[place].dtype.to_torch())


def with_defaults(entry: Entry, given: Mapping[int, Any]) -> list[Any]:
    """All inputs in order. `given` has them by place, and may lack the optional ones."""
    places = range(len(entry.graph.inputs))
    return [given[place] if place in given else _default(entry, place, given) for place in places]


def _overlap(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
    if not a.is_cpu or a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    # numpy knows that two columns of one matrix do not overlap, but it has no bfloat16.
    arrays = (x.detach().view(torch.int16 if x.dtype is torch.bfloat16 else x.dtype).numpy() for x in (a, b))
    return np.shares_memory(next(arrays), next(arrays))


def check_written_inputs(entry: Entry, given: Sequence[Any]) -> None:
    for place in entry.written_inputs:
        name, written = entry.graph.inputs[place].name, given[place]
        if not isinstance(written, Tensor) and not written.flags.writeable:
            raise InputError(f"The model changes {name}, and that array is read-only. Pass a copy.")
        if sum(item is written for item in given) > 1:
            raise InputError(f"The model changes {name}, which is also passed as another input. Pass a copy.")
        for other, item in zip(entry.graph.inputs, given):
            if item is not written and _overlap(written, item):
                message = f"The model changes {name}, which shares memory with {other.name}, and sees {other.name}"
                warnings.warn(f"{message} only as it was before the call. Pass a copy.", TicoWarning, stacklevel=4)


def _mismatch(expected: Value, tensor: Tensor) -> str:
    return f"{expected.name} should be {expected.type}, and is {describe(tensor)}"


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def _not_exported_for(entry: Entry, sizes: dict[str, int]) -> InputError:
    def shapes(sizes: dict[str, int]) -> str:
        dynamic = (value for value in entry.graph.inputs if not is_static(value.shape))
        return ", ".join(f"{value.name}: {list(substitute(value.shape, sizes))}" for value in dynamic)

    complaint = f"The model was exported for other sizes than {shapes(sizes)}"
    why = "At these it would fail or take another path, as at a reshape or an `if` on a size"
    others = "".join(f"\n  {shapes(one)}" for one in nearest_that_work(entry, sizes))
    advice = (
        f"Use such sizes as these, the nearest that work:{others}"
        if others
        else "Export it again with an example of these sizes."
    )
    return InputError(f"{complaint}. {why}. {advice}")


def sizes_of(entry: Entry, tensors: Sequence[Tensor]) -> dict[str, int]:
    """The value of each symbol. Raises InputError unless the tensors are what the model was exported for."""
    sizes: dict[str, int] = {}
    computed: list[tuple[Value, Tensor, int]] = []  # such as s0*s1, whose symbols may come later
    for expected, tensor in zip(entry.graph.inputs, tensors):
        if tensor.dtype != expected.dtype.to_torch() or tensor.ndim != expected.rank:
            raise InputError(f"{_mismatch(expected, tensor)}.")
        for axis, (dim, size) in enumerate(zip(expected.shape, tensor.shape)):
            linear = as_linear(dim)
            if linear is None:
                if isinstance(dim, Sym):
                    computed.append((expected, tensor, axis))
                elif dim != size:
                    raise InputError(f"{_mismatch(expected, tensor)}. To vary dimension {axis}, export it as dynamic.")
                continue
            symbol, scale, offset = linear
            known = sizes.setdefault(symbol.name, (size - offset) // scale)
            if known * scale + offset != size:
                raise InputError(f"{_mismatch(expected, tensor)}: dimension {axis} is {dim}, with {symbol} = {known}.")
            if known < symbol.low or (symbol.high is not None and known > symbol.high):
                reach = f"{symbol.low} or more" if symbol.high is None else f"{symbol.low} to {symbol.high}"
                raise InputError(f"{_mismatch(expected, tensor)}: it was exported for {symbol} of {reach}.")
    if not hold(entry.conditions, sizes):
        raise _not_exported_for(entry, sizes)
    for expected, tensor, axis in computed:
        try:
            fits = substitute(expected.shape[axis], sizes) == tensor.shape[axis]
        except ZeroDivisionError:
            fits = False
        if not fits:
            raise InputError(f"{_mismatch(expected, tensor)}, where the other dimensions give {_listed(sizes)}.")
    return sizes


def graph_for(entry: Entry, sizes: dict[str, int]) -> Graph:
    """A copy of the entry's Graph with concrete shapes."""
    try:
        graph = entry.graph.copy(sizes)
    except GraphError as error:
        shapes = ", ".join(f"{x.name}: {list(substitute(x.shape, sizes))}" for x in entry.graph.inputs)
        raise InputError(f"The exported model does not work for {shapes}: {error}. Use other sizes.") from error
    if sizes:
        simplify(graph)
    return graph
