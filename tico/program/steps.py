"""The Program: the flat list of steps that runs a Graph on a ttnn device.

    %0 = upload($0)                                        # bfloat16[2, 8] TILE DRAM
    %1 = ttnn.softmax(%0, dim=-1, numeric_stable=True)     # model.py:14
         ttnn.deallocate(%0)
    $1 = download(%1)

Build one with `tico.program.builder.Calls`. Steps are mutable, so a planner can insert releases
and give a call its destination afterwards. Tensors compare by identity, and each is the result of
exactly one step, or else an input, a constant, a weight or a state. Every step has `operands`,
`results` and `source`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tico.ir import Graph, Node, Source, Value
from tico.program.specs import DataType, Layout, Memory, Spec

if TYPE_CHECKING:
    import torch

Recipe = Callable[[], "torch.Tensor"]
Permutes = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


@dataclass(eq=False)
class DeviceTensor:
    """A tensor on the device.

    `value` is the Graph value that it holds, if any: the same elements in the same order, though
    perhaps in another shape. Comparisons with PyTorch go by it.
    """

    spec: Spec
    value: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def rank(self) -> int:
        return self.spec.rank

    @property
    def dtype(self) -> DataType:
        return self.spec.dtype

    @property
    def layout(self) -> Layout:
        return self.spec.layout

    @property
    def memory(self) -> Memory:
        return self.spec.memory


@dataclass(eq=False)
class HostTensor:
    """A torch tensor in the Graph's own shape and dtype. `dtype` is torch's name, as "int64".

    With `constant` it needs no step to make it. `name` is what error messages call it.
    """

    shape: tuple[int, ...]
    dtype: str
    name: str = ""
    constant: Recipe | None = None
    value: Any = None


Tensor = DeviceTensor | HostTensor


def map_tensors(argument: Any, change: Callable[[DeviceTensor], Any]) -> Any:
    """`argument` with `change` applied to each device tensor, inside lists, tuples and dicts."""
    if isinstance(argument, DeviceTensor):
        return change(argument)
    if isinstance(argument, (list, tuple)):
        return type(argument)(map_tensors(item, change) for item in argument)
    if isinstance(argument, dict):
        return {key: map_tensors(item, change) for key, item in argument.items()}
    return argument


def tensors_in(argument: Any) -> tuple[DeviceTensor, ...]:
    found: list[DeviceTensor] = []
    map_tensors(argument, found.append)
    return tuple(found)


@dataclass(eq=False)
class Call:
    """`results = function(*args, **kwargs)`, where `function` is a name such as "ttnn.add".

    Arguments are device tensors, numbers, strings, None, the constants and `TtnnObject`s of
    `tico.program.specs`, and lists or tuples of those. A call that writes into an operand still
    has a result of its own, which shares that operand's buffer: see `calls.shared_operand`.
    """

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[DeviceTensor, ...]
    source: Any = None
    node: Any = None
    """The Graph node that the call helps to compute. It has to run another way if ttnn refuses the call."""
    density: float = 1
    """Of a sparse product, the share of its matrices that it is expected to read. Only estimates go by it."""

    @property
    def operands(self) -> tuple[DeviceTensor, ...]:
        return tensors_in((self.args, self.kwargs))


class Windows(NamedTuple):
    """The tensor, as [images, lines, elements], gets lines of zeros and is unfolded into windows of `size` lines."""

    shape: tuple[int, int, int]
    zeros: tuple[int, int]
    size: int

    def expression(self, host: str) -> str:
        padded = f"torch.nn.functional.pad({host}.reshape({self.shape}), {(0, 0, *self.zeros)})"
        return f"{padded}.unfold(1, {self.size}, 1)"


@dataclass(eq=False)
class Upload:
    """Copy a host tensor into a new buffer, reshaped and converted to the result's spec.

    An integer that the device's format cannot hold exactly is an error at run time, and so is one
    outside `bounds` (lowest and highest, inclusive), which is for indices. True becomes 1. A
    finite float stays finite: float32's lowest becomes bfloat16's lowest.
    """

    host: HostTensor
    result: DeviceTensor
    bounds: tuple[int, int] | None = None
    source: Any = None
    cast: str = ""
    """`bool` or `float`: the tensor method that first converts integers on the host."""
    permutes: Permutes = ()
    """Shapes that the host tensor is first given in turn, each with a new order for its dimensions."""
    rows: tuple[int, int] | None = None
    """Before all that, only this range of its first axis is taken."""
    windows: Windows | None = None
    """After the permutes, each element is given those of the next lines as neighbours."""

    def expression(self, host: str) -> str:
        """Python for what is uploaded, given the host tensor's name."""
        moves = "".join(f".reshape({shape}).permute({order})" for shape, order in self.permutes)
        part = f"[{self.rows[0]}:{self.rows[1]}]" if self.rows else ""
        moved = f"{host}{part}{moves}"
        return (self.windows.expression(moved) if self.windows else moved) + (f".{self.cast}()" if self.cast else "")

    @property
    def operands(self) -> tuple[HostTensor, ...]:
        return (self.host,)

    @property
    def results(self) -> tuple[DeviceTensor, ...]:
        return (self.result,)


@dataclass(eq=False)
class Download:
    """Copy a tensor of any layout to the host, reshaped and converted to the result's type."""

    tensor: DeviceTensor
    result: HostTensor
    source: Any = None

    @property
    def operands(self) -> tuple[DeviceTensor, ...]:
        return (self.tensor,)

    @property
    def results(self) -> tuple[HostTensor, ...]:
        return (self.result,)


