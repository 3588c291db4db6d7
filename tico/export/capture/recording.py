"""The ATen calls that a function makes on fake tensors, as a small graph."""

from collections.abc import Callable
from contextlib import nullcontext
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from tico.export.capture.in_place import NeedsSecondTrace
from tico.support.arguments import as_tuple

_ANSWERS = (bool, int, torch.dtype, torch.device, torch.layout)
"""A call that returns one of these only asks about a tensor's type, and is not recorded."""


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self._nodes: dict[int, fx.Node] = {}

    def note(self, node: fx.Node, fake: Any) -> None:
        node.meta["val"] = fake  # which also keeps its id from being used again
        if isinstance(fake, Tensor):
            self._nodes[id(fake)] = node
        for place, part in enumerate(fake) if isinstance(fake, list | tuple) else ():
            self.note(self.graph.call_function(getitem, (node, place)), part)

    def argument(self, item: Any) -> Any:
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise NeedsSecondTrace("a decomposition computes with a dynamic size")
        if isinstance(item, Tensor) and id(item) not in self._nodes:
            raise NeedsSecondTrace("a decomposition has a constant tensor")
        return self._nodes[id(item)] if isinstance(item, Tensor) else item

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, _ANSWERS):
            call = fx.node.map_aggregate((args, kwargs or {}), self.argument)
            self.note(self.graph.call_function(func, *call), result)
        return result


def record(function: Callable[..., Any], call: fx.Node) -> fx.Graph:
    """What `function` does with the arguments of `call`. The placeholders stand for `call.all_input_nodes`."""
    recorder, fakes = _Recorder(), {}
    for operand in call.all_input_nodes:
        if not isinstance(operand.meta.get("val"), Tensor):
            raise NeedsSecondTrace(f"{call} takes a dynamic size")
        fakes[operand] = operand.meta["val"].detach()
        recorder.note(recorder.graph.placeholder("operand"), fakes[operand])
    args, kwargs = fx.map_arg((call.args, call.kwargs), fakes.__getitem__)
    results = [fake for fake in as_tuple(call.meta.get("val")) if isinstance(fake, Tensor)]
    if not results:
        raise NeedsSecondTrace(f"{call} returns no tensor")
    mode = results[0].fake_mode  # type: ignore[attr-defined]
    unrecorded = mode.shape_env.ignore_fresh_unbacked_symbols if mode.shape_env else nullcontext
    # Without autograd a composite operator arrives whole, and so can meet its own converter.
    with torch.inference_mode(), mode, unrecorded(), recorder:
        try:
            result = function(*args, **kwargs)
        except Exception as error:  # a user's code may raise anything; the second trace reports it with its line
            raise NeedsSecondTrace(f"the decomposition of {call.target} raised {error!r}") from error
    if result is NotImplemented:
        raise NeedsSecondTrace(f"{call.target} has no decomposition")
    recorder.graph.output(fx.node.map_aggregate(result, recorder.argument))
    return recorder.graph
