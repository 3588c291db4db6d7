"""PEFT models and adapters' folders, against peft's own forward pass with the adapter unmerged."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tico
from tests.experts import mixtures
from tests.generation import tiny
from tests.support import operators

peft = pytest.importorskip("peft")

INPUTS = {"input_ids": torch.arange(2, 11)[None], "attention_mask": torch.ones(1, 9, dtype=torch.int64)}


def adapted(base, config=None, **options):
    options = {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM", **options}
    return peft.get_peft_model(base, config or peft.LoraConfig(**options)).eval().requires_grad_(False)


def llama():
    return tiny.model("llama", num_hidden_layers=1, use_cache=False)


def saved_base(model=None):
    (model or llama()).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return "base"


def generated(model):
    with tico.load(model, "cpu") as session:
        list(generation := tico.generate(session, "Hello", max_new_tokens=6))
    return generation.tokens


def assert_same(made, model):
    torch.testing.assert_close(made(**INPUTS).logits, model(**INPUTS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules=["q_proj", "lm_head"]),  # whose weight is the embedding's too
        pytest.param(dict(target_modules="all-linear", use_dora=True), marks=pytest.mark.slow),
        pytest.param(dict(target_modules=["embed_tokens"], modules_to_save=["norm"]), marks=pytest.mark.slow),
    ],
)
def test_an_adapter_is_merged_and_the_model_left_as_it_was(options):
    model = adapted(llama(), **options)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    made = tico.convert(model, kwargs=INPUTS)
    assert_same(made, model)
    assert operators(made)["FULLY_CONNECTED"] == 8
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.get_model_status().merged_adapters == []


@pytest.mark.slow
def test_a_disabled_adapter_is_left_out():
    model = adapted(llama())
    with model.disable_adapter():
        assert_same(tico.convert(model, kwargs=INPUTS), llama())


@pytest.mark.slow
def test_adapted_experts_are_merged():
    model = adapted(mixtures.model("qwen3_moe"), target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    assert_same(tico.convert(model, kwargs=INPUTS), model)


@pytest.mark.slow
def test_a_peft_model_generates():
    model, tokenizer = adapted(llama(), target_modules="all-linear"), tiny.tokenizer()
    expected = tiny.greedy(model, tokenizer("Hello").input_ids, 6)
    assert expected != tiny.greedy(llama(), tokenizer("Hello").input_ids, 6)
    made = tico.convert_for_generation(model, tokenizer, 32)
    assert generated(made) == expected


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3]),
    ],
    ids=["prompt", "activated"],
)
def test_what_cannot_be_merged_is_refused(config):
    with pytest.raises(tico.TicoError, match="cannot be merged into the model's weights"):
        tico.convert(adapted(llama(), config), kwargs=INPUTS)


@pytest.mark.parametrize("task", ["CAUSAL_LM", pytest.param(None, marks=pytest.mark.slow)])
def test_a_folder_loads_its_base_model(tt_export, task):
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(saved_base()), task_type=task)
    model.save_pretrained("adapter")
    tt_export("adapter", "--input", "input_ids:1x9", "-o", "model.circle")
    assert_same(tico.CircleModel.load("model.circle"), model)


@pytest.mark.slow
def test_a_folder_generates_with_its_base_models_tokenizer(tt_export):
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(saved_base()), target_modules="all-linear")
    model.save_pretrained("adapter")
    tt_export("hf:adapter", "--task", "generate", "-o", "model.circle")
    expected = tiny.greedy(model, tiny.tokenizer()("Hello").input_ids, 6)
    assert generated("model.circle") == expected


@pytest.mark.slow
def test_a_folder_brings_its_own_head(tt_export):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(saved_base(), num_labels=5)
    (model := adapted(base, task_type="SEQ_CLS")).save_pretrained("adapter")
    tt_export("adapter", "--input", "input_ids:1x9", "-o", "model.circle")
    assert_same(tico.CircleModel.load("model.circle"), model)


@pytest.mark.slow
def test_a_folder_that_cannot_be_loaded_says_why(tt_export):
    adapted(transformers.AutoModelForCausalLM.from_pretrained(saved_base())).save_pretrained("adapter")

    def complaint():
        return tt_export("adapter", "-o", "model.circle", status=2).output

    weights = load_file("adapter/adapter_model.safetensors")
    save_file({key.replace("layers", "blocks"): x for key, x in weights.items()}, "adapter/adapter_model.safetensors")
    assert "missing adapter keys" in complaint()
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "./moved/away/base"}))
    assert "It is an adapter for ./moved/away/base" in complaint()
    with patch.dict(sys.modules, peft=None):
        assert 'pip install ".[peft]"' in complaint()