@dataclass(eq=False)
class HostStep:
    """Run a Graph node with the CPU kernels, because of `reason`.

    `inputs` stand for the node's inputs one by one, with None for an absent one.
    """

    node: Any
    inputs: tuple[HostTensor | None, ...]
    results: tuple[HostTensor, ...]
    reason: str
    source: Any = None
    refused: Call | None = None
    """The call that `reason` is about, if there is one."""
    is_fallback: bool = True
    """False for what only the host can do: cutting a result to its true size, or failing a call."""

    @property
    def operands(self) -> tuple[HostTensor, ...]:
        return tuple(tensor for tensor in self.inputs if tensor is not None)

    @property
    def operator(self) -> str:
        return str(self.node.op.name)


@dataclass(eq=False)
class Release:
    """Free a tensor's buffer, even while a view shares it. Freeing it again does nothing.

    So release a tensor and all its possible views after the last use of any of them. With
    `force=False` only this name is dropped, which is right for a possible view of a weight or
    a state. What a Program does not release is dropped when the run ends.
    """

    tensor: DeviceTensor
    force: bool = True
    source: Any = None

    @property
    def operands(self) -> tuple[DeviceTensor, ...]:
        return (self.tensor,)

    @property
    def results(self) -> tuple[DeviceTensor, ...]:
        return ()


@dataclass(eq=False)
class Branch:
    """Run one of two Programs. Of `arguments`, those on the host are its inputs, and the others its arguments."""

    predicate: HostTensor
    arguments: tuple[Tensor, ...]
    then: Program
    otherwise: Program
    results: tuple[DeviceTensor, ...]
    source: Any = None

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.predicate, *self.arguments

    @property
    def programs(self) -> dict[str, Program]:
        return {"then": self.then, "else": self.otherwise}


@dataclass(eq=False)
class Loop:
    """While the output of `condition` is true, what `body` yields replaces the first arguments.

    The loop takes their buffers over, since after no step at all they are its results.
    """

    arguments: tuple[DeviceTensor, ...]
    condition: Program
    body: Program
    results: tuple[DeviceTensor, ...]
    source: Any = None

    @property
    def operands(self) -> tuple[DeviceTensor, ...]:
        return self.arguments

    @property
    def programs(self) -> dict[str, Program]:
        return {"condition": self.condition, "body": self.body}


@dataclass(eq=False)
class Yield:
    """Hand tensors to the Branch or the Loop that runs this Program. Each has a buffer of its own."""

    operands: tuple[DeviceTensor, ...]
    source: Any = None

    @property
    def results(self) -> tuple[DeviceTensor, ...]:
        return ()


Step = Call | Upload | Download | HostStep | Release | Branch | Loop | Yield


@dataclass(eq=False)
class Weight:
    """A constant that goes to the device once, converted like an Upload.

    The Programs of a session share one copy for each `key` and spec, so the key must tell apart
    whatever `make` can return. With Memory.HOST it stays on the host until a convolution
    prepares it, and the prepared form is kept.
    """

    tensor: DeviceTensor
    key: Hashable
    make: Recipe


@dataclass(eq=False)
class State:
    """A buffer that stays on the device between runs, and starts as `initial()`.

    The Programs of a session share it by name, and must agree on its spec. A Program changes it
    with a call that writes in place, such as `ttnn.copy(new, state)`, and never releases it.
    """

    tensor: DeviceTensor
    name: str
    initial: Recipe
    is_paged: bool = False
    """Whether it is a language model's paged cache."""


class Limit(NamedTuple):
    """`node` indexes with `value`, whose last axis runs through `sizes`. With no sizes, it makes `value` in int32."""

    node: Node
    value: Value
    sizes: tuple[int, ...] = ()


class HiddenRows(NamedTuple):
    """From the inputs, `graph` says for each of `sources` whether a mask hides a whole row of its softmax."""

    graph: Graph
    sources: list[Source]


@dataclass
class Guard:
    """The integers that the host checks before a run. `nodes` compute them from the Graph's `inputs`."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    hidden_rows: HiddenRows | None = None
    multiples: dict[int, int] = field(default_factory=dict)
    """The Program is right only if the inputs at these places are multiples of these numbers."""


@dataclass(eq=False)
class Program:
    """`inputs` and `outputs` are in the Graph's order. An output may be an input or a constant."""

    inputs: list[HostTensor] = field(default_factory=list)
    outputs: list[HostTensor] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    guard: Guard = field(default_factory=Guard)
    is_placed: bool = False
    """Whether placement has changed it from the plain plan."""
    arguments: list[DeviceTensor] = field(default_factory=list)
    """What a Branch or a Loop lends it. It neither changes nor releases them."""

    def programs(self) -> Iterator[Program]:
        """This Program, and those of its branches and loops at any depth."""
        yield self
        for step in self.steps:
            for nested in step.programs.values() if isinstance(step, Branch | Loop) else ():
                yield from nested.programs()

    @property
    def all_calls(self) -> list[Call]:
        """With both sides of each branch, and one step of each loop."""
        return [call for program in self.programs() for call in program.calls]

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    def readers(self) -> dict[Tensor, list[Step]]:
        """A step counts once for each time that it has the tensor as an operand."""
        readers: dict[Tensor, list[Step]] = defaultdict(list)
        for step in self.steps:
            for x in step.operands:
                readers[x].append(step)
        return readers

    @property
    def host_steps(self) -> list[HostStep]:
        """The fallbacks, those of nested Programs too."""
        steps = (step for program in self.programs() for step in program.steps)
        return [step for step in steps if isinstance(step, HostStep) and step.is_fallback]
