"""`tt-export run` and `tt-export check`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tico.devices.backend import Options
from tico.devices.registry import DEVICES
from tico.devices.ttnn.chips.chip import ttnn_directory
from tico.devices.ttnn.chips.mock import open_mock
from tico.devices.ttnn.chips.sfpi import find_sfpi, wanted_version
from tico.errors import DeviceError, InputError
from tico.generation.engine.opening import with_batched_decoding
from tico.ir import Entry, Model
from tico.ir.dims import as_linear, substitute
from tico.jobs.bench import bench
from tico.loading.tensor_files import check_output_path, input_files, read_inputs, write_tensors
from tico.lowering.mesh import lower_for_mesh
from tico.program.listing import format_program
from tico.runtime.choice import checked_options
from tico.runtime.circle_model import open_model
from tico.runtime.conditions import mended, near
from tico.runtime.inputs import describe, graph_for, sizes_of
from tico.runtime.loaded import LoadedModel
from tico.support.files import refuse_overwriting
from tico.support.terminal import doing

_OTHER_SIZES = sorted({*range(1, 1025), *(2**n for n in range(17))}, key=lambda size: (abs(size - 32), size))


def run_file(
    path: str, inputs: Sequence[str], output: str | None, bench_runs: int | None = None, **options: Any
) -> list[str]:
    """Run on tensors from files. Returns a line about each output, and with `bench_runs` lines about the time."""
    model = open_model(path)
    entry = model.main
    if output is not None:
        if options["device"] in DEVICES and not DEVICES[options["device"]].gives_numbers:
            raise InputError("The mock gives no numbers to save. Leave -o out, or use --device emulator.")
        refuse_overwriting(output, [path, *input_files(inputs)])
        check_output_path(output, len(entry.output_names))
    is_made_up = bool(bench_runs and entry.graph.inputs and not inputs)
    tensors = _made_up_inputs(entry, 1) if is_made_up else read_inputs(entry, inputs)
    with LoadedModel(model, **options) as loaded:
        try:
            outputs = loaded.run(entry, tensors)
        except InputError:
            if not is_made_up:
                raise
            loaded.reset()
            tensors = _made_up_inputs(entry, 0)  # 1 is no index of a table with one row, and 0 no divisor
            outputs = loaded.run(entry, tensors)
        results = dict(zip(entry.output_names, outputs))
        if output is not None:
            write_tensors(output, results)
        lines = [f"Ran on {loaded.device}", *(f"  {name}: {_summary(tensor)}" for name, tensor in results.items())]
        if is_made_up:
            shapes = ", ".join(f"{x.name}: {describe(tensor)}" for x, tensor in zip(entry.graph.inputs, tensors))
            lines.insert(0, f"No inputs were given, so they are made up, with seeded random floats: {shapes}")
        return lines + (bench(loaded, entry, tensors, bench_runs) if bench_runs else [])


def _made_up_inputs(entry: Entry, integer: int) -> list[Tensor]:
    """Floats between 0 and 1, which roots and logarithms take too."""
    generator = torch.Generator().manual_seed(0)
    return [
        x.uniform_(0.01, 0.99, generator=generator)
        if x.is_floating_point()
        else x.fill_(integer or x.dtype is torch.bool)
        for x in blank_inputs(entry)
    ]


def _summary(tensor: Tensor) -> str:
    if tensor.is_meta:
        return f"{describe(tensor)}  (the mock gives no numbers)"
    first = ", ".join(f"{x:.5g}" if isinstance(x, float) else str(x) for x in tensor.flatten()[:6].tolist())
    return f"{describe(tensor)}  {first}{', ...' * (tensor.numel() > 6)}"


def _usual_sizes(entry: Entry) -> dict[str, int]:
    sizes = near(32, [linear[0] for value in entry.graph.inputs for dim in value.shape if (linear := as_linear(dim))])
    return mended(entry, sizes, lambda _: _OTHER_SIZES)


def blank_inputs(entry: Entry, device: str = "cpu") -> list[Tensor]:
    """Zeros, with each dynamic dimension as near to 32 as its range and the file's conditions allow."""
    sizes = _usual_sizes(entry)
    return [
        torch.zeros(substitute(x.shape, sizes), dtype=x.dtype.to_torch(), device=device) for x in entry.graph.inputs
    ]


def run_on_blanks(entry: Entry, run: Callable[[list[Tensor]], object]) -> None:
    """On zeros, or on ones if the model refuses those, as it does for the lengths of sequences."""
    try:
        run(blank_inputs(entry))
    except InputError:
        run([x.fill_(1) for x in blank_inputs(entry)])


def blank_sizes(entry: Entry) -> dict[str, int]:
    """The dynamic dimensions of `blank_inputs`. Nothing is allocated."""
    return sizes_of(entry, blank_inputs(entry, "meta"))


class CheckFailed(DeviceError):
    """ttnn refused a call, or an operator needs the host where that is forbidden."""


def check_file(path: str, look: Callable[[LoadedModel], None] = lambda session: None, **options: Any) -> dict[str, Any]:
    """The session's report after one run on the mock. `look` sees the session before it is closed."""
    model = with_batched_decoding(open_model(path))
    ttnn_directory("mock")  # a missing ttnn is no verdict on the model
    try:
        with LoadedModel(model, device="mock", **options) as loaded:
            reports = {}
            for name, entry in reversed(model.entries.items()):  # the first last, for `look`
                run_on_blanks(entry, partial(loaded.run, entry))
                reports[name] = loaded.report()
            figures = loaded.report()
            if len(reports) > 1:
                figures["entries"] = {name: reports[name] for name in model.entries}
            look(loaded)
            return figures
    except DeviceError as error:
        raise CheckFailed(error) from error


@contextmanager
def real_compiler(options: Mapping[str, Any]) -> Iterator[None]:
    """Inside, the mock of these options compiles its kernels with SFPI. A missing SFPI is no verdict on the model."""
    chosen = Options(mesh=options["mesh"], parallel=options["parallel"])
    doing("Compiling the firmware")
    with closing(open_mock(options["arch"], chosen.mesh or (1, 1), chosen.needs_fabric, compiles=True)):
        yield


def compiler_line(compiled: bool) -> str:
    package = ttnn_directory("mock")
    try:
        version, wanted = find_sfpi(package).version, wanted_version(package)
    except DeviceError:
        return "Kernels were not compiled: that needs Tenstorrent's SFPI, and `tt-export doctor` says how to get it."
    if not compiled:
        return f"Kernels were not compiled. --compile builds them with SFPI {version}, at seconds for each new one."
    return f"Every kernel builds with SFPI {version}" + ("." if version == wanted else f"; ttnn asks for {wanted}.")


def program_text(path: str, **options: Any) -> str:
    """The ttnn calls. It needs no ttnn."""
    model = with_batched_decoding(open_model(path))
    chosen = checked_options(model, **options)
    texts = {name: _entry_program(model, entry, chosen) for name, entry in model.entries.items()}
    return "\n".join(f"# Signature {name}\n{text}" if len(texts) > 1 else text for name, text in texts.items())


def _entry_program(model: Model, entry: Entry, chosen: Options) -> str:
    graph = graph_for(entry, blank_sizes(entry))
    text = format_program(lower_for_mesh(graph, chosen, model.state).program)
    return f"# Each of the {chosen.chips} chips runs this.\n{text}" if chosen.chips > 1 else text
