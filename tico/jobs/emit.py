"""`tt-export emit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tico.devices.ttnn.chips import ttnn_versions
from tico.errors import DeviceError, InputError
from tico.ir.dims import is_static
from tico.loading.tensor_files import input_files, read_inputs
from tico.lowering import lower
from tico.program.figures import host_lines, listed
from tico.runtime.choice import checked_options
from tico.runtime.circle_model import open_model
from tico.runtime.inputs import graph_for, sizes_of
from tico.standalone.script import SCRIPT, WEIGHTS, Script
from tico.standalone.source import prepare_folder
from tico.support.files import refuse_overwriting, together, writing


class NeedsHost(DeviceError):
    """A script has only ttnn's calls."""


def emit_file(
    path: str,
    folder: str,
    inputs: Sequence[str] = (),
    ttnn_version: str | None = None,
    force: bool = False,
    **given: Any,
) -> str:
    """Write the script and its weights, and say so. `inputs` are files that give dynamic dimensions their sizes."""
    version = ttnn_version or ttnn_versions.CURRENT
    if version not in ttnn_versions.TESTED:
        raise InputError(
            f"The calls of ttnn {version} are not known. Choose one of: {', '.join(ttnn_versions.TESTED)}."
        )
    model = open_model(path)
    if version in ttnn_versions.OLD:
        given |= {"optimize": False, "assumes_alignment": False}
    entry, options = model.main, checked_options(model, **given)
    if not inputs and not all(is_static(value.shape) for value in entry.graph.inputs):
        raise InputError("The model has dynamic dimensions, and a script has one shape. Give inputs of it with -i.")
    sizes = sizes_of(entry, read_inputs(entry, inputs)) if inputs else {}
    program = lower(graph_for(entry, sizes), options, model.state)
    if program.host_steps:
        listing = listed(host_lines(program))
        raise NeedsHost(
            f"A script has only ttnn calls, and these operators need the host:{listing}"
            "\nChange those lines of the model. `tt-export repro` writes a ticket for each."
        )
    script = Script(ttnn_versions.adapted(program, version), entry, options.target.arch, version)
    target = Path(folder)
    for name in (SCRIPT, WEIGHTS):
        refuse_overwriting(target / name, [path, *input_files(inputs)])
    prepare_folder(target, (SCRIPT, WEIGHTS), force)
    with together(), writing(target / SCRIPT) as text, writing(target / WEIGHTS) as weights:
        text.write(script.text.encode())
        torch.save(script.saved, weights)
    return f"Wrote {target / SCRIPT} ({len(program.all_calls)} ttnn calls) and {target / WEIGHTS}"
