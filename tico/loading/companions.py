"""What a tokenizer or a processor gives beside a Hugging Face model's main input, such as `token_type_ids`."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tico.errors import TicoWarning

_OTHER_MEDIA = ("pixel_values", "input_features", "input_values")


def _last_part(shape: list[int], share: int) -> Tensor:
    """1 in the last of `share` parts of each row, and 0 before it."""
    return (torch.arange(shape[-1]) >= shape[-1] * (share - 1) // share).long().expand(shape).clone()


def _segments(shape: list[int], config: Any) -> Tensor:
    return _last_part(shape, 2) * (getattr(config, "type_vocab_size", 0) > 1)


def _mask(shape: list[int], config: Any) -> Tensor:
    return 1 - _last_part(shape, 8) * (shape[-1] > 1)


def _boxes(shape: list[int], config: Any) -> Tensor:
    """Corners in order, so that no width or height is negative."""
    return torch.randint(100, (*shape, 4), generator=torch.Generator().manual_seed(0)).sort().values


class _Companion(NamedTuple):
    leaders: dict[str, tuple[int, ...]]
    """The inputs that it may describe, each with the axes that it shares."""
    fill: int
    """What a model usually assumes without it."""
    example: Callable[[list[int], Any], Tensor]
    """It differs from the fill, so that the check after an export sees the input at work."""


_COMPANIONS = {
    "attention_mask": _Companion({"input_ids": (0, 1), "input_values": (0, 1)}, 1, _mask),
    "token_type_ids": _Companion({"input_ids": (0, 1)}, 0, _segments),
    "bbox": _Companion({"input_ids": (0, 1)}, 0, _boxes),
    "pixel_mask": _Companion({"pixel_values": (0, 2, 3)}, 1, _mask),
}


def leader_of(name: str, tensors: Mapping[str, Tensor]) -> tuple[str, tuple[int, ...]] | None:
    """The input among `tensors` that `name` describes, and the axes of it that `name` has."""
    leaders = _COMPANIONS[name].leaders.items() if name in _COMPANIONS else ()
    return next(((key, axes) for key, axes in leaders if key in tensors and tensors[key].ndim > axes[-1]), None)


def _offered(name: str, model: Any) -> list[str]:
    """The inputs that preprocessing gives. The model is asked too, since a folder may hold nothing else."""
    import transformers

    takes = inspect.signature(model.forward).parameters
    offered = [key for key in ("bbox", "pixel_mask", *_OTHER_MEDIA) if key in takes]
    if "token_type_ids" in takes and getattr(model.config, "type_vocab_size", 0) > 1:
        offered.append("token_type_ids")
    with suppress(Exception):  # there is none, or it needs a package that is not installed
        if model.main_input_name == "input_ids":
            offered += transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).model_input_names
        elif model.main_input_name == "input_values":
            extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
            offered += ["attention_mask"] * extractor.return_attention_mask
    return list(dict.fromkeys(offered))


def _changes_nothing(model: Any, examples: Mapping[str, Tensor], name: str, filled: Tensor) -> bool:
    """Whether the model gives with `filled` what it gives without that input. GPT-2, for one, embeds a type of 0."""
    others = {key: tensor for key, tensor in examples.items() if key != name}
    try:
        with torch.no_grad():
            results = [pytree.tree_leaves(model(**others, **more)) for more in ({}, {name: filled})]
        # Another kernel may run with a mask than without one.
        bound = max(1e-4, 4 * torch.finfo(model.dtype).eps)
        return all(
            (a.double() - b.double()).nan_to_num().norm() <= bound * a.double().nan_to_num(0, 0, 0).norm()
            for a, b in zip(*results, strict=True)
            if isinstance(a, Tensor)
        )
    except Exception:  # it needs the input, or takes it in another shape
        return False


def add_companions(name: str, model: Any, examples: dict[str, Tensor]) -> dict[str, int]:
    """Add the rest of what preprocessing gives to `examples`. Returns the fill of each input that may be left out."""
    defaults, left_out = {}, []
    for key in _offered(name, model) if examples else ():
        leader = leader_of(key, examples)
        if leader is None or (key == "attention_mask" and leader[0] == "input_ids"):  # that mask is required
            left_out += [key] * (key not in examples)
            continue
        companion, shape = _COMPANIONS[key], [examples[leader[0]].shape[axis] for axis in leader[1]]
        example = examples[key] if key in examples else companion.example(shape, model.config)
        if _changes_nothing(model, examples, key, torch.full_like(example, companion.fill)):
            examples[key], defaults[key] = example, companion.fill
        elif key not in examples:
            left_out.append(key)
    if left_out:
        warnings.warn(
            f"The model also takes {', '.join(left_out)}, and the file will not, since no value stands for leaving "
            f"that out. To have it as a required input, add --input {left_out[0]}=SHAPE:DTYPE.",
            TicoWarning,
            stacklevel=2,
        )
    return defaults
