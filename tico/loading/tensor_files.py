"""Named tensors in .npy, .npz and safetensors files. No code in them is run."""

import os
import warnings
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from tico.errors import InputError, TicoError, TicoWarning
from tico.ir import Entry
from tico.runtime.inputs import converted, from_numpy, with_defaults
from tico.support.files import require_writable, start_of, writing

SUFFIXES = (".npy", ".npz", ".safetensors")


def _member(archive: Mapping[str, Any], name: str) -> Any:
    try:
        return archive[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return None  # Python objects, which only pickle reads


def _has_numbers(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind not in "USMm"


def read_arrays(path: str) -> dict[str, Tensor | None]:
    """By the file's content, whatever its name. The one array of a .npy has the name ''.

    What an .npz holds beside numbers, such as file names or a date, is None.
    """
    start = start_of(path)
    try:
        if start[8:9] == b"{":
            return dict(load_file(path))
        arrays = np.load(path, allow_pickle=False)
        if isinstance(arrays, np.ndarray):
            return {"": from_numpy(arrays, path)}
        with arrays:
            named = {name: _member(arrays, name) for name in arrays}
        return {name: from_numpy(array, path) if _has_numbers(array) else None for name, array in named.items()}
    except TicoError:
        raise
    except Exception as error:  # numpy, zipfile, zlib and safetensors each have several for a damaged file
        raise InputError(
            f"{path} is no whole .npy, .npz or safetensors file of numbers. Write it with np.save."
        ) from error


def read_tensors(path: str, wanted: Collection[str] = ()) -> dict[str, Tensor]:
    """The arrays of numbers. One that is `wanted` has to be such an array."""
    arrays = read_arrays(path)
    tensors = {name: array for name, array in arrays.items() if array is not None}
    if others := [name for name in arrays if name not in tensors and (name in wanted or not tensors)]:
        raise InputError(f"In {path}, {others[0]} holds text or objects, and a model takes numbers. Save those.")
    return tensors


def _labelled(argument: str) -> tuple[str, str]:
    """The name and the path in NAME=FILE. No shell expands a ~ there."""
    label, equals, path = argument.partition("=")
    return (label.strip(), os.path.expanduser(path)) if equals and not os.path.exists(argument) else ("", argument)


def input_files(arguments: Sequence[str]) -> list[str]:
    return [_labelled(argument)[1] for argument in arguments]


def read_inputs(entry: Entry, arguments: Sequence[str]) -> list[Tensor]:
    """Each argument is FILE or NAME=FILE. Arrays without a name go to the remaining inputs, in order."""
    expected = entry.graph.inputs
    names = [value.name for value in expected]
    takes = f"The model takes {', '.join(f'{value.name}: {value.type}' for value in expected) or 'no input'}"
    given: dict[str, Tensor] = {}
    unnamed = []
    for label, path in map(_labelled, arguments):
        found = read_tensors(path, [label] if label else names)
        if label:
            if len(found) != 1 and label not in found:
                raise InputError(f"{path} holds {', '.join(found) or 'nothing'}, and no {label}.")
            found = {label: found.get(label, next(iter(found.values())))}
        for name, tensor in found.items():
            if name in names and name not in given:
                given[name] = tensor
            elif not label and (not name or name.startswith("arr_")):
                unnamed.append(tensor)
            else:
                raise InputError(f"{takes}, and got {name!r}{' twice' if name in given else ''} from {path}.")
    missing = [name for name in names if name not in given]
    if len(unnamed) != len(missing):
        missing = [name for name in missing if names.index(name) not in entry.defaults]
    if len(unnamed) != len(missing):
        raise InputError(f"{takes}, and got {len(given) + len(unnamed)} of them. Pass each as NAME=FILE.npy.")
    given.update(zip(missing, unnamed))
    return with_defaults(
        entry, {place: converted(given[x.name], x) for place, x in enumerate(expected) if x.name in given}
    )


def check_output_path(path: str, count: int) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"Cannot tell the format of {path}. End its name in one of: {', '.join(SUFFIXES)}.")
    if suffix == ".npy" and count != 1:
        raise InputError(f"The model has {count} outputs, and a .npy holds one. Use .npz or .safetensors.")
    require_writable(path)


def _array(name: str, tensor: Tensor) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        warnings.warn(f"numpy has no bfloat16, so {name} is saved as float32.", TicoWarning, stacklevel=3)
        tensor = tensor.float()
    return tensor.numpy()


def write_tensors(path: str, tensors: Mapping[str, Tensor]) -> None:
    check_output_path(path, len(tensors))
    with writing(path) as file:
        if path.lower().endswith(".safetensors"):
            if "__metadata__" in tensors:
                raise InputError("safetensors keeps the name __metadata__ for itself. Save this output as .npz.")
            # safetensors refuses views, and two names for one tensor.
            file.write(save({name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}))
        elif path.lower().endswith(".npy"):
            # Given a real file, numpy writes past Python, and misses a disk that fills up in the last block.
            np.save(SimpleNamespace(write=file.write), _array(*next(iter(tensors.items()))))
        else:
            # np.savez would take an output called "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, tensor in tensors.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, _array(name, tensor))
