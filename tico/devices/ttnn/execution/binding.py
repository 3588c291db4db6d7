"""Steps as rows of a table, and the loop over them.

On real ttnn a call takes some 20 µs and leaves the processor's cache cold. A closure for each step, scattered over
the heap, adds a tenth to that; so a usual call or a release is one flat tuple, and the loop makes the call itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tico.program.steps import DeviceTensor, Tensor, tensors_in

Slots = list[Any]


_RELEASE, _ACTION, _GATHER = -1, -2, -3


class Row(NamedTuple):
    """An Action. `kind` is the number of tensors that the arguments start with, or one of the constants above."""

    kind: int
    function: Any
    first: Any = None
    second: Any = None
    rest: tuple[Any, ...] = ()
    options: Any = None
    keywords: tuple[tuple[str, int], ...] = ()
    target: Any = None

    def __call__(self, slots: Slots) -> None:
        run_rows((self,), slots)


Action = Callable[[Slots], None] | Row


def rows_of(actions: Iterable[Action]) -> list[tuple[Any, ...]]:
    return [tuple(action if isinstance(action, Row) else Row(_ACTION, action)) for action in actions]


def run_rows(rows: Iterable[tuple[Any, ...]], slots: Slots) -> None:
    for kind, function, first, second, rest, options, keywords, target in rows:
        if kind == _RELEASE:
            if function is not None and slots[target] is not None:
                function(slots[target])
            slots[target] = None
            continue
        if kind == _ACTION:
            function(slots)
            continue
        if keywords:
            options = options.copy()
            for keyword, place in keywords:
                options[keyword] = slots[place]
        if kind == 2:
            result = function(slots[first], slots[second], *rest, **options)
        elif kind == 1:
            result = function(slots[first], *rest, **options)
        elif kind == 0:
            result = function(*rest, **options)
        else:
            result = function(*first(slots), **options)
        if type(target) is int:
            slots[target] = result
        else:
            for place, part in zip(target, result):
                slots[place] = part
        result = part = None  # or a later release would not free them


def release_row(deallocate: Callable[[Any], None] | None, place: int) -> Row:
    return Row(_RELEASE, deallocate, target=place)


class CallRows:
    """Makes the rows of one Program's calls, with each DeviceTensor taken from its slot."""

    def __init__(self, slot: Mapping[Tensor, int]) -> None:
        self._slot = slot
        self._shared: dict[tuple[Any, ...], dict[str, Any]] = {}

    def row(self, function: Any, args: list[Any], kwargs: dict[str, Any], results: Iterable[Tensor]) -> Row:
        slot = self._slot
        keywords = tuple((keyword, slot[item]) for keyword, item in kwargs.items() if tensors_in(item))
        fixed = {keyword: None if tensors_in(item) else item for keyword, item in kwargs.items()}
        options = self._shared.setdefault(tuple((keyword, id(item)) for keyword, item in fixed.items()), fixed)
        targets = tuple(slot[result] for result in results)
        row = Row(0, function, options=options, keywords=keywords, target=targets if targets[1:] else targets[0])
        places = [slot[tensor] for tensor in tensors_in(args)]
        if len(places) > 2 or not all(isinstance(item, DeviceTensor) for item in args[: len(places)]):
            return row._replace(kind=_GATHER, first=self._gatherer(args))
        first, second, *_ = *places, None, None
        return row._replace(kind=len(places), first=first, second=second, rest=tuple(args[len(places) :]))

    def _gatherer(self, args: list[Any]) -> Callable[[Slots], list[Any]]:
        slot = self._slot
        single = [(index, slot[item]) for index, item in enumerate(args) if isinstance(item, DeviceTensor)]
        lists = [
            (index, [slot[tensor] for tensor in item])
            for index, item in enumerate(args)
            if tensors_in(item) and not isinstance(item, DeviceTensor)
        ]

        def gather(slots: Slots) -> list[Any]:
            given = args.copy()
            for index, place in single:
                given[index] = slots[place]
            for index, places in lists:
                given[index] = [slots[place] for place in places]
            return given

        return gather
