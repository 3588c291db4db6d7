"""`tico.Engine`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

from tico.errors import InputError
from tico.generation.engine.opening import cache_tokens_for, open_runner, requests_for
from tico.generation.engine.request import Requests
from tico.generation.engine.scheduler import Scheduler
from tico.generation.engine.worker import Worker
from tico.generation.settings import settings_of
from tico.generation.stream import Generation
from tico.generation.text import Prompt, is_one_prompt
from tico.program.precision import DEFAULT, Precision
from tico.runtime.choice import require_numbers
from tico.runtime.circle_model import CircleModel, open_model
from tico.support.files import PathLike


class Engine:
    """A language model that answers many requests at once. Any number of threads may use it."""

    def __init__(
        self,
        path_or_model: PathLike | CircleModel,
        device: str = "auto",
        max_sequences: int = 32,
        cache_tokens: int | None = None,
        *,
        precision: Precision = DEFAULT,
        fallback: bool = True,
        arch: str | None = None,
        mesh: tuple[int, int] | None = None,
        parallel: str | None = None,
        trace: bool | None = None,
        timeout: float | None = None,
        device_id: int | None = None,
        optimize: bool = True,
    ) -> None:
        """Open a file that was exported for generation. Use the Engine in a `with` block, or close it.

        Args:
            max_sequences: How many requests run at once. More wait their turn.
            cache_tokens: The tokens that the cache holds for all of them. Left out, each gets the file's cache size,
                up to 65,536 in all.
            parallel: Left out, a mesh splits the weights.
            trace: Left out, a card is traced.
            The others are those of `tico.load`.
        """
        model = open_model(path_or_model)
        settings = settings_of(model)
        cache_tokens = cache_tokens_for(model, settings, max_sequences, cache_tokens)
        self._requests = requests_for(model, cache_tokens)
        options: dict[str, Any] = {"precision": precision, "fallback": fallback, "arch": arch, "mesh": mesh}
        options["parallel"] = parallel or ("data" if mesh in (None, (1, 1), [1, 1]) else "tensor")
        options |= {"trace": trace, "timeout": timeout, "device_id": device_id, "optimize": optimize}
        runner = open_runner(model, device, max_sequences, cache_tokens, self._requests.longest, **options)
        self.device = runner.loaded.device
        """The device that it runs on; never `auto`."""
        self._worker = Worker(Scheduler(runner, max_sequences, settings.switch))
        self._close = weakref.finalize(self, self._worker.close)

    def generate(self, prompts: Iterable[Prompt] | Prompt, **options: Any) -> list[Generation]:
        """The finished answers, in the order of the prompts. `options` are those of `tico.generate`, for each alike."""
        if not isinstance(prompts, Iterable):
            raise InputError(f"Expected a list of prompts, got {type(prompts).__name__}.")
        answers = self._started([prompts] if is_one_prompt(prompts) else list(prompts), options)
        try:
            for answer in answers:
                for _ in answer:
                    pass
        finally:
            for answer in answers:
                answer.cancel()
        return answers

    def stream(self, prompt: Prompt, **options: Any) -> Generation:
        """Start one request, and return at once. Iterate over the result for its text, or cancel it."""
        return self._started([prompt], options)[0]

    def stats(self) -> dict[str, int]:
        """The requests and pages of the moment, and the tokens and preemptions so far."""
        scheduler = self._worker.scheduler
        pages = {"pages": scheduler.pages.total, "free_pages": scheduler.pages.free, "page_size": scheduler.pages.size}
        return {"running": len(scheduler.running), "waiting": self._worker.waiting, **pages, **scheduler.counts}

    def report(self) -> dict[str, dict[str, Any]]:
        """As `Session.report`, for each shape that it runs, by names such as `prefill 128` and `decode 32`."""
        runner = self._worker.scheduler.runner
        with runner.loaded.lock:
            entries = runner.entries().items()
            return {name: {"device": self.device, **runner.loaded.prepare(entry).report()} for name, entry in entries}

    def close(self) -> None:
        """Cancel what is running, and let go of the device. Closing twice is harmless."""
        self._close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError("An Engine holds a device, so it cannot be copied or pickled. Pass on its file instead.")

    def _started(self, prompts: list[Any], options: dict[str, Any]) -> list[Generation]:
        require_numbers(self.device, "choose tokens by")
        requests = [self._requests.new(prompt, **options) for prompt in prompts]
        generations = [Generation(request, self) for request in requests]
        self._worker.submit(*requests)
        return generations


def parts_of(engine: Engine) -> tuple[Requests, Worker]:
    """What lies behind an Engine, for the parts of tt-export that build on it."""
    return engine._requests, engine._worker
