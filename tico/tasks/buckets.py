"""The few shapes that inputs are padded to. Each shape is lowered and compiled once."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_TILE = 32


class Batch(NamedTuple):
    places: list[int]
    """Of its inputs. There may be fewer than it has rows."""
    rows: int
    length: int


@dataclass(frozen=True)
class Buckets:
    lengths: tuple[int, ...]
    """Ascending. Without any, nothing is padded, and only inputs of one length share a batch."""
    rows: tuple[int, ...]
    """Ascending from 1."""
    most_tokens: int
    """In a batch of more than one row."""
    pads_rows: bool
    """On a chip a small batch costs little less than a larger one. On a CPU every row costs the same."""

    def shapes(self) -> list[tuple[int, int]]:
        return [(rows, length) for length in self.lengths for rows in self._rows_at(length)]

    def batches(self, lengths: Sequence[int]) -> Iterator[Batch]:
        """From the longest inputs down. Rows that would stay empty take shorter inputs."""
        order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
        padded, start = [self._padded(lengths[place]) for place in order], 0
        while start < len(order):
            length = padded[start]
            count = padded[start : start + self.rows[-1]].count(length)
            rows = self._rows_for(count, length)
            places = order[start : start + (rows if self.lengths else min(rows, count))]
            yield Batch(places, rows, length)
            start += len(places)

    def _padded(self, length: int) -> int:
        return self.lengths[bisect_left(self.lengths, length)] if self.lengths else length

    def _rows_at(self, length: int) -> list[int]:
        return [rows for rows in self.rows if rows == 1 or rows * length <= self.most_tokens]

    def _rows_for(self, count: int, length: int) -> int:
        choices = self._rows_at(length)
        holding = next((rows for rows in choices if rows >= count), None)
        if self.pads_rows and holding is not None and 4 * count > holding:
            return holding
        return max(rows for rows in choices if rows <= count)


def for_texts(max_tokens: int, may_pad: bool, on_chip: bool) -> Buckets:
    """A chip gets few shapes, since each compiles kernels. A CPU gets more, since it pays for all padding."""
    powers = [1 << power for power in range(max_tokens.bit_length())]
    if on_chip:
        steps, rows, most_tokens = [step for step in powers if step >= _TILE], [1, 8, 32], 4096
    else:
        steps = sorted({step * quarters // 4 for step in powers if step >= 8 for quarters in (4, 5, 6, 7)})
        steps, rows, most_tokens = [step for step in steps if step % 8 == 0], [1, 2, 4, 8, 16, 32], 1024
    lengths = (*(step for step in steps if step < max_tokens), max_tokens)
    return Buckets(lengths if may_pad else (), tuple(rows), most_tokens, on_chip)


def for_images(on_chip: bool) -> Buckets:
    """Every image has the same size, which counts as a length of 0."""
    return Buckets((0,), (1, 8) if on_chip else (1, 2, 4), 0, on_chip)
