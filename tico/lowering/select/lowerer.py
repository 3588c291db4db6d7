"""What a rule works with: ttnn's calls, and each Graph value in whatever form the rule asks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tico.ir import Node, Value
from tico.lowering.select import l1
from tico.lowering.select.formats import Formats
from tico.lowering.select.layouts import is_mostly_padding, launches, route
from tico.program.builder import Calls
from tico.program.calls import Refused, refuse_unless
from tico.program.sharding import BUDGET
from tico.program.specs import DRAM, ROW_MAJOR, TILE, DataType, Layout, Memory, Spec
from tico.program.steps import DeviceTensor, HostTensor, Program
from tico.program.target import Target
from tico.rewrites.constants.folding import FoldingBuilder

T = TypeVar("T")
Sizes = Sequence[int]


@dataclass(eq=False)
class Materializations:
    """The tensors that hold one sequence of elements, which all reshapes of a value share."""

    values: list[Value]
    tensors: list[DeviceTensor] = field(default_factory=list)
    host: HostTensor | None = None
    """Where the elements came from, if that is the host."""
    dtype: DataType | None = None
    """The format that the device made them in. A form in another one may be rounded, so it is never cast on."""


class Lowerer(Calls):
    """`Calls` that take Graph values too: one passed to a call arrives in the rule's layout and its own shape."""

    def __init__(self, formats: Formats, target: Target, lower_pieces: Callable[[], None]) -> None:
        super().__init__()
        self.formats = formats
        self.target = target
        self.g = FoldingBuilder()
        """Makes Graph values inside a rule. Their nodes are lowered when the rule asks for one or returns."""
        self.node: Node
        self.lower_nested: Callable[..., Program]
        """From the Graph of a branch or a loop, its Boundary and its source, to its Program."""
        self.layout: Layout | None = None
        self.preferred_layouts: dict[Value, Layout] = {}
        self.lowered: set[Node] = set()
        self.materialized: dict[Value, Materializations] = {}
        self._lower_pieces = lower_pieces
        self._in_l1: dict[Materializations, None] = {}
        self._once: dict[Hashable, Any] = {}
        self._undo: list[Callable[[], object]] = []
        self._attempts = 0

    # What rules use

    @property
    def result(self) -> Value:
        """The Graph value that the rule is to compute."""
        return self.node.output

    @property
    def preferred_layout(self) -> Layout:
        """The layout that the result's readers want."""
        return self.preferred_layouts.get(self.result, TILE)

    @property
    def is_wide(self) -> bool:
        """Whether the node is float32 at any precision, as index arithmetic and tests for NaN are."""
        return self.formats.is_wide(self.node)

    def format(self, x: Value) -> DataType:
        """The format in which this node reads or makes `x`."""
        return self.formats.at(self.node, x)

    def widen_pieces(self) -> None:
        """Compute in float32 what the rule has made with `g` so far."""
        self.formats.wide.update(x for piece in self.g.nodes for x in piece.outputs if not x.dtype.is_integer)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        def tensors(item: Any) -> Any:
            if isinstance(item, Value):
                return self.get(item, self.layout)
            return type(item)(map(tensors, item)) if isinstance(item, (list, tuple)) else item

        return super().call(name, *tensors(args), **{key: tensors(item) for key, item in kwargs.items()})

    def get(
        self,
        x: Value | DeviceTensor,
        layout: Layout | None = None,
        *,
        shape: Sizes | None = None,
        dtype: DataType | None = None,
        sharded: bool = False,
        bounds: tuple[int, int] | None = None,
    ) -> DeviceTensor:
        """`x` in DRAM, or with `sharded` wherever it lies, by the fewest calls. No form is made twice.

        The defaults are the layout that it has, its own shape ([1] for a scalar) and its own format.
        `bounds` are checked when `x` comes from the host.
        """
        memory = Memory.PICKED if sharded else DRAM
        sizes = tuple(map(int, x.shape if shape is None else shape))
        if isinstance(x, DeviceTensor):
            return self._convert(x, Spec(sizes, dtype or x.dtype, layout or x.layout, memory))
        refuse_unless(x.numel != 0, "ttnn has no empty tensors")
        self._lower_pieces_for(x)
        want = Spec(sizes or (1,), dtype or self.format(x), layout or self.layout_of(x), memory)
        if x.data is not None:
            return self.constant(x, Spec(want.shape, want.dtype, want.layout))
        held = self.materialized[x]
        sources = [tensor for tensor in held.tensors if tensor.dtype in (want.dtype, held.dtype)]
        if held.host is not None and (bounds or not sources):
            return self._add(held, self.upload(held.host, Spec(want.shape, want.dtype, want.layout), bounds))
        nearest = min(sources, key=lambda tensor: (launches(tensor.spec, want), len(route(tensor.spec, want))))
        return self._convert(nearest, want, held)

    def tiles(self, x: Value | DeviceTensor, **form: Any) -> DeviceTensor:
        return self.get(x, TILE, **form)

    def rows(self, x: Value | DeviceTensor, **form: Any) -> DeviceTensor:
        return self.get(x, ROW_MAJOR, **form)

    def constant(self, x: Value, spec: Spec) -> DeviceTensor:
        assert x.data is not None
        return self.weight((x.data.key, x.dtype), x.data.tensor, spec)

    def held(self, x: Value) -> list[DeviceTensor]:
        """The forms that `x` has on the device now. With none it is a constant or on the host, and any is free."""
        self._lower_pieces_for(x)
        return [] if x.data is not None else self.materialized[x].tensors

    def host_of(self, x: Value) -> HostTensor | None:
        """Where the elements of `x` come from, if that is an input or an operator on the host."""
        self._lower_pieces_for(x)
        return None if x.data is not None else self.materialized[x].host

    def layout_of(self, x: Value) -> Layout:
        """The layout that `x` can be had in for nothing. Given the choice, the one that the result's readers want.

        Tiles that would be mostly padding are not worth a saved launch.
        """
        if is_mostly_padding(x.static_shape) and all(tensor.shape != x.shape for tensor in self.held(x)):
            return ROW_MAJOR
        layouts = [tensor.layout for tensor in self.held(x)]
        return self.preferred_layout if self.preferred_layout in layouts or not layouts else layouts[0]

    def shape_with_rows(self, x: Value) -> tuple[int, ...]:
        """The cheapest shape of `x`, of rank 2 to 4, for a call that works on each row alone."""
        *outer, width = x.static_shape
        shapes = [tensor.shape for tensor in self.held(x)] or [x.static_shape]
        return next(
            (shape for shape in shapes if 2 <= len(shape) <= 4 and shape[-1] == width), (math.prod(outer), width)
        )

    def alike(self, *operands: Value, dtype: DataType | None = None) -> list[DeviceTensor]:
        """The operands of an elementwise call, in tiles.

        Where all are whole, rows or single numbers they stay in a shape that they already have, so a flattened image
        stays flattened; where all are whole they stay sharded too.
        """
        full = self.result.static_shape or (1,)
        count = math.prod(full)
        whole = [x for x in operands if x.numel == count]
        parts = [x for x in operands if x.numel not in (count, 1)]
        shapes = [tensor.shape for x in whole for tensor in self.held(x)]
        if not all(x.shape[-1] == x.numel == full[-1] for x in parts):
            shapes = []
        if len(whole) < len(operands):
            shapes = [shape for shape in shapes if len(shape) <= 4]  # ttnn broadcasts no further
        shapes = [shape for shape in shapes if not parts or shape[-1:] == full[-1:]] + [full]
        best = min(shapes, key=lambda shape: sum(self._price(x, shape) for x in whole))

        def shape_of(x: Value) -> Sizes:
            own = x.static_shape if best == full else x.static_shape[-1:]
            return best if x in whole else own

        sharded = len(whole) == len(operands)
        return [self.tiles(x, shape=shape_of(x), dtype=dtype, sharded=sharded) for x in operands]

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Work that several nodes share, such as preparing the mask of every layer."""
        if key not in self._once:
            self._once[key] = make()
            self._undo.append(lambda: self._once.pop(key))
        return self._once[key]

    def in_l1(self) -> list[DeviceTensor]:
        """The tensors that may lie in L1 and are still to be read, oldest first."""
        return [tensor for held in self._live_in_l1() for tensor in held.tensors if tensor.memory is not DRAM]

    def bytes_in_l1(self) -> int:
        """What those take of each core."""
        return sum(l1.resident_bytes(tensor.spec, self.target) for tensor in self.in_l1())

    def make_room(self, need: int, keep: Sequence[DeviceTensor] = ()) -> None:
        """Spill, unless `need` bytes a core are free beside the tensors in L1."""
        if need + self.bytes_in_l1() > BUDGET or len(self.in_l1()) > l1.MOST_TENSORS:
            self.spill(keep)

    def spill(self, keep: Sequence[DeviceTensor] = ()) -> None:
        """Move what `in_l1` lists to DRAM, but for `keep`. The memory planner then frees its L1."""
        for held in self._live_in_l1():
            before = held.tensors
            if any(tensor in keep for tensor in before):
                continue
            if not any(tensor.memory is DRAM and tensor.dtype is held.dtype for tensor in before):
                self._add(held, self.to_memory_config(before[0], DRAM))
            self._set_tensors(held, [tensor for tensor in held.tensors if tensor.memory is DRAM])

    # What the driver uses

    def bind(self, value: Value, result: Value | DeviceTensor | HostTensor) -> None:
        """Say what holds `value`. Another Value means the same numbers in the same order."""
        if isinstance(result, Value) and result.data is not None:
            result = self.get(result)
        assert math.prod(map(int, result.shape)) == value.numel, f"{self.node} gave {result} for {value}"
        if isinstance(result, Value):
            held = self.materialized[value] = self.materialized[result]
            held.values.append(value)
            for tensor in held.tensors:
                self._label(tensor, value)
                self._note_l1(held, tensor)
        elif isinstance(result, HostTensor):
            result.value = value
            self.materialized[value] = Materializations([value], host=result)
        else:
            self.materialized[value] = Materializations([value], dtype=result.dtype)
            self._add(self.materialized[value], result)
            self._label(result, value)

    def on_host(self, x: Value) -> HostTensor:
        """`x` as a torch tensor of its own shape and dtype."""
        shape, dtype = x.static_shape, str(x.dtype)
        if x.data is not None:
            return HostTensor(shape, dtype, x.name, x.data.tensor, x)
        held = self.materialized[x]
        if held.host is not None and (held.host.shape, held.host.dtype) == (shape, dtype):
            return held.host
        exact = [tensor for tensor in held.tensors if tensor.dtype is held.dtype] or [self.rows(x)]
        return self.once(("host", x), lambda: self.download(exact[0], shape, dtype))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        mark = len(self._undo)
        self._attempts += 1
        try:
            with super().attempt():
                yield
        except Refused:
            while len(self._undo) > mark:
                self._undo.pop()()
            raise
        finally:
            self._attempts -= 1
            if not self._attempts:
                self._undo.clear()

    def _lower_pieces_for(self, x: Value) -> None:
        if x.data is None and x not in self.materialized:
            self._lower_pieces()

    def _live_in_l1(self) -> list[Materializations]:
        for held in list(self._in_l1):
            readers = (reader for x in reversed(held.values) for reader in reversed(x.uses))  # the likeliest first
            is_read = any(reader.live and reader not in self.lowered for reader in readers)
            if not is_read or all(tensor.memory is DRAM for tensor in held.tensors):
                del self._in_l1[held]
                self._undo.append(lambda held=held: self._in_l1.setdefault(held))  # type: ignore[misc]
        return list(self._in_l1)

    def _price(self, x: Value, shape: Sizes) -> int:
        wants = ((tensor.spec, Spec(tuple(shape), tensor.dtype, TILE, Memory.PICKED)) for tensor in self.held(x))
        return min((launches(*pair) for pair in wants), default=0)

    def _convert(self, tensor: DeviceTensor, want: Spec, held: Materializations | None = None) -> DeviceTensor:
        for function, argument, _ in route(tensor.spec, want):
            tensor = self.call(function, tensor, argument)
            if held is not None:
                self._add(held, tensor)
        return tensor

    def _add(self, held: Materializations, tensor: DeviceTensor) -> DeviceTensor:
        self._set_tensors(held, [*held.tensors, tensor])
        self._note_l1(held, tensor)
        return tensor

    def _note_l1(self, held: Materializations, tensor: DeviceTensor) -> None:
        if tensor.memory is not DRAM and held not in self._in_l1:
            self._in_l1[held] = None
            self._undo.append(lambda: self._in_l1.pop(held, None))

    def _set_tensors(self, held: Materializations, tensors: list[DeviceTensor]) -> None:
        before, held.tensors = held.tensors, tensors
        self._undo.append(lambda: setattr(held, "tensors", before))

    @staticmethod
    def _label(tensor: DeviceTensor, value: Value) -> None:
        """Of the values that a tensor holds, name one that PyTorch has too."""
        if tensor.value is None or (tensor.value.origin is None and value.origin is not None):
            tensor.value = value
