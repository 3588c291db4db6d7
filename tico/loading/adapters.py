"""A folder or a hub repository that holds a PEFT adapter, and names the model that it is for."""

import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tico.errors import InputError
from tico.export.adapters import merged_base

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoPeftModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoPeftModelForSeq2SeqLM",
    "SEQ_CLS": "AutoPeftModelForSequenceClassification",
    "TOKEN_CLS": "AutoPeftModelForTokenClassification",
    "QUESTION_ANS": "AutoPeftModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoPeftModelForFeatureExtraction",
}
_HEADS = (".classifier.weight", ".classifier.out_proj.weight", ".score.weight")


def _file(name: str, file: str) -> str | None:
    from transformers.utils import cached_file

    try:
        return cached_file(name, file)
    except OSError:  # if it is the repository that is missing, loading the model says so
        return None


def base_of(name: str) -> str | None:
    """The model that `name` adapts. None if it is no adapter."""
    if (config := _file(name, "adapter_config.json")) is None:
        return None
    if not (base := json.loads(Path(config).read_bytes()).get("base_model_name_or_path")):
        raise InputError(f"{name} is an adapter that names no model. Set base_model_name_or_path in {config}.")
    return str(base)


def tokenizer_home(name: str) -> str:
    """An adapter is often saved without a tokenizer, and then has its base model's."""
    base = base_of(name)
    return base if base and not _file(name, "tokenizer_config.json") else name


def load_adapted(name: str, load_base: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    """`load_base(name, architecture, **options)` serves an adapter that names no task."""
    try:
        import peft
    except ImportError as error:
        raise InputError(
            f'{name} is an adapter, which needs peft. In the checkout, run: pip install ".[peft]"'
        ) from error
    config = peft.PeftConfig.from_pretrained(name)
    # No file says how many labels a head was trained for, but its weight shows it.
    weights = peft.load_peft_weights(name, device="cpu").items()
    if heads := [x for key, x in weights if key.endswith(_HEADS)]:
        options = {**options, "num_labels": len(heads[0])}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Found missing adapter keys")  # they would stay as they are initialised
        if config.task_type in _AUTO_CLASSES:
            model = getattr(peft, _AUTO_CLASSES[config.task_type]).from_pretrained(name, **options)
        else:
            architecture = (config.auto_mapping or {}).get("base_model_class")
            base = load_base(config.base_model_name_or_path, architecture, revision=config.revision, **options)
            model = peft.PeftModel.from_pretrained(base, name)
    return merged_base(model)
