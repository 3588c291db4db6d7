"""The model that `plan` names, built without its weights."""

from __future__ import annotations

import os
from typing import Any

import torch

from tico.errors import InputError
from tico.loading.adapters import base_of
from tico.loading.hub import cannot_load, example_inputs, for_export, import_transformers
from tico.loading.model_file import load_model_file
from tico.loading.specs import InputSpec
from tico.loading.subject import Subject, load_subject, with_inputs
from tico.planning.weightless import Weightless


def is_language_model(module: Any) -> bool:
    generates = hasattr(module, "can_generate") and module.can_generate()
    return generates and not module.config.is_encoder_decoder and module.main_input_name == "input_ids"


def weightless_subject(name: str, task: str | None, inputs: tuple[str, ...], mode: Weightless) -> Subject:
    """`name` is as for an export, or a config.json."""
    specs = [InputSpec.parse(text) for text in inputs]
    if name.lower().endswith(".pt2"):
        return load_subject(name, inputs)
    if name.lower().endswith((".circle", ".tflite")):
        raise InputError(f"{name} is already exported. `tt-export check` tells of a file; plan takes its source.")
    with mode:
        if name.startswith("hf:") or os.path.isdir(name) or (name.lower().endswith(".json") and os.path.isfile(name)):
            module = _from_config(name.removeprefix("hf:"), task)
            subject = Subject(module, (), example_inputs(module))
        else:
            subject = Subject(*load_model_file(name, needs_examples=False))
    mode.fill_buffers(subject.module)
    return with_inputs(subject, specs)


def _from_config(name: str, task: str | None) -> Any:
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(base_of(name) or name, trust_remote_code=False)
        options = {"dtype": config.dtype or torch.float32}
        if known := [getattr(transformers, kind) for kind in config.architectures or () if hasattr(transformers, kind)]:
            return for_export(known[0]._from_config(config, **options))
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        is_causal &= task == "generate" or type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return for_export(auto.from_config(config, trust_remote_code=False, **options))
    except Exception as error:
        raise cannot_load(name, error, "Name a model on the hub, or a folder with its config.json.") from error
