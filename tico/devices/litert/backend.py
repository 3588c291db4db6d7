"""The `litert` device: the Graph on LiteRT, with its XNNPACK kernels.

LiteRT never sees the user's bytes. It gets a file that our writer makes of the checked Graph, for the shapes of a call.
"""

from __future__ import annotations

import ctypes
import math
import os
import tempfile
import warnings
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tico.circle import write_model
from tico.devices.backend import Observer, Options, Runner
from tico.devices.cpu import CpuBackend
from tico.devices.cpu.hoisting import hoisting
from tico.devices.cpu.quantized import Storages, fold_quantized_weights
from tico.devices.host import HostRunner
from tico.devices.litert.watch import LARGEST, watched, why_refused
from tico.errors import DeviceError, TicoWarning
from tico.ir import Entry, Graph, Model, Node, Parameter, Tree, rewrite
from tico.ir.control import has_loop
from tico.ir.model import DEFAULT_ENTRY

_MOST_OPEN_BYTES = 2 << 30
"""Each interpreter has its own copy of the weights. Beyond this, only the last two stay open."""


def _refusal(reason: str) -> DeviceError:
    return DeviceError(f'LiteRT cannot run this model: {reason}. Use device="cpu".')


def _sentence(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")


def _model_of(graph: Graph) -> Model:
    parameters = [Parameter(value.name, Tree("tensor", place)) for place, value in enumerate(graph.inputs)]
    places = range(len(graph.outputs))
    result = Tree("tuple", children=tuple(Tree("tensor", place) for place in places))
    return Model({DEFAULT_ENTRY: Entry(graph, parameters, result, [f"output_{place}" for place in places])})


def _is_within(tensor: Tensor, bound: float) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    low, high = tensor.aminmax()
    return -bound < float(low) and float(high) < bound


class _Interpreter:
    def __init__(self, litert: Any, graph: Graph) -> None:
        self.threads = torch.get_num_threads()
        try:
            with tempfile.TemporaryDirectory(prefix="tt-export-", ignore_cleanup_errors=True) as folder:
                with open(path := os.path.join(folder, "model.tflite"), "wb") as file:
                    write_model(_model_of(graph), file, tflite=True)  # which checks each weight's checksum
                self.nbytes = os.path.getsize(path)
                self._litert = litert.Interpreter(model_path=path, num_threads=self.threads)
                self._litert.allocate_tensors()
        except OSError as error:
            raise DeviceError(
                f"Cannot write the file for LiteRT: {error.strerror}. Set TMPDIR to a folder that has room."
            ) from error
        except (RuntimeError, ValueError) as error:
            raise _refusal(_sentence(error)) from error
        self._inputs = [slot["index"] for slot in self._litert.get_input_details()]
        self._outputs = [slot["index"] for slot in self._litert.get_output_details()]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        try:
            for index, tensor in zip(self._inputs, inputs, strict=True):
                if tensor.numel():
                    is_half = tensor.is_floating_point() and tensor.itemsize == 2
                    self._litert.set_tensor(
                        index, (tensor.float() if is_half else tensor).contiguous().numpy(force=True)
                    )
            self._litert.invoke()
            return [torch.from_numpy(np.asarray(self._output(place))) for place in range(len(self._outputs))]
        except (RuntimeError, ValueError) as error:
            raise _refusal(_sentence(error)) from error

    def _output(self, place: int) -> np.ndarray:
        try:
            return self._litert.get_tensor(self._outputs[place])
        except ValueError:  # LiteRT gives no empty tensor, which a selection may be
            details = self._litert.get_output_details()[place]
            if details["shape"].all():
                raise
            return np.empty(details["shape"], details["dtype"])


class LiteRtRunner(HostRunner):
    def __init__(self, backend: LiteRtBackend, graph: Graph) -> None:
        super().__init__(graph)
        self._backend = backend
        known = graph.copy()
        fold_quantized_weights(known, Storages())  # LiteRT would multiply by the scales in every call
        rewrite(known, [hoisting()])
        values = (x for each in known.graphs() for node in (*each.nodes, each.end) for x in node.inputs)
        self._has_empty = not all(value.numel for value in values)
        if self._has_empty and not backend.options.fallback:
            raise _refusal("it computes with empty tensors")
        if self._has_empty:
            return
        self._may_not_end = backend.options.timeout is not None and has_loop(known)
        nodes = known.all_nodes()
        if refused := [f"{node.op} at {node.source} {why}" for node in nodes if (why := why_refused(node))]:
            raise _refusal("; ".join(dict.fromkeys(refused)))
        self.watched, self._checks = watched(known)
        self._dtypes = [value.dtype.to_torch() for value in graph.end.inputs]
        backend.interpreter_for(self)

    @cached_property
    def _on_cpu(self) -> Runner:
        return CpuBackend.prepare(self._backend, self.graph)

    def __call__(self, inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
        if observer is not None:
            raise DeviceError('LiteRT shows no values inside a model. Use device="cpu".')
        if self._has_empty:
            return self._fall_back("it computes with empty tensors", inputs)
        if self._may_not_end:
            return self._fall_back("a timeout cannot end a loop on LiteRT", inputs)
        state, names = self._backend.state, self.graph.state_before
        given = [*inputs, *(state[name] for name in names)]
        if not all(_is_within(tensor, math.inf) for tensor in given):
            return self._fall_back("an input or a buffer holds NaN or infinity, which LiteRT may lose", inputs)
        results = self._backend.interpreter_for(self)(given)
        for check, about in zip(results[len(self._dtypes) :], self._checks):
            if not check:
                return self._fall_back(f"{about} leads to NaN or infinity, or gets a number out of range", inputs)
        if not all(_is_within(tensor, LARGEST) for tensor in results):
            return self._fall_back("a result is NaN or infinite, which LiteRT may get wrong", inputs)
        results = [tensor.to(dtype) for tensor, dtype in zip(results, self._dtypes)]
        count = len(results) - len(names)
        state.replace(zip(names, results[count:]))
        return results[:count]

    def _fall_back(self, reason: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not self._backend.options.fallback:
            raise DeviceError(f'LiteRT cannot make this call: {reason}. Allow the fallback, or use device="cpu".')
        outputs = self._on_cpu(inputs)
        warnings.warn(f"This call ran on cpu, not LiteRT: {reason}.", TicoWarning, stacklevel=2)
        return outputs

    def report(self) -> dict[str, Any]:
        def entry(node: Node) -> dict[str, str]:
            return {"operator": node.op.name, "source": str(node.source), "reason": "LiteRT takes no empty tensors"}

        return super().report() | {"host_ops": list(map(entry, self.graph.nodes)) if self._has_empty else []}

    def close(self) -> None:
        self._backend.interpreters.pop(self, None)
        vars(self).pop("_on_cpu", None)


class LiteRtBackend(CpuBackend):
    """It shares its state with `cpu`, which makes the calls that LiteRT would get wrong."""

    def __init__(self, model: Model, options: Options) -> None:
        super().__init__(model, options)
        try:
            self._litert = import_module("ai_edge_litert.interpreter")
        except ImportError as error:
            raise DeviceError(
                f'device="litert" needs the ai-edge-litert package ({error}). Run: pip install ".[litert]"'
            ) from error
        self.interpreters: dict[LiteRtRunner, _Interpreter] = {}
        """The one that was used last comes last."""

    def prepare(self, graph: Graph) -> Runner:
        return LiteRtRunner(self, graph)

    def after_fork(self) -> None:
        """An interpreter waits for its threads even when it is freed, so the inherited ones never are."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.interpreters))
        self.interpreters = {}

    def interpreter_for(self, runner: LiteRtRunner) -> _Interpreter:
        interpreter = self.interpreters.pop(runner, None)
        if interpreter is None or interpreter.threads != torch.get_num_threads():
            while len(self.interpreters) > 1 and sum(x.nbytes for x in self.interpreters.values()) > _MOST_OPEN_BYTES:
                del self.interpreters[next(iter(self.interpreters))]
            interpreter = _Interpreter(self._litert, runner.watched)
        self.interpreters[runner] = interpreter
        return interpreter
