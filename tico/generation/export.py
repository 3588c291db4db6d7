"""`tico.convert_for_generation`."""

import inspect
import warnings
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import torch

from tico.errors import InputError, TicoWarning
from tico.export.adapters import merged_base
from tico.export.capture.torch_export import require_values
from tico.export.methods import convert_methods
from tico.generation.limits import cache_size_for
from tico.generation.probing import InFloat32, ordinary_tokens
from tico.generation.settings import TOKENIZER, TOPIC, Settings
from tico.generation.steps import Steps, refusal
from tico.ir import DType
from tico.ir.data import Blob, BytesData, Data
from tico.runtime.circle_model import CircleModel, open_model
from tico.support.arguments import as_tuple
from tico.support.memory import remembered, restored
from tico.support.turns import one_at_a_time

_PREFILL_TOKENS = 64
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


@one_at_a_time
def convert_for_generation(
    model: Any,
    tokenizer: Any,
    cache_size: int | None = None,
    *,
    disable: Collection[str] = (),
    trace_passes: bool = False,
) -> CircleModel:
    """Export a causal language model of transformers, with its tokenizer, for `tico.generate`.

    Args:
        cache_size: The most tokens that a prompt and its answer have together. 1024, or the model's limit if lower.
        disable, trace_passes: As in `tico.convert`.
    """
    model = merged_base(model)
    _require_causal(model)
    _warn_of_other_media(model)
    require_values(model)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"{type(tokenizer).__name__} cannot travel in a file. Pass a tokenizer of transformers that has a "
            "tokenizer.json, as AutoTokenizer.from_pretrained() gives for most models."
        )
    size = cache_size_for(model.config.get_text_config(), cache_size)
    _require_same_logits(model, ordinary_tokens(tokenizer.backend_tokenizer, min(size, 3)))
    steps, ids = Steps(model, size), torch.zeros(1, min(size, _PREFILL_TOKENS), dtype=torch.int64)
    position = torch.zeros(1, dtype=torch.int64)
    examples = {"prefill": (ids, position, position), "decode": (ids[:, :1], position)}
    converted = convert_methods(steps, examples, disable=disable, trace_passes=trace_passes)

    made = open_model(converted)
    zeros: dict[Any, Data] = {}  # so that the file holds the empty cache of one layer only
    made.state = {name: zeros.setdefault((data.shape, data.dtype), data) for name, data in made.state.items()}
    text = tokenizer.backend_tokenizer.to_str().encode()
    made.assets[TOKENIZER] = BytesData(Blob(memoryview(text)), (len(text),), DType.UINT8)
    made.settings[TOPIC] = asdict(_settings(model, tokenizer, size))
    return converted


def _require_causal(model: Any) -> None:
    if isinstance(model, type) or not hasattr(model, "can_generate"):
        raise InputError(f"Expected a model of transformers, got {type(model).__name__}. Use AutoModelForCausalLM.")
    if model.config.is_encoder_decoder or not model.can_generate() or model.main_input_name != "input_ids":
        raise refusal(model, "it is not a causal language model")
    if model.training:
        raise InputError(f"{type(model).__name__} is in training mode. Call .eval() first.")
    if others := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise refusal(model, f"its {min(others)} layers need more than a key-value cache")


def _warn_of_other_media(model: Any) -> None:
    takes = inspect.signature(model.forward).parameters
    if media := [name for name in takes if name.startswith(("pixel_values", "input_features", "input_values"))]:
        message = f"{type(model).__name__} also takes {media[0]}, and its file for generation is text only"
        warnings.warn(f"{message}: it holds the language model, and sees no image or sound.", TicoWarning, stacklevel=4)


def _require_same_logits(model: Any, ids: torch.Tensor) -> None:
    """A model that passes anything but keys and values from token to token would otherwise be silently wrong."""
    with torch.no_grad(), restored(remembered(model)), InFloat32():
        steps = Steps(model, len(ids))
        expected = model(input_ids=ids[None], use_cache=False).logits[0]
        actual = torch.cat([steps.decode(token.view(1, 1), torch.tensor([place])) for place, token in enumerate(ids)])
    if not (actual - expected).norm() <= 1e-3 * expected.norm():
        raise refusal(model, "with a plain key-value cache, its logits are not those of its own forward pass")


def _settings(model: Any, tokenizer: Any, cache_size: int) -> Settings:
    ends = getattr(model.generation_config, "eos_token_id", None)
    ends = tokenizer.eos_token_id if ends is None else ends
    template = tokenizer.chat_template
    return Settings(
        cache_size=cache_size,
        stop_tokens=[] if ends is None else list(as_tuple(ends)),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    )
