"""How a ttnn function is declared, and what a planner can ask about a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tico.program.specs import ROW_MAJOR, TILE, TILE_SIZE, DataType, Memory, Spec, TtnnObject, round_up
from tico.program.steps import Call, DeviceTensor, map_tensors
from tico.support.arguments import as_tuple

Infer = Callable[..., "Spec | tuple[Spec, ...]"]
InferT = TypeVar("InferT", bound=Infer)
KernelPath = dict[str, Any] | None
"""Each branch that ttnn may take for a call's sizes, with whether it does. None if the call launches no kernel."""


FLOAT32_DESTINATION_TILES = 4
FLOAT32_TILE_BYTES = 4096


class Refused(Exception):
    """ttnn would refuse this call, or get it wrong. `str()` is the reason, fit to show a user."""

    call: Call | None = None
    """The call that was tried, if it came to one. It has no results."""


def refuse_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


@dataclass(frozen=True)
class Function:
    """What we know about one ttnn function. `declares` explains the fields."""

    name: str
    family: str
    infer: Infer
    view: Callable[..., bool] | None = None
    out: str | None = None
    writes: int | None = None
    elementwise: bool = False
    needs_fill: Callable[..., dict[int | str, float]] | None = None
    spoils_fill: bool = False
    prepares: tuple[str, ...] = ()
    compute_config: str | None = None
    multiply_adds: Callable[..., int] | None = None
    picks_from: int | None = None
    caches: tuple[int, ...] = ()
    exact: bool = False
    changes_layout: bool = False
    collective: bool = False
    priced_as: str = "other"
    buffer_bytes: Callable[..., int | None] = lambda *args, **kwargs: None
    from_dram: tuple[str, ...] = ()
    path: Callable[..., KernelPath] = lambda *args, **kwargs: {}

    def own_arguments(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """`kwargs` without the two that only say where the result goes."""
        return {key: item for key, item in kwargs.items() if key not in ("memory_config", self.out)}

    def result_specs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Spec, ...]:
        """The specs of a call's results, given its arguments with a Spec for each tensor."""
        try:
            inferred = self.infer(*args, **self.own_arguments(kwargs))
            specs = as_tuple(inferred)
            return tuple(self._placed(spec, kwargs) for spec in specs)
        except Refused as refusal:
            raise Refused(f"{self.name} {refusal}") from None

    def is_view(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        return self.view is not None and self.view(*args, **self.own_arguments(kwargs))

    def needed_fills(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int | str, float]:
        return {} if self.needs_fill is None else self.needs_fill(*args, **self.own_arguments(kwargs))

    def _placed(self, spec: Spec, kwargs: dict[str, Any]) -> Spec:
        tiled = spec.layout is TILE
        refuse_unless(tiled or not spec.dtype.is_block_float, "keeps block floats only in tiles")
        target = kwargs.get(self.out or "")
        if target is not None:
            fits = replace(target, memory=spec.memory) == spec
            refuse_unless(fits, f"cannot write {spec} into {target}")
            return replace(spec, memory=target.memory)
        memory = kwargs.get("memory_config")
        if memory is None:
            return spec
        return replace(spec, memory=memory if isinstance(memory, Memory) else Memory.SHARDED)


FUNCTIONS: dict[str, Function] = {}


def declares(name: str, **traits: Any) -> Callable[[InferT], InferT]:
    """Declare the ttnn function with the dotted `name`.

    The decorated function has ttnn's signature, or the part that we use, with a Spec for each
    tensor. It returns the result's Spec (a tuple for several), whose `fill` says what the tile
    padding holds. It calls `refuse_unless` for what ttnn refuses, with a reason that reads on from the
    function's name. It never sees `memory_config` or the `out` keyword, which are handled for it.

    Traits:
        view: given the same arguments, whether the result may share the first operand's buffer.
        out: the keyword that takes a tensor to write into, where ttnn honours one.
        writes: the position of an argument that is always changed in place, and is the result.
        elementwise: operands must be tiles, and `out` may be an operand of the result's spec.
        needs_fill: given the same arguments, what the padding of operands must hold, by their
            position or keyword. `Calls` fills it.
        spoils_fill: the call may overwrite the padding of its operands.
        prepares: keywords of host weights that ttnn prepares on first use, and hands back when
            asked with `return_weights_and_bias`. The executor asks, and keeps them.
        compute_config: the keyword of a compute config that every call must have, since ttnn's
            default loses accuracy.
        multiply_adds: given the same arguments, how many the matrix engine does for each element
            of the result.
        picks_from: the position of an operand of which no more is read than the result holds.
        caches: the positions of paged caches, of which it reads as much as its positions say.
        exact: it only moves elements, so each keeps its bits.
        changes_layout: it does nothing but give a tensor another layout or memory.
        collective: the chips of a mesh exchange data in it.
        priced_as: the entry of `cost.launches.PRICES` that counts its work. The default for an exact
            call is "move".
        buffer_bytes: given the same arguments, at least what its circular buffers take of a core's L1.
            With None, no tensor is placed in L1 while it runs.
        from_dram: keywords of operands that may not lie in L1.
        path: given the same arguments, the `KernelPath`, by which the ledger sorts calls into kinds.
    """

    if traits.get("exact"):
        traits.setdefault("priced_as", "move")

    def register(infer: InferT) -> InferT:
        FUNCTIONS[name] = Function(name, infer.__module__.rpartition(".")[2], infer, **traits)
        return infer

    return register


def specs_of(argument: Any) -> Any:
    """`argument` with each device tensor replaced by its Spec."""
    return map_tensors(argument, lambda tensor: tensor.spec)


def written_operand(call: Call) -> DeviceTensor | None:
    """The operand whose elements the call overwrites, if any."""
    function = FUNCTIONS[call.function]
    if function.writes is not None:
        return call.args[function.writes]
    return call.kwargs.get(function.out or "")


def shared_operand(call: Call) -> DeviceTensor | None:
    """The operand whose buffer the result may share: the one written, or the one viewed."""
    function = FUNCTIONS[call.function]
    written = written_operand(call)
    if written is None and function.view and function.is_view(*specs_of((call.args, call.kwargs))):
        return call.operands[0]
    return written


def buffer_bytes(call: Call) -> int | None:
    """What its declaration says that its circular buffers take of a core's L1, if that is known."""
    function, (args, kwargs) = FUNCTIONS[call.function], specs_of((call.args, call.kwargs))
    return function.buffer_bytes(*args, **function.own_arguments(kwargs))


def require_tiles(*operands: Any) -> None:
    specs = [x for x in operands if isinstance(x, Spec)]
    refuse_unless(all(x.layout is TILE for x in specs), "needs tile layout")


def require_rows(x: Spec) -> None:
    refuse_unless(x.layout is ROW_MAJOR, "needs row-major layout")


def require_dtype(allowed: Sequence[DataType], *operands: Any) -> None:
    for x in operands:
        if isinstance(x, Spec) and x.dtype not in allowed:
            raise Refused(f"does not take {x.dtype.name.lower()}")


def require_interleaved(*operands: Spec) -> None:
    refuse_unless(all(x.memory.is_interleaved for x in operands), "needs a tensor that is not sharded")


def destination_tiles(compute_config: TtnnObject | None) -> int:
    """How many tiles a kernel's destination register holds. Float32 accumulation halves it."""
    is_wide = compute_config and compute_config.option("fp32_dest_acc_en")
    return FLOAT32_DESTINATION_TILES if is_wide else 2 * FLOAT32_DESTINATION_TILES


def axis_of(x: Spec, dim: int) -> int:
    refuse_unless(-x.rank <= dim < x.rank, f"has no dimension {dim} in a tensor of rank {x.rank}")
    return dim % x.rank


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def tiles_of(size: int) -> int:
    return round_up(size) // TILE_SIZE


def tile_bytes(x: Spec) -> int:
    return replace(x, shape=(TILE_SIZE, TILE_SIZE)).nbytes


def few_tiles(*operands: Any, **options: Any) -> int:
    """The buffers of a kernel that holds a few tiles of each operand, whatever their size."""
    return 64 << 10


def axes_path(x: Spec, dims: Sequence[int]) -> dict[str, bool]:
    """Tiles hold the last two axes, so each of those has kernels of its own."""
    back = {x.rank - dim % x.rank for dim in dims}
    return {"along width": 1 in back, "along height": 2 in back, "along batch": bool(back - {1, 2})}
