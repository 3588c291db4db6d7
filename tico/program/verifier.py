"""Checks a finished Program by playing it through. It shares no code with the planners that it checks."""

from __future__ import annotations

from dataclasses import dataclass, field

from tico.errors import TicoError
from tico.program.calls import FUNCTIONS, Refused, shared_operand, written_operand
from tico.program.calls.table import specs_of
from tico.program.listing import format_source, format_step
from tico.program.specs import TILE
from tico.program.steps import Call, DeviceTensor, HostTensor, Loop, Program, Release, Step, Tensor, Yield


class PlanError(TicoError):
    """A Program that is not safe to run. For one that `lower` made, that is a bug in tt-export."""


@dataclass(eq=False)
class _Storage:
    kind: str
    names: set[DeviceTensor] = field(default_factory=set)


def verify_program(program: Program) -> None:
    """Raise PlanError unless every step reads live, intact tensors, and the run leaves nothing behind."""
    player = _Player(program)
    for index, step in enumerate(program.steps):
        try:
            player.play(step)
        except Refused as fault:
            text = format_step(step, lambda tensor: str(list(tensor.shape)))
            where = format_source(step.source) or "no source line"
            raise PlanError(f"Step {index} of the Program, {text} ({where}), {fault}.") from None
    if not all(map(player.is_on_host, program.outputs)):
        raise PlanError("The Program returns a tensor that nothing makes.")
    leaked = [x for x, storage in player.storage.items() if storage.kind == "activation" and x in storage.names]
    if leaked:
        raise PlanError(f"The Program never releases {leaked[0].spec}.")


def _check(condition: object, fault: str) -> None:
    if not condition:
        raise Refused(fault)


class _Player:
    def __init__(self, program: Program) -> None:
        self.storage = {x.tensor: _Storage("weight", {x.tensor}) for x in program.weights}
        self.storage |= {x.tensor: _Storage("state", {x.tensor}) for x in program.states}
        self.storage |= {x: _Storage("argument", {x}) for x in program.arguments}
        self.on_host: set[Tensor] = set(program.inputs)
        self.overwritten: set[DeviceTensor] = set()
        self.kept = set(self.storage)

    def is_on_host(self, x: HostTensor) -> bool:
        return x.constant is not None or x in self.on_host

    def play(self, step: Step) -> None:
        if isinstance(step, Release):
            return self._release(step)
        for x in step.operands:
            if isinstance(x, HostTensor):
                _check(self.is_on_host(x), "reads a host tensor that nothing has made")
                continue
            _check(x in self.storage, "reads a tensor that nothing has made")
            _check(x in self.storage[x].names, "reads a tensor that was released")
            _check(x not in self.overwritten, "reads a tensor that was overwritten")
        if isinstance(step, Loop | Yield):
            self._hand_on(step.operands[: len(step.results) or None])
        shared = self._call(step) if isinstance(step, Call) else None
        for result in step.results:
            _check(result not in self.storage and result not in self.on_host, "makes a tensor a second time")
            if isinstance(result, HostTensor):
                self.on_host.add(result)
            else:
                self.storage[result] = self.storage[shared] if shared else _Storage("activation")
                self.storage[result].names.add(result)

    def _hand_on(self, tensors: tuple[DeviceTensor, ...]) -> None:
        storages = {self.storage[x] for x in tensors if self.storage[x].kind == "activation"}
        _check(len(storages) == len(tensors), "hands on a buffer that is not its own, or one buffer twice")
        for storage in storages:
            storage.kind = "result"

    def _release(self, step: Release) -> None:
        _check(step.tensor in self.storage, "releases a tensor that nothing has made")
        storage = self.storage[step.tensor]
        outlives = storage.kind != "activation" and (step.force or step.tensor in self.kept)
        _check(not outlives, f"frees a {storage.kind}")
        storage.names -= storage.names if step.force else {step.tensor}

    def _call(self, call: Call) -> DeviceTensor | None:
        function = FUNCTIONS[call.function]
        if function.elementwise:
            _check(all(x.layout is TILE for x in call.operands), "is elementwise and row-major, which has hung cards")
        if function.compute_config:
            _check(function.compute_config in call.kwargs, "has no compute config, so it would lose accuracy")
        specs = function.result_specs(*specs_of((call.args, call.kwargs)))
        _check(specs == tuple(x.spec for x in call.results), "does not give the results that the Program states")
        written = written_operand(call)
        if written is not None:
            storage = self.storage[written]
            _check(storage.kind not in ("weight", "argument"), f"overwrites a {storage.kind}")
            _check(storage.kind != "state" or function.writes is not None, "uses a state as scratch space")
            views = [x for x in call.operands if self.storage[x] is storage]
            _check(all(x.spec == written.spec for x in views), "reads a view of the tensor that it writes")
            self.overwritten |= storage.names
        return shared_operand(call)
