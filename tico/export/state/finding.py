"""Calling a module a few times, to see which of the things that it changes a later call reads.

A tensor that keeps its shape and dtype can be state. For anything else a file computes every call as the first, so
the module is refused if one of three things shows that this is wrong:

- A result is computed from a tensor that holds something of an earlier call's inputs, or that keeps changing.
- The code reads a Python value that keeps changing. It may matter only at the hundredth call, as a counter can.
- The results differ once everything but the state is put back after each call.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tico.comparison.variations import varied
from tico.errors import ExportError
from tico.export.state.flow import Flow, storage_of
from tico.export.state.lines import Line, is_read, line_of, lines_run
from tico.runtime.inputs import describe
from tico.support.arguments import Examples
from tico.support.memory import REGISTRIES, Memory, Path, is_registered, put, remembered, restored, value_at
from tico.support.user_code import cause_of, library_advice, package_of, user_line

Call = tuple[Callable[..., Any], Examples]

_ROUNDS, _MOST_MORE_ROUNDS = 3, 8
_ATTEMPTS = ((_ROUNDS, True), (_ROUNDS, False), (2, False))
"""Rounds of calls, and whether on other values. The module may refuse those, or have no room for a third call."""
_INPUT, _RESULT = ("input", None), ("result", None)
_MOST_NAMED = 3
_ONCE = "If the first call only sets the model up, call it once before the export."
_LIMIT = "A file carries only tensors of a fixed shape and dtype from call to call."


def fix_for(line: str) -> str:
    """What to do about a change that is made on this line, given as a message shows it."""
    if package := package_of(line.strip().partition(".py:")[0]):
        return f"{_LIMIT} {library_advice(package)}"
    return (
        f"{_LIMIT} Set it to such a tensor before the export, as with torch.zeros(), or pass it in as an argument and "
        "return its new value."
    )


@dataclass
class State:
    paths: list[Path]
    """Several, if they hold one tensor that is only written in place."""
    is_reassigned: bool
    name: str
    line: str


class _Fails(Exception):
    """The module raised the error that is this one's cause."""


def _called(call: Call, flow: Flow) -> Any:
    function, (args, kwargs) = call
    try:
        with flow:
            return function(*args, **kwargs)
    except Exception as error:
        raise _Fails from error


def _kept(result: Any) -> list[Any]:
    return [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(result)]


def _same_type(old: Any, new: Any) -> bool:
    return isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype)


def _agree(old: Any, new: Any) -> bool:
    if not _same_type(old, new):
        return not isinstance(old, Tensor) and not isinstance(new, Tensor) and repr(old) == repr(new)
    if not old.is_floating_point() or not old.numel():
        return torch.equal(old, new)
    size = float(old.nan_to_num(0, 0, 0).abs().median())
    return torch.allclose(old, new, rtol=1e-5, atol=1e-5 * size, equal_nan=True)


def _reached(start: Path, edges: dict[Path, set[Path]]) -> set[Path]:
    found, waiting = set[Path](), [start]
    while waiting:
        new = edges[waiting.pop()] - found
        found |= new
        waiting += new
    return found


def _in_words(item: Any) -> str:
    if isinstance(item, Tensor):
        return f"a tensor of {describe(item)}"
    return repr(item) if isinstance(item, int | float | None) else f"a {type(item).__name__}"


def _tell_apart(module: nn.Module, start: Memory) -> None:
    """Give each place a tensor object of its own, over the same memory. A shift in `[zeros] * 8` would not show."""
    counts = Counter(map(id, start.tensors.values()))
    for path, tensor in start.tensors.items():
        if counts[id(tensor)] > 1 and not isinstance(tensor, nn.Parameter):
            put(module, path, tensor.detach())


