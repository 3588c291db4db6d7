"""Continuous batching. A step decodes one token of every running sequence, and then prefills new ones."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from tico.errors import DeviceError
from tico.generation.engine.pages import Pages
from tico.generation.engine.request import Request
from tico.generation.engine.runner import Row, Runner
from tico.generation.settings import Switch


@dataclass(eq=False)
class _Sequence:
    request: Request
    tokens: list[int]
    length: int
    """What counts as its prompt, for the rotary frequencies."""
    computed: int = 0
    """So many tokens are in the cache."""
    pages: list[int] = field(default_factory=list)
    names: list[int] = field(default_factory=list)
    """Of the empty prefix, and of the prefix that ends with each full page."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def row(self) -> Row:
        return Row(self.tokens[self.computed :], self.computed, self.pages, self.length, self.request.source)


class Scheduler:
    """Requests start in their order. When pages run out, the latest gives up its own, and is computed again later.

    One thread at a time uses it. An error ends the requests that it touched, and is not raised.
    """

    def __init__(self, runner: Runner, max_sequences: int, switch: Switch | None) -> None:
        self.runner, self.pages = runner, Pages(runner.pages, runner.page_size)
        self.waiting: deque[_Sequence] = deque()
        self.running: list[_Sequence] = []
        self.counts = Counter(dict.fromkeys(("prompt_tokens", "shared_tokens", "new_tokens", "preemptions"), 0))
        self.failure: Exception | None = None
        """What the device raised in its last call."""
        self._max_sequences, self._switch = max_sequences, switch
        self._state_changes: int | None = None
        self._is_spoiled = False

    def add(self, request: Request) -> None:
        self.waiting.append(_Sequence(request, list(request.context), len(request.prompt)))
        self.counts["prompt_tokens"] += len(request.prompt)

    def step(self, only: Request | None = None) -> None:
        """With `only`, no other request moves on, and the others give way to it."""
        for sequence in [one for one in (*self.running, *self.waiting) if one.request.is_cancelled]:
            self._end(sequence)
        self._recover(only)
        ready = [one for one in self.running if one.pending == 1 and only in (None, one.request)]
        ready = [one for one in ready if self._has_next_page(one, only)]
        for first in range(0, len(ready), self.runner.most_rows):
            self._decode([one for one in ready[first : first + self.runner.most_rows] if one.pages])
        budget = self.runner.most_tokens
        while budget > 0 and not self._is_spoiled and (started := self._next_to_prefill(only)):
            budget -= self._prefill(started) if started.pending > 1 else 0

    def end_all(self, error: BaseException | None = None) -> None:
        for sequence in [*self.running, *self.waiting]:
            self._end(sequence, error)

    def _recover(self, only: Request | None) -> None:
        """Start again if a call has failed, or if a session's user has run or reset it since the last step."""
        loaded = self.runner.loaded
        if self._is_spoiled or self._state_changes != loaded.state_changes:
            for sequence in self.running[::-1]:
                self._requeue(sequence)
            self.pages.forget()
        if self._is_spoiled:
            with self._computing([one for one in self.waiting if only in (None, one.request)]):
                loaded.reset()
        self._state_changes = loaded.state_changes

    def _has_next_page(self, sequence: _Sequence, only: Request | None) -> bool:
        while sequence.pages and len(sequence.pages) < self.pages.needed_for(len(sequence.tokens)):
            if self.pages.free:
                sequence.pages.append(self.pages.take())
            else:
                self._preempt(only)
        return bool(sequence.pages)

    def _preempt(self, spared: Request | None) -> None:
        self._requeue(next(one for one in reversed(self.running) if one.request is not spared))
        self.counts["preemptions"] += 1

    def _next_to_prefill(self, only: Request | None) -> _Sequence | None:
        for sequence in self.running:
            if sequence.pending > 1 and only in (None, sequence.request):
                return sequence
        first = next((one for one in self.waiting if only in (None, one.request)), None)
        while first is not None and not self._admit(first):
            if only is None:
                return None
            self._preempt(only)
        return first

    def _admit(self, sequence: _Sequence) -> bool:
        pages, root = self.pages, self._root(sequence)
        if len(self.running) >= self._max_sequences:
            return False
        # The last token is always computed, for its logits.
        known = list(pages.find(root, sequence.tokens[:-1]))
        known = known[: len(known) - len(known) % (self.runner.grain // pages.size)]
        shared, new = [page for page, _ in known], pages.needed_for(len(sequence.tokens)) - len(known)
        # A page to spare for each running sequence keeps this one from being preempted at once.
        if new + pages.are_free(shared) + len(self.running) > pages.free:
            return False
        sequence.pages = [*map(pages.hold, shared), *(pages.take() for _ in range(new))]
        sequence.names, sequence.computed = [root, *(name for _, name in known)], len(known) * pages.size
        self.counts["shared_tokens"] += sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _root(self, sequence: _Sequence) -> int:
        """Sequences share pages only if their keys are turned by the same frequencies."""
        if self._switch is None or sequence.length <= self._switch.length:
            return 0
        return -sequence.length if self._switch.grows else -1

    def _prefill(self, sequence: _Sequence) -> int:
        with self._computing([sequence]):
            logits, count = self.runner.prefill(sequence.row)
            self._advance(sequence, count, logits)
            return count
        return 0

    def _decode(self, batch: Sequence[_Sequence]) -> None:
        if batch and not self._is_spoiled:
            with self._computing(batch):
                for sequence, logits in zip(batch, self.runner.decode([one.row for one in batch])):
                    self._advance(sequence, 1, logits)

    @contextmanager
    def _computing(self, touched: Sequence[_Sequence]) -> Iterator[None]:
        self._is_spoiled = False
        try:
            yield
        except BaseException as error:
            self._is_spoiled = True
            if not isinstance(error, Exception):
                raise
            self.failure = error
            for sequence in touched:
                self._end(sequence, error)
        else:
            self.failure, self._state_changes = None, self.runner.loaded.state_changes

    def _advance(self, sequence: _Sequence, count: int, logits: Tensor) -> None:
        if not logits.max().isfinite():
            self._is_spoiled = True  # a NaN in a page would reach its next holder through the mask
            advice = "Try a higher precision, or export in float32."
            return self._end(sequence, DeviceError(f"The model's logits are not finite. {advice}"))
        sequence.computed += count
        size, names = self.pages.size, sequence.names
        is_shared = sequence.request.source is None  # behind an encoder, every page depends on the whole source
        for place in range(len(names) - 1, sequence.computed // size if is_shared else 0):
            names.append(self.pages.publish(sequence.pages[place], names[-1], sequence.tokens[place * size :][:size]))
        if not sequence.pending:
            self._extend(sequence, logits)

    def _extend(self, sequence: _Sequence, logits: Tensor) -> None:
        try:
            sequence.tokens.append(sequence.request.choose(logits))
        except Exception as error:
            return self._end(sequence, error)
        self.counts["new_tokens"] += 1
        if sequence.request.stop_reason:
            self._end(sequence)
        elif self._switch and self._switch.refills and sequence.length <= self._switch.length < len(sequence.tokens):
            sequence.length = len(sequence.tokens)
            self._requeue(sequence)

    def _release(self, sequence: _Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.pages.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def _requeue(self, sequence: _Sequence) -> None:
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _end(self, sequence: _Sequence, error: BaseException | None = None) -> None:
        self._release(sequence)
        sequence.request.end(error)
