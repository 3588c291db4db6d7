"""Adapters of the peft package, such as LoRA, merged into the weights that they adapt.

The result is a twin of the module. It shares every part that has no adapter, and the module is left as it was.
"""

import copy
import sys
import warnings
from functools import cache
from typing import Any

import torch
from torch import nn

from tico.errors import ExportError
from tico.support.user_code import cause_of

_WITHOUT_WEIGHTS_TO_MERGE = ("ADAPTION_PROMPT", "XLORA")


def _cannot_merge(what: str, reason: str) -> ExportError:
    return ExportError(
        f"{what} cannot be merged into the model's weights: {reason.rstrip('.')}. "
        "Use an adapter that peft's merge_and_unload() takes, such as LoRA."
    )


def _with_merged_weights(layer: nn.Module, layers: type) -> nn.Module:
    """The copy also unties a weight from the layers that share it, to which the adapter does not apply."""
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            twin = copy.deepcopy(layer)
            for part in reversed(list(twin.modules())):
                if isinstance(part, layers) and not part.disable_adapters:
                    part.merge(safe_merge=True)  # type: ignore[operator]
    except Exception as error:
        raise _cannot_merge(
            f"The adapter in {type(layer).__module__}.{type(layer).__name__}", cause_of(error)
        ) from error
    return twin


def merged(module: Any) -> Any:
    """`module` itself, unless it has adapters to merge. The twin is called in the same way."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(module, nn.Module):
        return module
    layers = peft.tuners.tuners_utils.BaseTunerLayer

    @cache
    def twin_of(part: Any) -> Any:
        if isinstance(part, layers):
            return part if part.merged or part.disable_adapters else _with_merged_weights(part, layers)
        for config in part.peft_config.values() if isinstance(part, peft.PeftModel) else ():
            if config.is_prompt_learning or config.peft_type in _WITHOUT_WEIGHTS_TO_MERGE:
                raise _cannot_merge(f"An adapter of {type(config).__name__}", "what it does depends on the input")
        children = {name: None if child is None else twin_of(child) for name, child in part._modules.items()}
        if all(children[name] is child for name, child in part._modules.items()):
            return part
        twin = copy.copy(part)
        twin._modules = children
        return twin

    return twin_of(module)


def merged_base(model: Any) -> Any:
    """As `merged`, but for a PeftModel the model of transformers that it wraps."""
    peft, model = sys.modules.get("peft"), merged(model)
    if peft is not None and isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        return model.base_model.model
    return model
