"""What a model should give: its module's results, or those in a golden file."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.utils import _pytree as pytree

from tico.errors import ExportError, InputError
from tico.ir import Entry, Model, Tree
from tico.runtime.inputs import as_tensor, with_defaults
from tico.runtime.structure import bind, flatten
from tico.support.arguments import Examples
from tico.support.files import PathLike, map_file, writing
from tico.support.memory import remembered, restored
from tico.support.user_code import cause_of, user_line

Results = dict[str, Tensor]

_FORMAT = "tt-export golden"
_VERSION = 1
_CALLS = ("output/", "second/")


class StructureDiffers(Exception):
    """The expected results are not laid out as the file's are."""


@dataclass
class Expected:
    inputs: list[Tensor]
    calls: list[Results]
    """The outputs by name, of one call, or of two in a row where the model has state."""
    noise: dict[str, float] = field(default_factory=dict)
    """For an output, the largest error that rounding leaves in PyTorch's own result, where that was measured."""


def copied(item: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), item)


def _numbers_as_tensors(tree: Tree) -> Tree:
    kind = "tensor" if tree.kind == "number" else tree.kind
    return replace(tree, kind=kind, children=tuple(map(_numbers_as_tensors, tree.children)))


def _named_results(entry: Entry, result: Any, examples: Examples) -> Results:
    found: dict[int, Any] = {}
    try:
        flatten(_numbers_as_tensors(entry.result), result, "PyTorch's result", found)
    except InputError as error:
        raise StructureDiffers(str(error)) from error
    numbers = {leaf.value for leaf in entry.result.leaves() if leaf.kind == "number"}
    found |= {place: torch.tensor(found[place]) for place in numbers if isinstance(found[place], int)}
    given = bind(entry, *examples)
    found |= {output: given[place] for place, output in entry.written_inputs.items()}
    for place, item in found.items():
        if not isinstance(item, Tensor):
            raise StructureDiffers(f"{entry.output_names[place]} is a {type(item).__name__} in PyTorch, not a tensor.")
    # A copy, since a result may be a buffer that the next call changes.
    return {entry.output_names[place]: copied(item).cpu() for place, item in sorted(found.items())}


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def call_module(module: torch.nn.Module, entry: Entry, examples: Examples) -> Results:
    """One call, which moves the module's state on."""
    args, kwargs = copied(examples)
    try:
        with torch.no_grad(), redirect_stdout(sys.stderr):
            result = module(*args, **kwargs)
    except Exception as error:
        failure = f"{type(module).__name__} itself fails on these arguments"
        raise ExportError(f"{failure}: {cause_of(error)}{user_line(error)}") from error
    for place, (old, new) in enumerate(zip(bind(entry, *examples), bind(entry, args, kwargs))):
        is_kept = not isinstance(old, Tensor) or torch.equal(_bytes(old), _bytes(new))
        if not is_kept and place not in entry.written_inputs:
            raise StructureDiffers(f"PyTorch changes {entry.graph.inputs[place].name}, and the file does not.")
    return _named_results(entry, result, (args, kwargs))


def inputs_of(entry: Entry, examples: Examples) -> list[Tensor]:
    return [as_tensor(item, value) for item, value in zip(bind(entry, *examples), entry.graph.inputs)]


def run_module(module: torch.nn.Module, model: Model, examples: Examples) -> Expected:
    """Neither the module nor the examples are changed."""
    inputs = inputs_of(model.main, examples)
    with restored(remembered(module, model.state)):
        return Expected(inputs, [call_module(module, model.main, examples) for _ in range(2 if model.state else 1)])


def rounding_noise(module: torch.nn.Module, model: Model, examples: Examples, results: Results) -> dict[str, float]:
    """How far each result lies from the one in float64. Empty if the module cannot compute in that."""

    def widened(tensor: Tensor) -> Tensor:
        return tensor.detach().to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)

    try:
        stored = {name: widened(tensor) for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        wide = pytree.tree_map_only(Tensor, widened, examples)
        with torch.no_grad(), restored(remembered(module, model.state)), redirect_stdout(sys.stderr):
            exact = _named_results(model.main, torch.func.functional_call(module, stored, *wide), wide)
    except Exception:
        return {}
    # The mean, so that a few values that fall on the other side of a step excuse nothing.
    return {
        name: 2 * float((exact[name] - tensor).nan_to_num(0, 0, 0).abs().mean())
        for name, tensor in results.items()
        if tensor.is_floating_point() and tensor.numel() and exact[name].shape == tensor.shape
    }


def save_golden(path: PathLike, entry: Entry, expected: Expected) -> None:
    tensors = {f"input/{value.name}": tensor for value, tensor in zip(entry.graph.inputs, expected.inputs)}
    for prefix, results in zip(_CALLS, expected.calls):
        tensors |= {prefix + name: tensor for name, tensor in results.items()}
    own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    with writing(path) as file:
        file.write(save(own, {"format": _FORMAT, "version": str(_VERSION), "noise": json.dumps(expected.noise)}))


def _read_golden(path: str) -> tuple[dict[str, Tensor], dict[str, float]]:
    map_file(path)  # for its message about a file that cannot be read
    not_golden = InputError(
        f"{path} is no whole golden file. Write one with `tt-export MODEL -o FILE --golden GOLDEN`."
    )
    try:
        with safe_open(path, "pt") as file:
            notes, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        noise = {name: float(size) for name, size in json.loads(notes.get("noise", "{}")).items()}
        version = int(notes.get("version", _VERSION))
    except (SafetensorError, OSError, ValueError, TypeError, AttributeError) as error:
        raise not_golden from error
    if not any(name.startswith(_CALLS[0]) for name in tensors):
        raise not_golden
    if version > _VERSION:
        raise InputError(f"{path} was written by a later release. Upgrade tt-export.")
    return tensors, noise


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> Results:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _listed(names: Sequence[str] | Results) -> str:
    return ", ".join(sorted(names)) or "none"


def load_golden(path: PathLike, entry: Entry) -> Expected:
    tensors, noise = _read_golden(os.fspath(path))
    inputs, names = _under("input/", tensors), [value.name for value in entry.graph.inputs]
    required = {name for place, name in enumerate(names) if place not in entry.defaults}
    if not required <= set(inputs) <= set(names):
        raise InputError(
            f"{os.fspath(path)} has the inputs {_listed(inputs)}, and the model takes {_listed(names)}. "
            "Use the golden file that was written with this model."
        )
    calls = [results for prefix in _CALLS if (results := _under(prefix, tensors))]
    for results in calls:
        if set(results) != set(entry.output_names):
            raise StructureDiffers(
                f"PyTorch gave {_listed(results)}, and the file gives {_listed(entry.output_names)}."
            )
    return Expected(with_defaults(entry, {names.index(name): x for name, x in inputs.items()}), calls, noise)
