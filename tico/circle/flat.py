"""Reading a flatbuffer that may be hostile. The generated bindings check nothing, and are slow to import and use."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from struct import Struct, calcsize, unpack_from
from typing import Any, NamedTuple

from tico.circle.limits import LIMITS, within
from tico.ir import GraphError
from tico_schema.layout import ENUMS, TABLES

Table = dict[str, Any]
"""Fields by the schema's names. A missing one is its default, an empty string or vector, or None for a table."""

_FORMATS = {"bool": "?", "byte": "b", "ubyte": "B", "int": "i", "uint": "I", "ulong": "Q", "float": "f"}
_FORMATS |= {name: _FORMATS[kind] for name, (kind, _) in ENUMS.items() if kind != "union"}
_UNSIGNED, _SIGNED = Struct("<I").unpack_from, Struct("<i").unpack_from
_FREE_BYTES = 1 << 16
_TABLE_BYTES = 96  # what a table counts as: more than its offset alone pays for, and less than the smallest table does


class _Plan(NamedTuple):
    """How to read the tables that share a vtable."""

    fields: Struct
    names: list[str]
    pointers: list[tuple[str, int, Callable[[int], Any]]]
    defaults: Table


class Tables:
    """A vector of tables. Each is read when asked for, so that the length can be held to a limit first."""

    def __init__(self, flat: "Flat", kind: str, place: int) -> None:
        self._flat, self._kind, self._start = flat, kind, place + 4
        self._count = flat.length(place, 4)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Table]:
        table, kind, start = self._flat.table, self._kind, self._start
        self._flat.spend(_TABLE_BYTES * self._count)
        for index, offset in enumerate(self._flat.numbers("I", start - 4)):
            yield table(start + 4 * index + offset, kind)

    def __getitem__(self, index: int) -> Table:
        assert 0 <= index < self._count
        place = self._start + 4 * index
        return self._flat.table(place + _UNSIGNED(self._flat.content, place)[0], self._kind)


class Bytes(NamedTuple):
    """Where the bytes of a vector lie."""

    start: int = 0
    size: int = 0


_UNREAD = {"[ubyte]": 1, "[float]": 4, "[long]": 8}
"""The vectors that may be long, with the size of an item. A table has only their place."""
_ABSENT = {"string": "", **dict.fromkeys(_UNREAD, Bytes())}


@cache
def defaults_of(kind: str) -> Table:
    """The table with every field left out."""
    return {
        name: {"bool": bool, "float": float}.get(held, int)(default)
        if held in _FORMATS
        else _ABSENT.get(held, () if held[0] == "[" else None)
        for name, held, default in filter(None, TABLES[kind])
    }


@lru_cache(64)
def _vector(count: int, code: str) -> Callable[..., tuple[Any, ...]]:
    return Struct(f"<{count}{code}").unpack_from


class Flat:
    """Raises GraphError for an offset or a length that leaves `content`."""

    def __init__(self, content: memoryview) -> None:
        self.content, self._size = content, content.nbytes
        self._plans: dict[tuple[int, str], _Plan] = {}
        self._read = 0
        self._allowed = _FREE_BYTES + LIMITS["sharing"].most * self._size

    def root(self) -> Table:
        if self._size < 8:
            raise self._outside("header", 0)
        return self.table(_UNSIGNED(self.content, 0)[0], "Model")

    def _outside(self, what: str, place: int) -> GraphError:
        return GraphError(
            f"it is cut short or has a wrong offset: a {what} at byte {place} of {self._size} does not fit"
        )

    def spend(self, count: int) -> None:
        """Count bytes that are read against a limit. Many offsets to the same bytes could make a small file vast."""
        self._read += count
        if self._read > self._allowed:
            within("sharing", self._read // self._size + 1)

    def length(self, place: int, itemsize: int) -> int:
        """The length of the vector at `place`."""
        if place + 4 > self._size:
            raise self._outside("vector", place)
        (count,) = _UNSIGNED(self.content, place)
        if place + 4 + count * itemsize > self._size:
            raise self._outside(f"vector of {count} items", place)
        return count

    def numbers(self, code: str, place: int) -> tuple[Any, ...]:
        """A vector of four-byte items."""
        count = self.length(place, 4)
        self.spend(4 * count)
        return _vector(count, code)(self.content, place + 4)

    def _string(self, place: int) -> str:
        count = self.length(place, 1)
        end = place + 4 + count
        if end == self._size or self.content[end]:
            raise self._outside("string", place)
        self.spend(count)
        return str(self.content[place + 4 : end], "utf-8", "replace")

    def _follower(self, kind: str) -> Callable[[int], Any]:
        """The function that reads a field which is an offset."""
        item = kind.strip("[]")
        if kind == "string":
            return self._string
        if kind == "union":  # its type is another field, so only its place is known here
            return int
        if itemsize := _UNREAD.get(kind):
            return lambda place: Bytes(place + 4, itemsize * self.length(place, itemsize))
        if kind in TABLES:
            return partial(self.table, kind=kind)
        return partial(Tables, self, item) if item in TABLES else partial(self.numbers, _FORMATS[item])

    def _plan(self, vtable: int, kind: str) -> _Plan:
        size = unpack_from("<H", self.content, vtable)[0] if 0 <= vtable <= self._size - 4 else 0
        if size < 4 or size % 2 or vtable + size > self._size:
            raise self._outside(f"{kind}'s list of fields", vtable)
        offsets = unpack_from(f"<{min(size // 2 - 2, len(TABLES[kind]))}H", self.content, vtable + 4)
        present = sorted((offset, *field[:2]) for offset, field in zip(offsets, TABLES[kind]) if offset and field)
        layout, end = "<4x", 4
        for offset, name, held in present:
            if offset < end:
                raise GraphError(f"the {name} of a {kind} overlaps another field")
            code = _FORMATS.get(held, "I")
            layout, end = f"{layout}{offset - end}x{code}", offset + calcsize("<" + code)
        pointers = [(name, offset, self._follower(held)) for offset, name, held in present if held not in _FORMATS]
        return _Plan(Struct(layout), [name for _, name, _ in present], pointers, defaults_of(kind))

    def table(self, place: int, kind: str) -> Table:
        if place + 4 > self._size:
            raise self._outside(kind, place)
        key = place - _SIGNED(self.content, place)[0], kind
        fields, names, pointers, defaults = self._plans.get(key) or self._plans.setdefault(key, self._plan(*key))
        if place + fields.size > self._size:
            raise self._outside(kind, place)
        table = defaults.copy()
        table.update(zip(names, fields.unpack_from(self.content, place)))
        for name, offset, follow in pointers:
            table[name] = follow(place + offset + table[name])
        return table
