"""`from_pretrained` for a checkpoint that may be quantised.

transformers loads it as a float model, with a placeholder for each quantised weight, so it renames and ties as usual.
Each parameter that then is a placeholder is replaced by the stored codes.
"""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from tico.errors import InputError, TicoWarning
from tico.export.quantized.weights import QuantizedWeight, store_weight
from tico.ir.data import storage_key
from tico.loading.checkpoint_files import read_checkpoint
from tico.loading.quantized.layouts import LAYOUTS, Parts, Unreadable

_PLACE = ("subfolder", "revision")
_OF_ACTIVATIONS = ("input_", "output_", "activation_scale", "k_scale", "v_scale", "q_scale", "kv_scale")
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, RuntimeError, ZeroDivisionError)


def _is_of_activations(key: str) -> bool:
    return key.rpartition(".")[2].startswith(_OF_ACTIVATIONS)


def _tensors(name: str, options: dict[str, Any]) -> Parts:
    if not os.path.isdir(name):
        from huggingface_hub import snapshot_download

        name = snapshot_download(name, revision=options.get("revision"), allow_patterns=["*.json", "*.safetensors"])
    return dict(read_checkpoint(os.path.join(name, options.get("subfolder", ""))).content)


def _split(name: str, tensors: Parts, settings: dict[str, Any]) -> tuple[dict[str, QuantizedWeight], Parts]:
    """The quantised weights, and the other tensors that the float model has."""
    layout, weights, others = LAYOUTS[settings["quant_method"]], {}, Parts()
    layers: dict[str, Parts] = defaultdict(dict)
    for key, tensor in tensors.items():
        path, _, part = key.rpartition(".")
        layers[path][part] = tensor
    for path, parts in layers.items():
        if not parts.keys().isdisjoint(layout.marks):
            try:
                weights[f"{path}.weight"] = layout.read(parts, settings)
            except (Unreadable, *_MALFORMED) as error:
                cause = error if isinstance(error, Unreadable) else f"its tensors do not fit together ({error!r})"
                raise _refusal(name, f"in {path}, {cause}") from error
        others |= {f"{path}.{part}".lstrip("."): tensor for part, tensor in parts.items()}
    # A cast would take fp8 codes for the weight itself.
    raw = [
        key for key, x in others.items() if x.is_floating_point() and x.itemsize == 1 and not _is_of_activations(key)
    ]
    if raw or not weights:
        raise _refusal(name, f"the scales of {raw[0]} are not where we expect" if raw else "no layer has codes")
    return weights, others


def _refusal(name: str, why: str) -> InputError:
    return InputError(
        f"Cannot read the quantised checkpoint {name}: {why}. Export the float model instead, with --quantize."
    )


def _load(
    kind: Any, weights: dict[str, QuantizedWeight], others: Parts, in_floats: Collection[str], **options: Any
) -> tuple[Any, dict[str, Any], set[str]]:
    """The model, what transformers says of its keys, and the weights that did not become one layer's parameter."""
    dtype = options["dtype"]
    state = {
        key: weight.dequantize().to(dtype)
        if key in in_floats
        else torch.full((), math.nan, dtype=dtype).expand(weight.size)
        for key, weight in weights.items()
    }
    keys = {storage_key(tensor)[0]: key for key, tensor in state.items() if key not in in_floats}
    model, found = kind.from_pretrained(None, state_dict=others | state, output_loading_info=True, **options)
    placed = set()
    for module in list(model.modules()):
        weight: Tensor | None = (
            module._parameters.get("weight") if isinstance(module, nn.Linear | nn.Embedding) else None
        )
        key = keys.get(storage_key(weight)[0]) if weight is not None else None
        if weight is not None and key is not None and weight.shape == weights[key].size:
            store_weight(module, "weight", weights[key], dtype)
            placed.add(key)
    unused = {key for key in keys.values() if key in found["unexpected_keys"]}  # as a head that a task leaves out is
    return model, found, set(keys.values()) - placed - unused


def _has_placeholder(model: nn.Module) -> bool:
    return any(x.numel() and x[(0,) * x.ndim].isnan() for x in model.parameters())


def _load_quantized(kind: Any, name: str, config: Any, in_floats: bool, options: dict[str, Any]) -> tuple[Any, Any]:
    import transformers

    settings = dict(vars(config).pop("quantization_config"))
    weights, others = _split(name, _tensors(name, options), settings)
    dtype = options.get("dtype", "auto")
    if dtype == "auto":
        dtype = config.dtype or next(x.dtype for x in others.values() if x.is_floating_point() and x.itemsize > 1)
    kind = kind._model_mapping[type(config)] if hasattr(kind, "_model_mapping") else kind
    model, found, left = _load(kind, weights, others, weights if in_floats else (), config=config, dtype=dtype)
    if left and any(type(module).__name__ == "Conv1D" for module in model.modules()):
        raise _refusal(name, "its layers are Conv1D, whose weights each library orders in its own way")
    if left:
        model, found, _ = _load(kind, weights, others, left, config=config, dtype=dtype)
        warnings.warn(
            f"transformers joins or reshapes {len(left)} quantised weights of {name}, such as {min(left)}, so the file "
            "holds those as floats. --quantize makes them small again, at the cost of a second rounding.",
            TicoWarning,
            stacklevel=2,
        )
    lost = [
        key for key in found["unexpected_keys"] if "scale" in key.rpartition(".")[2] and not _is_of_activations(key)
    ]
    if lost or _has_placeholder(model):
        raise _refusal(name, f"{type(model).__name__} has no place for {min(lost) if lost else 'one of its weights'}")
    if LAYOUTS[settings["quant_method"]].rounds_activations(settings):
        message = f"{name} was made to run with quantised activations. The file has its weights"
        warnings.warn(f"{message}, and leaves the activations as floats.", TicoWarning, stacklevel=2)
    with suppress(OSError):
        place = {key: options[key] for key in _PLACE if key in options}
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, **place)
    return model, found


def from_pretrained(kind: Any, name: str, config: Any, *, in_floats: bool = False, **options: Any) -> Any:
    """As `kind.from_pretrained(name, **options)`. With `in_floats`, quantised weights become ordinary parameters."""
    settings = getattr(config, "quantization_config", None)
    if not isinstance(settings, dict) or settings.get("quant_method") not in LAYOUTS:
        return kind.from_pretrained(name, **options)
    model, found = _load_quantized(kind, name, deepcopy(config), in_floats, options)
    if options.get("output_loading_info"):
        return model, found
    if found["missing_keys"]:
        raise _refusal(name, f"it lacks {min(found['missing_keys'])}")
    return model