class _Observation:
    """What some calls in a row did to a module."""

    def __init__(self, module: nn.Module, start: Memory) -> None:
        self.module, self.start = module, start
        _tell_apart(module, start)
        self.now = Memory(module)
        self.results: list[list[Any]] = []
        self.lines: list[dict[Line, None]] = []
        self.changed: dict[Path, Path] = {}
        """Each place that changed, with the attribute or variable that it is part of."""
        self.reassigned: set[Path] = set()
        self.written: set[Path] = set()
        self.retyped: dict[Path, Any] = {}
        """The places that did not always hold a tensor of one type, each with the first other thing that it held."""
        self.unsettled: dict[Path, bool] = {}
        """The places that the last round of calls still changed, each with whether only a tensor's values did."""
        self.sources: dict[Path, set[Path]] = defaultdict(set)
        """For a place or the results, the places of earlier calls and the inputs that it was computed from."""
        self._by_storage = defaultdict(list)
        for tensor in start.tensors.values():
            self._by_storage[storage_of(tensor)].append(tensor)

    def flow(self) -> Flow:
        def keep(storage: Hashable) -> None:
            for tensor in self._by_storage.get(storage, ()):
                self.start.keep_values(tensor)

        return Flow(keep)

    def observe(self, call: Call, is_last_round: bool) -> None:
        before, flow = self.now, self.flow()
        held = {path: tensor for path, tensor in before.tensors.items() if path in self.changed}
        values = {path: tensor.clone() for path, tensor in held.items()} if is_last_round else {}
        flow.label(call[1], _INPUT)
        for path, tensor in held.items():
            flow.label(tensor, path)
        with lines_run() as lines:
            result = _called(call, flow)
        self.lines.append(lines)
        self.results.append(_kept((result, call[1])))
        self.sources[_RESULT] |= flow.labels((result, call[1])) | flow.in_python

        self.now = now = Memory(self.module)
        reassigned = now.changes_since(before)
        written = [path for path, tensor in now.tensors.items() if storage_of(tensor) in flow.written]
        self.reassigned.update(reassigned)
        self.written.update(path for path, tensor in before.tensors.items() if storage_of(tensor) in flow.written)
        for path in (*reassigned, *written):
            new = now.places.get(path)
            self.changed.setdefault(path, (now if path in now.places else before).variable(path))
            self.sources[path] |= flow.labels(new) if isinstance(new, Tensor) else set()
            if not _same_type(self.start.places.get(path), new):
                self.retyped.setdefault(path, new)
            if is_last_round and not (path in values and _agree(values[path], new)):
                self.unsettled[path] = path in values and _same_type(values[path], new)

    def states(self) -> list[State]:
        """A tensor that is assigned and never read is no state, unless it is a buffer, all of whose changes are."""
        read, groups = _reached(_RESULT, self.sources), defaultdict(list)
        for path in self.changed:
            if path not in self.retyped and (path in read or path in self.written or is_registered(path)):
                groups[path if path in self.reassigned else id(self.start.places[path])].append(path)
        return [
            State(paths, paths[0] in self.reassigned, self.name(variable), self.line(variable))
            for paths in groups.values()
            for variable in [self.changed[paths[0]]]
        ]

    def carried(self, others: Iterable[Path]) -> list[Path]:
        """Those of the places through which one call visibly reaches a later one."""
        read = _reached(_RESULT, self.sources)

        def is_carried(path: Path) -> bool:
            if path in read:
                return path in self.unsettled or _INPUT in _reached(path, self.sources)
            return path in self.unsettled and not self.unsettled[path] and self.is_read(path)

        return list(filter(is_carried, others))

    def is_read(self, path: Path) -> bool:
        return any(is_read(lines, self.changed[path][-1]) for lines in self.lines[1:])

    def line(self, variable: Path) -> str:
        return line_of({line: None for lines in reversed(self.lines) for line in lines}, variable[-1])

    def name(self, variable: Path) -> str:
        if any(isinstance(self.start.places.get(variable[:end]), FunctionType | type) for end in range(len(variable))):
            return str(variable[-1])
        return ".".join(["self", *(str(key) for key in variable if key not in REGISTRIES)])

    def refusal(self, paths: Sequence[Path]) -> ExportError:
        causes, variables = [], list(dict.fromkeys(self.changed[path] for path in paths))
        for variable in variables[:_MOST_NAMED]:
            old, new = self.start.places.get(variable), self.retyped.get(variable)
            is_told = variable in self.retyped and variable in self.start.places and variable in self.now.places
            how = f" from {_in_words(old)} to {_in_words(new)}" if is_told else ""
            causes.append(
                f"forward() changes {self.name(variable)}{how}, and a later call reads it.{self.line(variable)}"
            )
        is_settled = all(self.changed[path] not in variables for path in self.unsettled)
        return ExportError(
            "\n".join([*causes, *[_ONCE] * is_settled, fix_for(self.line(variables[0]) if variables else "")])
        )

    def is_repeated_by_a_file(self, calls: Sequence[Call], states: Sequence[State]) -> bool:
        """Whether the calls give the same results if each finds nothing but copies of the state."""
        self.start.restore()
        for call, expected in zip(calls, self.results):
            values = [value_at(self.module, state.paths[0]) for state in states]
            if not all(isinstance(value, Tensor) for value in values):
                return False
            values = [value.detach().clone() for value in values]
            self.start.restore()
            for state, value in zip(states, values):
                for path in state.paths:
                    put(self.module, path, value)
            try:
                actual = _kept((_called(call, self.flow()), call[1]))
            except _Fails:
                return False
            if len(actual) != len(expected) or not all(map(_agree, expected, actual)):
                return False
        return True


