"""Tracing only a few of a language model's layers, which then count for those that are like them.

Two layers are alike if they make the same calls on the same shapes, and have the same window. Of each kind the first
stays, as it does the work that all share, and so does the second, which counts for the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tico.export.capture.patches.experts import whole_experts
from tico.generation.capture.steps import Step
from tico.planning.weightless import Weightless


class _Calls(TorchDispatchMode):
    """Notes what each layer does."""

    def __init__(self) -> None:
        super().__init__()
        self.of: dict[nn.Module, list[Hashable]] = defaultdict(list)
        self.results: dict[nn.Module, int] = {}
        """For a layer that only changes its first argument, the length of the tuple that it returns, or else 0."""
        self._current: list[Hashable] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._current.append((func, *((x.shape, x.dtype) for x in tree_leaves(args) if isinstance(x, Tensor))))
        return func(*args, **kwargs or {})

    def enter(self, layer: nn.Module, _: Any) -> None:
        self._current = self.of[layer]

    def leave(self, layer: nn.Module, args: Any, result: Any) -> None:
        self._current = []
        first, *others = result if isinstance(result, tuple) else [result]
        is_alike = args and all(isinstance(x, Tensor) for x in (first, args[0])) and first.shape == args[0].shape
        if is_alike and all(x is None for x in others):
            self.results[layer] = len(result) if isinstance(result, tuple) else 0


def step_of(model: Any, mode: Weightless, *more: TorchDispatchMode) -> Step:
    """Making a Step runs the model once."""
    with ExitStack() as modes:
        for one in (whole_experts(), mode, *more):
            modes.enter_context(one)
        return Step(model)


def _layers_of(model: Any) -> dict[str, nn.Module]:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    layers: dict[str, nn.Module] = {}
    for path, part in model.named_modules():
        is_inner = any(path.startswith(f"{outer}.") for outer in layers)
        if isinstance(part, nn.ModuleList) and len(part) == depth and not is_inner:
            layers |= {f"{path}.{place}": layer for place, layer in enumerate(part)}
    return layers


def _settings_of(layer: nn.Module, step: Step) -> Hashable:
    parts = dict.fromkeys(layer.modules())
    switches = (item for part in parts for item in vars(part).items() if isinstance(item[1], bool | str))
    return *switches, *((attention.window, attention.chunk) for attention in step.layers if attention.module in parts)


def _skip(results: int, x: Tensor, *_: Any, **__: Any) -> Any:
    return (x, *[None] * (results - 1)) if results else x


@contextmanager
def without_repeats(model: Any, mode: Weightless) -> Iterator[dict[str, int]]:
    """In the block, the other layers pass their input on. Yields how many each that stays counts for, by its path."""
    layers, calls = _layers_of(model), _Calls()
    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(calls.enter))
            hooks.enter_context(layer.register_forward_hook(calls.leave))
        step = step_of(model, mode, calls)
    kinds = defaultdict(list)
    for path, layer in layers.items():
        if layer in calls.results and len(set(layers.values())) == len(layers):  # shared layers all stay
            kinds[tuple(calls.of[layer]), _settings_of(layer, step)].append(path)
    with ExitStack() as patches:
        for layer in (layers[path] for paths in kinds.values() for path in paths[2:]):
            patches.enter_context(patch.object(layer, "forward", partial(_skip, calls.results[layer])))
        yield {paths[1]: len(paths) - 1 for paths in kinds.values() if len(paths) > 2}
