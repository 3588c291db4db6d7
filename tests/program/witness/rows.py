"""A row is one ttnn call, which any device can run."""

import math
from dataclasses import dataclass, field, replace

import torch

from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.program.builder import Calls
from tico.program.calls import FUNCTIONS
from tico.program.calls.decoding import one_core_each
from tico.program.specs import BFLOAT16, DRAM, TILE, DataType, Layout, Memory, Spec


@dataclass(frozen=True)
class T:
    """A random operand between `low` and `high`. With Memory.HOST it is a weight."""

    shape: tuple[int, ...]
    dtype: DataType = BFLOAT16
    layout: Layout = TILE
    memory: Memory = DRAM
    low: float = -2
    high: float = 2
    distinct: bool = False
    """No two elements of a row are equal, for functions that promise no order among equals."""

    @property
    def spec(self):
        return Spec(self.shape, self.dtype, self.layout, self.memory)

    def sample(self, generator):
        if self.distinct and not self.dtype.is_float:  # as the pages in a table are
            return torch.randperm(int(self.high) + 1, generator=generator)[: math.prod(self.shape)].view(self.shape)
        if not self.dtype.is_float:
            return torch.randint(int(self.low), int(self.high) + 1, self.shape, generator=generator)
        data = torch.rand(self.shape, generator=generator)
        if self.distinct:
            return data.argsort(-1).float() / 4 - 3
        return rounded(self.low + (self.high - self.low) * data, self.dtype)


def _mapped(argument, change):
    if isinstance(argument, T):
        return change(argument)
    if isinstance(argument, (list, tuple)):
        return type(argument)(_mapped(item, change) for item in argument)
    if isinstance(argument, dict):
        return {key: _mapped(item, change) for key, item in argument.items()}
    return argument


@dataclass
class Row:
    function: str
    args: tuple
    kwargs: dict
    reference: object = None
    operands: list = field(default_factory=list)

    def __post_init__(self):
        _mapped((self.args, self.kwargs), self.operands.append)

    def __str__(self):
        first = self.operands[0]
        shape = "x".join(map(str, first.shape))
        return f"{self.function.rpartition('.')[2]}-{shape}-{first.dtype.name.lower()}-{first.layout.name.lower()}"

    def samples(self):
        generator = torch.Generator().manual_seed(0)
        return [operand.sample(generator) for operand in self.operands]

    def arguments(self, operands):
        """(args, kwargs) with `operands` in place of the placeholders."""
        remaining = iter(operands)
        return _mapped((self.args, self.kwargs), lambda _: next(remaining))

    def build(self, into=False):
        """A Program whose last call is this row's; with `into`, it writes into a tensor made beforehand."""
        tt, tensors = Calls(), []
        for place, (operand, data) in enumerate(zip(self.operands, self.samples())):
            if operand.memory is Memory.SHARDED:
                plain = tt.weight(place, data.clone, replace(operand.spec, memory=DRAM))
                tensors.append(tt.to_memory_config(plain, one_core_each(operand.shape)))
            else:
                tensors.append(tt.weight(place, data.clone, operand.spec))
        args, kwargs = self.arguments(tensors)
        function = FUNCTIONS[self.function]
        if into:
            (spec,) = function.result_specs(*self.arguments(operand.spec for operand in self.operands))
            kwargs[function.out] = tt.weight("into", torch.zeros(spec.shape).clone, spec)
        tt.call(self.function, *args, **kwargs)
        call = tt.program.calls[-1]
        for result in call.results:
            dtype = "float32" if result.dtype.is_float else "int64"
            tt.program.outputs.append(tt.download(result, result.shape, dtype))
        return tt.program, call

    def run(self, device):
        return Executor(self.build()[0], Store(device))([])


def row(name, *args, reference=None, **kwargs):
    """A call of the function whose name ends in `name`.

    `reference` takes the same arguments, with torch tensors, and stands in where ttnn has no golden function or one
    that does not take them.
    """
    (function,) = (full for full in FUNCTIONS if full.rpartition(".")[2] == name)
    return Row(function, args, kwargs, reference)
