"""The backend that the entry point `torch_dynamo_backends` names. Dynamo calls it once for each graph that it finds."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from tico.compiling.graphs import prepare
from tico.compiling.piece import Piece
from tico.errors import InputError
from tico.runtime.choice import choose_device
from tico.runtime.load import load

_OPTIONS = list(inspect.signature(load).parameters)[1:]


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` are the arguments of `tico.load`. `mode` chooses among Inductor's settings, and means nothing here."""
    options = dict(options or {})
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InputError(
            f'backend="tico" has no option {unknown[0]!r}. It has those of tico.load: {", ".join(_OPTIONS)}.'
        )
    options["device"] = choose_device(options.get("device", "auto"))
    return Piece(prepare(module, example_inputs), options).run
