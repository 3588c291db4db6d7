"""Running a model on the example inputs, and holding it to what is expected."""

import io
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tico.circle import read_model, write_model
from tico.comparison.compare import TOLERANCES, Comparison, Tolerance, compare, given_bounds
from tico.comparison.expected import Expected
from tico.devices.ttnn.backend import ProgramBackend
from tico.devices.ttnn.emulator import Emulator
from tico.errors import TicoWarning
from tico.ir import DType, Model, ops
from tico.ir.quantized import TOPIC
from tico.runtime.loaded import LoadedModel

_SUFFIXES = ("", ", second call")
_COARSER = {"exact": 1, "float16": 2**13, "fp32": 2**13}
"""How much coarser than float32 each tolerance's arithmetic is. The matrix engine keeps 10 bits of a float32."""


def written(model: Model, *, fold: bool) -> Model:
    """What a reader gets, so that the writer is checked too."""
    file = io.BytesIO()
    write_model(model, file)
    return read_model(file.getbuffer(), "the model", fold=fold)


def _for_quantization(model: Model) -> list[str]:
    if TOPIC in model.settings:  # the module has the weights from before the rounding
        return ["bfp4" if model.settings[TOPIC]["format"] == "int4" else "bfp8"]
    # Where an activation lies between two steps, the last bit of a sum decides, and later layers spread the difference.
    return ["bf16"] if {ops.DEQUANTIZE, ops.ROUND} <= {node.op for node in model.main.graph.nodes} else []


def tolerance_name(model: Model, precisions: Iterable[str]) -> str:
    """The loosest that the model's own dtypes and the `precisions` call for."""
    dtypes = {value.dtype for node in model.main.graph.all_nodes() for value in node.outputs}
    own = [name for dtype, name in ((DType.FLOAT16, "float16"), (DType.BFLOAT16, "bf16")) if dtype in dtypes]
    own += _for_quantization(model)
    return max(["exact", *own, *precisions], key=list(TOLERANCES).index)


def _emulator_of(loaded: LoadedModel) -> Emulator:
    backend = loaded.backend
    assert isinstance(backend, ProgramBackend) and isinstance(backend.device, Emulator)
    return backend.device


@dataclass
class Trial:
    """One way to run a model, and the bounds that hold there."""

    expected: Expected
    names: Sequence[str]
    """Of the Graph's outputs."""
    grade: str
    """A key of TOLERANCES."""
    given: Tolerance = field(default_factory=Tolerance)
    options: Mapping[str, Any] = field(default_factory=lambda: {"device": "cpu"})
    """For `tico.load`."""
    is_ideal: bool = False
    """For the emulator: leave out what kernels lose."""

    @property
    def tolerance(self) -> Tolerance:
        return replace(TOLERANCES[self.grade], **given_bounds(self.given))

    def _noise(self, name: str, expected: Tensor) -> float:
        noise = self.expected.noise.get(name, 0.0)
        if not noise or given_bounds(self.given):
            return 0.0
        is_all_noise = noise >= 0.5 * float(expected.abs().mean())
        if expected.dtype is not torch.float32:  # a half float's bounds already allow for its rounding
            return noise * is_all_noise
        # A result that is nothing but rounding error grows with the rounding. Any other keeps its bounds.
        return noise * _COARSER.get(self.grade, 2**16) if is_all_noise else noise

    def judge(self, calls: Iterable[Sequence[Tensor]]) -> list[Comparison]:
        """`calls` has the Graph's outputs for each expected call."""
        return [
            compare(name + suffix, output, results[name], self.tolerance, self._noise(name, results[name]))
            for suffix, results, outputs in zip(_SUFFIXES, self.expected.calls, calls)
            for name, output in zip(self.names, outputs, strict=True)
        ]

    def accepts(self, calls: Iterable[Sequence[Tensor]]) -> bool:
        return all(comparison.passed for comparison in self.judge(calls))

    def run(self, loaded: LoadedModel) -> list[list[Tensor]]:
        return [loaded.run(loaded.model.main, self.expected.inputs) for _ in self.expected.calls]

    @contextmanager
    def opened(self, model: Model) -> Iterator[LoadedModel]:
        """Quietly: the first run has said what goes to the host."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TicoWarning)
            with LoadedModel(model, **self.options) as loaded:
                if self.is_ideal:
                    _emulator_of(loaded).is_ideal = True
                yield loaded

    def passes(self, model: Model) -> bool:
        with self.opened(model) as loaded:
            return self.accepts(self.run(loaded))

    def on(self, **options: Any) -> "Trial":
        """The same bounds, run another way, and on no card."""
        return replace(self, options={**self.options, "device_id": None, **options})

    def unrounded(self) -> "Trial":
        """On the emulator in true float32, where only a wrong Program fails."""
        return replace(self.on(device="emulator", precision="fp32"), is_ideal=True)
