"""The block manager: which pages are free, who holds the others, and which hold a known prefix."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import count

_Key = tuple[int, tuple[int, ...]]
"""The name of all that comes before a page, and the page's own tokens. It is exact, so two prefixes never collide."""


class Pages:
    """Pages are counted from 1. A full page stays known after its release, until it is taken for something else."""

    def __init__(self, total: int, size: int) -> None:
        self.total, self.size = total, size
        self._free = OrderedDict.fromkeys(range(1, total + 1))
        """The next to be taken comes first."""
        self._holders: dict[int, int] = {}
        self._known: dict[_Key, tuple[int, int]] = {}
        """The page, and the name of the prefix that ends with it. Names are never used again."""
        self._keys: dict[int, _Key] = {}
        self._names = count(1)

    @property
    def free(self) -> int:
        return len(self._free)

    def needed_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def find(self, root: int, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The known pages that `tokens` begin with, each with its name. `root` is 0 or less, and names no tokens."""
        name = root
        for start in range(0, len(tokens) - self.size + 1, self.size):
            if (found := self._known.get((name, tuple(tokens[start : start + self.size])))) is None:
                return
            yield found
            name = found[1]

    def are_free(self, pages: Sequence[int]) -> int:
        return sum(page in self._free for page in pages)

    def hold(self, page: int) -> int:
        self._free.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def take(self) -> int:
        page = next(iter(self._free))
        if page in self._keys:
            del self._known[self._keys.pop(page)]
        return self.hold(page)

    def publish(self, page: int, before: int, tokens: Sequence[int]) -> int:
        """Make a full page known, unless another holds the same. Returns the name of the prefix."""
        key = before, tuple(tokens)
        if key not in self._known:
            self._known[key], self._keys[page] = (page, next(self._names)), key
        return self._known[key][1]

    def release(self, pages: Sequence[int]) -> None:
        """They are taken again in their order, since the cpu reads a run of pages without a copy."""
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._free[page] = None
        for page in reversed(pages):
            if page in self._free and page not in self._keys:
                self._free.move_to_end(page, last=False)

    def forget(self) -> None:
        """The cache has lost its contents."""
        self._known.clear()
        self._keys.clear()
