"""Hugging Face models, with example inputs that suit them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tico.errors import InputError, TicoError
from tico.loading.adapters import base_of, load_adapted
from tico.loading.quantized.pretrained import from_pretrained
from tico.loading.specs import InputSpec

_TOKENS, _DECODER_TOKENS, _IMAGE_SIDE, _SAMPLES = 128, 32, 224, 16000

Examples = dict[str, torch.Tensor]


def _ids(name: str, config: Any, most: int) -> torch.Tensor:
    # Some models count positions from 2.
    length = min(most, getattr(config, "max_position_embeddings", most + 2) - 2)
    return InputSpec(name, (1, length), torch.int64).example(limit=config.vocab_size)


def _text(model: Any) -> Examples:
    ids = _ids("input_ids", model.config.get_text_config(), _TOKENS)
    mask = torch.ones_like(ids)
    mask[:, ids.shape[1] * 7 // 8 :] = 0  # so that the check after an export sees the mask at work
    return {"input_ids": ids, "attention_mask": mask}


def _image(model: Any) -> Examples:
    config = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", model.config)
    # DINOv2's position table is for 518 pixels, but its processor crops to 224.
    side = _IMAGE_SIDE if config.model_type == "dinov2" else getattr(config, "image_size", _IMAGE_SIDE)
    shape = (1, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    return {"pixel_values": InputSpec("pixel_values", shape, model.dtype).example()}


def _spectrogram(model: Any) -> Examples:
    if not hasattr(model.config, "num_mel_bins"):
        return {}
    shape = (1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": InputSpec("input_features", shape, model.dtype).example()}


def _waveform(model: Any) -> Examples:
    return {"input_values": InputSpec("input_values", (1, _SAMPLES), model.dtype).example()}


_EXAMPLES: dict[str, Callable[[Any], Examples]] = {
    "input_ids": _text,
    "pixel_values": _image,
    "input_features": _spectrogram,
    "input_values": _waveform,
}


def example_inputs(model: Any) -> Examples:
    """Keyword arguments for one forward pass; none for a kind of model that we do not know."""
    examples = _EXAMPLES.get(model.main_input_name, lambda _: {})(model)
    takes = inspect.signature(model.forward).parameters
    has_two_towers = hasattr(model.config, "projection_dim") or hasattr(model, "get_text_features")  # as CLIP has
    if "input_ids" in examples and "pixel_values" in takes and has_two_towers:
        examples |= _image(model)
    if getattr(model.config, "is_encoder_decoder", False) and "decoder_input_ids" in takes:
        examples["decoder_input_ids"] = _ids(
            "decoder_input_ids", getattr(model.config, "decoder", model.config), _DECODER_TOKENS
        )
    return examples


def for_export(model: Any) -> Any:
    """Put the model in eval mode and switch off its key-value cache, an object that no file can return."""
    for part in model.modules():
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False
    return model.eval()


def cannot_load(what: str, error: Exception, advice: str) -> InputError:
    """transformers wraps its sentences, and may name a missing package on a later line or in the error's cause."""
    if isinstance(error, ImportError) or isinstance(error.__cause__, ImportError):
        cause = " ".join(f"{error} {error.__cause__ or ''}".split())
        return InputError(f"Cannot load {what}, since a package is missing: {cause}")
    cause = " ".join(str(error).strip().partition("\n\n")[0].splitlines()[:6])
    return InputError(f"Cannot load {what}: {cause}\n{advice}")


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError('Hugging Face models need transformers. In the checkout, run: pip install ".[hf]"') from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _load_whole(name: str, architecture: str | None = None, **options: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, revision=options.get("revision"))
    kinds = filter(None, (architecture, *(config.architectures or ())))
    known = [getattr(transformers, kind) for kind in kinds if hasattr(transformers, kind)]
    return from_pretrained(known[0] if known else transformers.AutoModel, name, config, **options)


def load_pretrained(name: str, dtype: torch.dtype | None = None) -> tuple[Any, Examples]:
    """The checkpoint's own architecture, in its own dtype by default. Code from the hub is never run.

    An adapter gives its base model, with the adapter merged into it.
    """
    import_transformers()
    options: dict[str, Any] = {"dtype": dtype or "auto", "trust_remote_code": False}
    advice = "Name a model on the hub, or a folder from save_pretrained()."
    try:
        if base := base_of(name):
            advice = f"It is an adapter for {base}, as base_model_name_or_path in its adapter_config.json says."
        for_merging = partial(_load_whole, in_floats=True)
        model = for_export(load_adapted(name, for_merging, options) if base else _load_whole(name, **options))
    except TicoError:
        raise
    except Exception as error:
        raise cannot_load(name, error, advice) from error
    return model, example_inputs(model)
