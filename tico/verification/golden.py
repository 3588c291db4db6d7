"""`tico.verify`: run the module and its file on the same arguments, and compare."""

import io
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tico.circle import read_model, write_model
from tico.circle_model import CircleModel, open_model
from tico.errors import InputError
from tico.export.capture import explain
from tico.files import PathLike
from tico.ir import Entry, Model
from tico.runtime.inputs import as_tensor
from tico.runtime.session import load
from tico.runtime.structure import bind, flatten
from tico.verification.compare import TOLERANCES, Comparison, Tolerance, compare


@dataclass(frozen=True)
class Report:
    device: str
    outputs: list[Comparison]
    structure: str = ""
    """How the results' structure differs; empty if it does not."""

    @property
    def passed(self) -> bool:
        return not self.structure and all(output.passed for output in self.outputs)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [f"{'Matches' if self.passed else 'DOES NOT match'} PyTorch on {self.device}"]
        lines += [f"  {self.structure}"] if self.structure else []
        for c in self.outputs:
            figures = (
                f"max abs {c.max_abs_error:.2g}, max rel {c.max_rel_error:.2g}, rel L2 {c.rel_l2:.2g}, PCC {c.pcc:.6f}"
            )
            lines.append(f"  {c.name}: {c.type}  {figures}{'' if c.passed else f'  FAILS: {c.failure}'}")
        return "\n".join(lines)


@contextmanager
def _buffers_restored(module: torch.nn.Module) -> Iterator[None]:
    kept = [
        (part, name, old, old.clone()) for part in module.modules() for name, old in part.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for part, name, old, values in kept:
            part._buffers[name] = old if torch.equal(old, values) else old.copy_(values)


def _copied(item: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), item)


def _as_written(model: PathLike | CircleModel, fold: bool) -> Model:
    """What a reader gets, so that the writer is checked too."""
    if not isinstance(model, CircleModel):
        return open_model(model, fold=fold)
    file = io.BytesIO()
    write_model(open_model(model), file)
    return read_model(file.getbuffer(), "the model", fold=fold)


def _flat_results(entry: Entry, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, Any]:
    """The module's counterpart of each output of the Graph."""
    found: dict[int, Any] = {}
    flatten(entry.result, result, "the result", found)
    given = bind(entry, args, kwargs)
    return found | {output: given[place] for place, output in entry.written_inputs.items()}


def _default_tolerance(model: Model, device: str, precision: str) -> Tolerance:
    half = any(value.dtype.is_half for node in model.main.graph.nodes for value in node.outputs)
    if half and (device == "cpu" or precision == "fp32"):
        return TOLERANCES["bf16"]
    return TOLERANCES["exact" if device == "cpu" else precision]


def verify(
    module: torch.nn.Module,
    model: PathLike | CircleModel,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    device: str = "cpu",
    *,
    precision: str = "bf16",
    tolerance: Tolerance | None = None,
) -> Report:
    """Compare an exported model with its module. Neither the module's buffers nor the arguments are changed.

    On `cpu` the file runs as the builtins that other runtimes see. A model with state is called twice.
    """
    if device == "mock":
        raise InputError('The mock gives no numbers to compare. Use device="emulator", or `tt-export check`.')
    examples = (tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))
    written = _as_written(model, fold=device != "cpu")
    entry, comparisons = written.main, []
    inputs = [as_tensor(item, value) for item, value in zip(bind(entry, *examples), entry.graph.inputs)]
    with load(CircleModel(written), device, precision) as session, _buffers_restored(module), torch.no_grad():
        tolerance = tolerance or _default_tolerance(written, session.device, precision)
        for suffix in ("", ", second call")[: 2 if written.state else 1]:
            own_args, own_kwargs = _copied(examples)
            try:
                with redirect_stdout(sys.stderr):
                    result = module(*own_args, **own_kwargs)
            except Exception as error:
                raise explain(error, f"{type(module).__name__} itself fails on these arguments") from error
            try:
                expected = _flat_results(entry, result, own_args, own_kwargs)
            except InputError as error:
                return Report(session.device, comparisons, str(error))
            outputs = session._run_flat(entry, inputs)
            for place, item in expected.items():
                if not isinstance(item, Tensor):
                    return Report(session.device, comparisons, f"{entry.output_names[place]} is no tensor in PyTorch")
                comparisons.append(compare(entry.output_names[place] + suffix, outputs[place], item, tolerance))
        return Report(session.device, comparisons)