def _rounds(calls: Sequence[Call], count: int, vary: bool) -> list[Call]:
    """New arguments for each call, since a call may change or keep them."""
    return [
        (function, varied(examples, turn if vary else None)) for turn in range(count) for function, examples in calls
    ]


def _find(module: nn.Module, start: Memory, calls: Sequence[Call], count: int, vary: bool) -> list[State]:
    seen = _Observation(module, start)
    torch.default_generator.manual_seed(0)
    for number, call in enumerate(_rounds(calls, count, vary)):
        if number == len(calls) and not seen.changed:
            return []
        seen.observe(call, is_last_round=number >= (count - 1) * len(calls))
    if count == _ROUNDS and seen.written and seen.reassigned:
        # A tensor under two names may be handed on through each place before a write to it shows.
        start.restore()
        with suppress(_Fails):
            return _find(module, start, calls, count + min(len(seen.reassigned), _MOST_MORE_ROUNDS), vary)
    states = seen.states()
    stateful = {path for state in states for path in state.paths}
    others = [path for path in seen.changed if path not in stateful]
    if carried := seen.carried(others):
        raise seen.refusal(carried)
    torch.default_generator.manual_seed(0)
    if seen.is_repeated_by_a_file(_rounds(calls, count, vary), states):
        return states
    if suspects := list(filter(seen.is_read, others)) or (not seen.written and others):
        raise seen.refusal(suspects)
    written = [state for state in states if seen.written.intersection(state.paths)]
    if not written:
        raise seen.refusal(list(seen.changed))
    raise ExportError(
        f"forward() writes in place to {', '.join(state.name for state in written)}, and so to another tensor that "
        f"the model keeps, which shares memory with it.{written[0].line}\nGive each its own memory with clone()."
    )


def find_state(module: nn.Module, calls: Sequence[Call]) -> list[State]:
    """The tensors that `calls` carry from one to the next. Raises ExportError if they carry anything else."""
    failure: BaseException | None = None
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for count, vary in _ATTEMPTS:
            try:
                with restored(remembered(module)) as start:
                    return _find(module, start, calls, count, vary)
            except _Fails as error:
                failure = error.__cause__
    assert failure
    raise ExportError(
        f"forward() changes the module, and fails when it is called twice on these arguments to see what it keeps: "
        f"{cause_of(failure)}{user_line(failure)}\nGive arguments that it runs on. {_LIMIT}"
    ) from failure
