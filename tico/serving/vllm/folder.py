"""The folder that vLLM takes for a Hugging Face model, and in which its plugin finds our class."""

import json
import math
import os
import shlex
from pathlib import Path
from typing import Any

import xxhash

from tico.devices.registry import DEVICES
from tico.devices.ttnn.chips.chip import L1_SMALL_BYTES, TRACE_BYTES
from tico.errors import InputError
from tico.generation.engine.opening import cache_tokens_for
from tico.generation.entries import STEP
from tico.generation.settings import PAGE_SIZE, SEQ2SEQ, TOKENIZER, TOPIC, settings_of
from tico.ir import Model
from tico.program.precision import DEFAULT
from tico.runtime.choice import checked_options
from tico.runtime.circle_model import open_model
from tico.support.files import together, writing

KEY = "tico"
"""Of our part of config.json."""

_ARCHITECTURE, _CLASS = "TTCircleForCausalLM", "tico.serving.vllm.model:CircleForCausalLM"
_METADATA = "plugin/vllm_metadata.json"
_STAND_IN = {
    "architectures": [_ARCHITECTURE],
    "model_type": "llama",
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
    **dict.fromkeys(("hidden_size", "intermediate_size"), 32),
    **dict.fromkeys(("bos_token_id", "eos_token_id")),
}
"""A file has no config.json of its own. vLLM needs a shape only to count blocks by."""


def _tokenizer(model: Model) -> bytes:
    return b"".join(model.assets[TOKENIZER].chunks())


def _vocabulary(model: Model) -> int:
    return model.entries["decode"].graph.outputs[0].static_shape[1]


def fingerprint(model: Model) -> str:
    """Of all that the folder copies from the file."""
    settings = json.dumps([_vocabulary(model), model.settings[TOPIC]], sort_keys=True)
    return xxhash.xxh3_64_hexdigest(settings.encode() + _tokenizer(model))


def longest_for(model: Model, cache_tokens: int) -> int:
    """It ends where rotary frequencies start to depend on the prompt's length, which a decode step is not told."""
    settings = settings_of(model)
    if SEQ2SEQ in model.settings:
        raise InputError("The plugin for vLLM runs no encoder-decoder. Serve this file with `tt-export serve`.")
    room = cache_tokens if STEP in model.entries else settings.cache_size
    return int(min(room, settings.longest or math.inf, settings.switch.length if settings.switch else math.inf))


def write_folder(
    file: str,
    folder: str,
    device: str,
    max_sequences: int,
    cache_tokens: int | None,
    trace: bool | None,
    **options: Any,
) -> str:
    """`options` are those of `tico.load`. Returns the command that serves it."""
    model, root = open_model(file), Path(folder).absolute()
    settings = settings_of(model)
    may_trace = DEVICES[device].is_card if trace is None else trace
    options |= {} if trace is None else {"trace": trace}
    checked_options(model, **options)
    if options["precision"] is DEFAULT:  # in JSON it would be an explicit bf16, and overrule the file's own
        del options["precision"]
    if root.exists() and not (root / _METADATA).exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"{folder} holds something else, which would be overwritten. Name a new or an empty folder.")
    tokens = cache_tokens_for(model, settings, max_sequences, cache_tokens) or settings.cache_size
    longest = longest_for(model, tokens)
    ours = {"file": os.path.abspath(file), "fingerprint": fingerprint(model), "cache_tokens": tokens}
    sizes = {"vocab_size": _vocabulary(model), "max_position_embeddings": longest}
    # Any other key would be an option of transformers, chosen by the file.
    special = {name: text for name, text in settings.special_tokens.items() if name.endswith("_token")}
    chip = {"l1_small_size": L1_SMALL_BYTES, "trace_region_size": TRACE_BYTES}
    contents = {
        _METADATA: {"arch": _ARCHITECTURE, "main_class": _CLASS},
        "config.json": _STAND_IN | sizes | {KEY: ours | {"device": device, "options": options}},
        "generation_config.json": {"eos_token_id": settings.stop_tokens or None},
        "tokenizer_config.json": special
        | {"tokenizer_class": "TokenizersBackend", "chat_template": settings.chat_template},
        "vllm.yaml": {  # JSON is YAML
            "host": "127.0.0.1",
            "served-model-name": Path(file).stem,
            "block-size": PAGE_SIZE,
            "max-num-seqs": max_sequences if STEP in model.entries else 1,
            "additional-config": {"tt": chip | {"trace_mode": "all" if may_trace else "none"}},
        },
    }
    encoded = {name: json.dumps(content, indent=2).encode() + b"\n" for name, content in contents.items()}
    (root / _METADATA).parent.mkdir(parents=True, exist_ok=True)
    with together():
        for name, content in (encoded | {TOKENIZER: _tokenizer(model)}).items():
            with writing(root / name) as out:
                out.write(content)
    # The plugin opens a mesh whatever computes, so without a card it needs the mock's.
    words = ["tt-export", "mock"] * (device != "ttnn") + [
        "vllm",
        "serve",
        str(root),
        "--config",
        str(root / "vllm.yaml"),
    ]
    return f"EXTRA_MODELS_DIR={shlex.quote(str(root))} {shlex.join(words)}"
