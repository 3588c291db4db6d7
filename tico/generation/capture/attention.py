"""Standing in for a model's attention, which transformers lets us replace, and learning what each layer needs."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from tico.errors import ExportError
from tico.support.user_code import cause_of

_NAME, _PROBE_NAME = "tt_export_paged", "tt_export_probe"
_CACHE_ARGUMENTS = ("cache", "past_key_values")


def refusal(model: Any, reason: str) -> ExportError:
    return ExportError(
        f"{type(model).__name__} cannot be exported for generation: {reason}. "
        "A single forward pass may still export: leave out --task, or use tico.convert()."
    )


@dataclass
class Layer:
    """One call of attention."""

    module: nn.Module
    key: Tensor
    value: Tensor
    """These two are one token's, and give the caches' shapes."""
    window: int = 0
    chunk: int = 0


@contextmanager
def attending(model: Any, attend: Any, name: str = _NAME) -> Iterator[None]:
    """Make `attend` the model's attention for a while. transformers builds no mask for a name that has none."""
    from transformers import AttentionInterface

    before = model.config._attn_implementation
    AttentionInterface.register(name, attend)
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = before
        AttentionInterface.register(name, None)


def probe(model: Any, forward: Callable[[], object]) -> list[Layer]:
    """`forward` runs the model on one token. Each mask is a number, by which a layer shows which one it gets."""
    from transformers import AttentionMaskInterface

    layers: list[Layer] = []
    reaches: dict[float, Callable[[], dict[str, int]]] = {}

    def make_mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> Tensor:
        # It is judged when a layer takes it. Qwen2-MoE makes one for a window of 0, which none does.
        reaches[code := -1.0 - len(reaches)] = cache(partial(_reach_of, model, mask_function, local_size))
        return torch.full((1, 1, 1, 1), code, device="cpu")

    def note(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any) -> Any:
        if options.get("position_bias") is not None:
            raise refusal(model, "its attention has a position bias")
        code = None if attention_mask is None or attention_mask.numel() != 1 else attention_mask.item()
        if attention_mask is not None and code not in reaches:
            raise refusal(model, "its attention has a mask of its own")
        layers.append(Layer(module, k, v, **reaches[code]() if code else {}))
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None

    AttentionMaskInterface.register(_PROBE_NAME, make_mask)
    with attending(model, note, _PROBE_NAME), torch.no_grad():
        forward()
    if not layers:
        raise refusal(model, "its attention does not go through transformers' AttentionInterface")
    return layers


def _reach_of(model: Any, sees: Callable[..., Tensor], size: int | None) -> dict[str, int]:
    """Whether a mask function is causal, a sliding window or chunks, by trying it on both sides of their edges."""
    run, zero = size or 4096, torch.tensor(0, device="cpu")
    places = torch.tensor([max(run * n + step, 0) for n in range(4) for step in (-2, -1, 0, 1, 2)], device="cpu")
    query, key = places[:, None], places[None]
    try:
        seen = sees(zero, zero, query, key)
    except (IndexError, RuntimeError) as error:
        raise refusal(model, f"its mask depends on more than positions ({cause_of(error)})") from error
    known = [({}, key >= 0), ({"window": run}, key > query - run), ({"chunk": run}, key // run == query // run)]
    for reach, within in known:
        if torch.equal(seen, within & (key <= query)):
            return reach
    raise refusal(model, "its mask is neither causal, nor a sliding window, nor in chunks")


class _Lengths:
    """A cache of transformers that keeps nothing, and knows how many tokens came before."""

    def __init__(self, before: Tensor) -> None:
        self._before = before

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._before

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


@contextmanager
def counting_from(layers: Sequence[Layer], positions: Tensor) -> Iterator[None]:
    """Give the true positions to layers that count their tokens from the cache's length, as Llama 4's do."""
    with ExitStack() as hooks:
        for module in {layer.module for layer in layers}:
            forward = inspect.unwrap(module.forward)
            if "get_seq_length" in getattr(getattr(forward, "__code__", None), "co_names", ()):
                lengths = _Lengths(positions - torch.arange(positions.shape[0]))
                given = {name: lengths for name in _CACHE_ARGUMENTS if name in inspect.signature(forward).parameters}
                hooks.enter_context(module.register_forward_pre_hook(partial(_with, given), with_kwargs=True))
        yield


def _with(given: dict[str, Any], _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | given
