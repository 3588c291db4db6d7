"""The builder that lowering rules write a Program with."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tico.program.buffers import Buffers
from tico.program.calls import FUNCTIONS, Refused
from tico.program.calls.table import specs_of
from tico.program.specs import Spec
from tico.program.steps import (
    Call,
    DeviceTensor,
    Download,
    HostStep,
    HostTensor,
    Program,
    Recipe,
    Release,
    State,
    Upload,
    Weight,
    map_tensors,
)


class Calls:
    """Appends steps to `program`, each marked with the current `source`.

    Every declared function is a method, by the last part of its name, with ttnn's arguments:

        tt = Calls()
        x = tt.upload(tt.input((2, 8), "float32", "x"), Spec((2, 8), BFLOAT16, TILE))
        y = tt.softmax(x, dim=-1, numeric_stable=True)
        tt.program.outputs.append(tt.download(y, (2, 8), "float32"))

    A method returns a DeviceTensor, or a tuple of them. Where ttnn would refuse the call it raises
    `Refused` and appends nothing. The builder never changes a layout or a dtype by itself.
    """

    def __init__(self) -> None:
        self.program = Program()
        self.source: Any = None
        self.serves: Any = None
        """The `node` of the calls that are added."""
        self._weights: dict[tuple[Hashable, Spec], DeviceTensor] = {}
        self.buffers = Buffers()
        # For a buffer whose padding was overwritten: the one tensor whose `fill` still holds.
        self._last_filled: dict[DeviceTensor, DeviceTensor | None] = {}
        # For a buffer that was padded in place: the most elements that a view of it has.
        self._widest: dict[DeviceTensor, int] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        for namespace in ("ttnn", "ttnn.transformer", "ttnn.experimental"):
            if f"{namespace}.{name}" in FUNCTIONS:
                return partial(self.call, f"{namespace}.{name}")
        raise AttributeError(f"no ttnn function {name!r} is declared in tico.program.calls")

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Append a call by its dotted name. Keywords that are None are left out."""
        function = FUNCTIONS[name]
        kwargs = {key: item for key, item in kwargs.items() if item is not None}
        described = specs_of((args, kwargs))
        try:
            specs = function.result_specs(*described)
        except Refused as refusal:
            refusal.call = Call(name, args, kwargs, (), self.source)
            raise
        for place, fill in function.needed_fills(*described).items():
            if isinstance(place, str):
                kwargs[place] = self.with_fill(kwargs[place], fill)
            else:
                args = (*args[:place], self.with_fill(args[place], fill), *args[place + 1 :])
        if function.spoils_fill and self._widest:
            args, kwargs = map_tensors((args, kwargs), self._with_own_padding)
        results = tuple(DeviceTensor(spec) for spec in specs)
        call = Call(name, args, kwargs, results, self.source, self.serves)
        self.program.steps.append(call)
        self._track_fill(call)
        return results[0] if len(results) == 1 else results

    def fill_of(self, x: DeviceTensor) -> float | None:
        """What the tile padding of `x` holds at this point of the Program, if that is known."""
        is_current = self._last_filled.get(self.buffers.owner(x), x) is x
        return x.spec.fill if is_current else None

    def with_fill(self, x: DeviceTensor, value: float) -> DeviceTensor:
        """`x` with `value` in its tile padding. Costs a call only if it holds something else."""
        if not x.spec.is_padded or self.fill_of(x) == value:
            return x
        return self.fill_implicit_tile_padding(x, value)

    def lent(self, x: DeviceTensor) -> DeviceTensor:
        """`x` for another Program to read, which may overwrite its padding."""
        x = self._with_own_padding(x)
        self._last_filled[self.buffers.owner(x)] = None
        return x

    def input(self, shape: Sequence[int], dtype: str, name: str = "") -> HostTensor:
        """Add the Program's next input."""
        self.program.inputs.append(HostTensor(tuple(shape), dtype, name))
        return self.program.inputs[-1]

    def upload(
        self, host: HostTensor, spec: Spec, bounds: tuple[int, int] | None = None, cast: str = ""
    ) -> DeviceTensor:
        """`spec.shape` may be any shape with as many elements as `host` has."""
        result = DeviceTensor(replace(spec, fill=0), host.value)
        self.program.steps.append(Upload(host, result, bounds, self.source, cast))
        return result

    def download(self, x: DeviceTensor, shape: Sequence[int], dtype: str) -> HostTensor:
        result = HostTensor(tuple(shape), dtype, value=x.value)
        self.program.steps.append(Download(x, result, self.source))
        return result

    def host(
        self,
        node: Any,
        inputs: Sequence[HostTensor | None],
        results: Sequence[HostTensor],
        reason: str,
        refused: Call | None = None,
    ) -> None:
        self.program.steps.append(HostStep(node, tuple(inputs), tuple(results), reason, self.source, refused))

    def release(self, x: DeviceTensor, force: bool = True) -> None:
        self.program.steps.append(Release(x, force, self.source))

    def weight(self, key: Hashable, make: Recipe, spec: Spec) -> DeviceTensor:
        """The weight with this key and spec. `make` is not called until a device needs it."""
        if (key, spec) not in self._weights:
            # Another Program or an earlier run may have overwritten its padding.
            tensor = self._weights[key, spec] = DeviceTensor(replace(spec, fill=None))
            self.program.weights.append(Weight(tensor, key, make))
        return self._weights[key, spec]

    def state(self, name: str, initial: Recipe, spec: Spec, is_paged: bool = False) -> DeviceTensor:
        """Add a state. Change it with `tt.copy(new, state)`, after the old value's last use."""
        tensor = DeviceTensor(replace(spec, fill=None))
        self.program.states.append(State(tensor, name, initial, is_paged))
        return tensor

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Take back the block's steps, weights and states if it raises `Refused`, and re-raise."""
        program = self.program
        steps, weights, states = len(program.steps), len(program.weights), len(program.states)
        try:
            yield
        except Refused:
            for weight in program.weights[weights:]:
                del self._weights[weight.key, weight.tensor.spec]
            del program.steps[steps:], program.weights[weights:], program.states[states:]
            raise

    def _with_own_padding(self, x: DeviceTensor) -> DeviceTensor:
        """`x`, or a copy if a padded view keeps elements in what is padding to `x`."""
        return self.clone(x) if math.prod(x.shape) < self._widest.get(self.buffers.owner(x), 0) else x

    def _track_fill(self, call: Call) -> None:
        function, result = FUNCTIONS[call.function], call.results[0]
        if function.spoils_fill:
            self._last_filled.update({self.buffers.owner(x): None for x in call.operands})
        if (shared := self.buffers.add(call)) is not None:
            owner = self.buffers.owner(shared)
            if function.view is None or result.spec.fill is not None:
                self._last_filled[owner] = result
            if math.prod(result.shape) > math.prod(shared.shape):
                self._widest[owner] = math.prod(result.shape)
