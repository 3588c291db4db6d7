"""`tt-export run` and `tt-export check`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tico.circle_model import CircleModel, open_model
from tico.errors import DeviceError, InputError
from tico.files import refuse_overwriting
from tico.ir import Entry, Model
from tico.ir.dims import as_linear, substitute
from tico.lowering import lower
from tico.lowering.mesh import lower_for_mesh
from tico.runtime.backend import Options
from tico.runtime.choice import checked_options
from tico.runtime.inputs import describe, graph_for, sizes_of
from tico.runtime.session import Session, load
from tico.runtime.ttnn_device import ttnn_directory
from tico.tensor_files import check_output_path, read_inputs, write_tensors


def run_file(path: str, inputs: Sequence[str], output: str | None, **options: Any) -> list[str]:
    """Run on tensors from files. Returns a line about each output."""
    model = open_model(path)
    entry = model.main
    if output is not None:
        if options["device"] == "mock":
            raise InputError("The mock gives no numbers to save. Leave -o out, or use --device emulator.")
        refuse_overwriting(output, [path, *inputs, *(argument.partition("=")[2] for argument in inputs)])
        check_output_path(output, len(entry.output_names))
    tensors = read_inputs(entry.graph.inputs, inputs)
    with load(CircleModel(model), **options) as session:
        results = dict(zip(entry.output_names, session._run_flat(entry, tensors)))
    if output is not None:
        write_tensors(output, results)
    return [f"Ran on {session.device}", *(f"  {name}: {_summary(tensor)}" for name, tensor in results.items())]


def _summary(tensor: Tensor) -> str:
    if tensor.is_meta:
        return f"{describe(tensor)}  (the mock gives no numbers)"
    first = ", ".join(f"{x:.5g}" if isinstance(x, float) else str(x) for x in tensor.flatten()[:6].tolist())
    return f"{describe(tensor)}  {first}{', ...' * (tensor.numel() > 6)}"


def blank_inputs(entry: Entry) -> list[Tensor]:
    """Zeros, with each dynamic dimension as near to 32 as its range allows."""
    symbols = [linear[0] for value in entry.graph.inputs for dim in value.shape if (linear := as_linear(dim))]
    sizes = {symbol.name: max(symbol.low, min(32, symbol.high or 32)) for symbol in symbols}
    return [torch.zeros(substitute(x.shape, sizes), dtype=x.dtype.to_torch()) for x in entry.graph.inputs]


class CheckFailed(DeviceError):
    """ttnn refused a call, or an operator needs the host where that is forbidden."""


def check_file(path: str, look: Callable[[Session], None] = lambda session: None, **options: Any) -> dict[str, Any]:
    """The session's report after one run on the mock. `look` sees the session before it is closed."""
    model = open_model(path)
    ttnn_directory("mock")  # a missing ttnn is no verdict on the model
    try:
        with load(CircleModel(model), device="mock", **options) as session:
            reports = {}
            for name, entry in reversed(model.entries.items()):  # the first last, for `look`
                session._run_flat(entry, blank_inputs(entry))
                reports[name] = session.report()
            figures = session.report()
            if len(reports) > 1:
                figures["entries"] = {name: reports[name] for name in model.entries}
            look(session)
            return figures
    except DeviceError as error:
        raise CheckFailed(error) from error


def program_text(path: str, **options: Any) -> str:
    """The ttnn calls. It needs no ttnn."""
    model = open_model(path)
    chosen = checked_options(model, **options)
    texts = {name: _entry_program(model, entry, chosen) for name, entry in model.entries.items()}
    return "\n".join(f"# Signature {name}\n{text}" if len(texts) > 1 else text for name, text in texts.items())


def _entry_program(model: Model, entry: Entry, chosen: Options) -> str:
    graph = graph_for(entry, sizes_of(entry, blank_inputs(entry)))
    if chosen.chips > 1:
        program = lower_for_mesh(graph, chosen, model.state).program
        return f"# Each of the {chosen.chips} chips runs this.\n{program}"
    return str(lower(graph, chosen, model.state))
