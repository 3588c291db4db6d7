"""`tt-export FOLDER --task ...`: what it follows, what it refuses, and what its check catches."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import tico
from tests.tasks import tiny
from tests.tasks.stored import assert_labels, stored
from tico.jobs.exporting.tasks import task_advice
from tico.tasks.media.texts import Texts
from tico.tasks.pooling import POOLINGS

pytestmark = pytest.mark.filterwarnings("ignore:.*is cut off")
FOLDER = Path("model")
MEAN = ("Pooling", {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True})


def export(tt_export, task, *flags, status=0):
    return tt_export(FOLDER, "--task", task, "-o", "m.circle", *flags, status=status)


def answers(*inputs):
    with tico.pipeline("m.circle", "cpu") as run:
        return run(*inputs)


def alone(model, tokens, text):
    encoded = tokens(text, truncation=True, max_length=tiny.MAX_TOKENS, return_tensors="pt")
    with torch.no_grad():
        return model(input_ids=encoded.input_ids)[0][0]


def test_an_embedder_follows_its_modules_and_needs_its_folder_no_more(tt_export):
    tiny.embedder(FOLDER)
    assert "5 whole inputs" in export(tt_export, "embed").stdout
    shutil.rmtree(FOLDER)
    torch.testing.assert_close(answers(tiny.TEXTS), torch.tensor(stored("embed")[1]["default"]))
    assert "Task: embed" in tt_export("inspect", "m.circle").stdout


@pytest.mark.slow
def test_an_image_classifier(tt_export):
    tiny.image_classifier(FOLDER)
    export(tt_export, "classify")
    assert_labels(answers(tiny.picture()), stored("classify_images")[1])


@pytest.mark.slow
def test_a_reranker_with_a_golden_file_and_verify(tt_export):
    tiny.reranker(FOLDER)
    export(tt_export, "rerank", "--golden", "g.safetensors")
    torch.testing.assert_close(answers(tiny.TEXTS[1], tiny.TEXTS), torch.tensor(stored("rerank")[1]))
    for reference in (("--golden", "g.safetensors"), ("--against", FOLDER)):
        assert "Matches" in tt_export("verify", "m.circle", *reference, "--device", "emulator").stdout


@pytest.mark.slow
@pytest.mark.parametrize("mode", POOLINGS)
def test_each_pooling_of_an_older_configuration(tt_export, mode):
    peer = pytest.importorskip("sentence_transformers")
    tiny.text_model(FOLDER)
    tiny.add_modules(FOLDER, ("Pooling", {"word_embedding_dimension": 32, f"pooling_mode_{POOLINGS[mode].flag}": True}))
    export(tt_export, "embed", "--no-verify")
    expected = peer.SentenceTransformer(str(FOLDER)).encode(tiny.TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(answers(tiny.TEXTS), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "auto", "changes"),
    [
        ("roberta", "AutoModelForMaskedLM", dict(pad_token_id=0, max_position_embeddings=41)),
        ("modernbert", "AutoModel", dict(pad_token_id=0, num_hidden_layers=2, local_attention=8)),
        ("t5", "AutoModelForTextEncoding", dict(d_ff=32, num_layers=1, d_kv=32)),
        ("qwen3", "AutoModelForCausalLM", dict(num_key_value_heads=1, head_dim=32)),
        ("convbert", "AutoModel", dict(pad_token_id=0, embedding_size=32, num_attention_heads=2)),
    ],
)
def test_a_model_without_modules_is_pooled_as_in_sentence_transformers(tt_export, kind, auto, changes):
    tokens = tiny.tokenizer(model_max_length=tiny.MAX_TOKENS + (kind == "roberta"))
    model = tiny.text_model(FOLDER, auto, kind, tokens, **changes)
    warned = export(tt_export, "embed").stderr
    assert "no modules.json" in warned and ("Padding changes" in warned) == (kind == "convbert")
    vectors = [alone(model if kind == "t5" else model.base_model, tokens, text) for text in tiny.TEXTS]
    expected = torch.stack([one[-1] if kind == "qwen3" else one.mean(0) for one in vectors])
    torch.testing.assert_close(answers(tiny.TEXTS), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "activation"),
    [
        ("bert", dict(problem_type="multi_label_classification"), torch.sigmoid),
        ("bert", dict(problem_type="regression"), lambda row: row),
        ("gpt2", dict(bos_token_id=2, eos_token_id=3), lambda row: row.softmax(0)),
        (
            "t5",
            dict(d_ff=32, num_layers=1, d_kv=32, eos_token_id=3, decoder_start_token_id=0),
            lambda row: row.softmax(0),
        ),
        (
            "bart",
            dict(decoder_layers=1, decoder_attention_heads=1, encoder_ffn_dim=32, decoder_ffn_dim=32, init_std=0.2)
            | dict(pad_token_id=0, bos_token_id=2, eos_token_id=3, decoder_start_token_id=3),
            lambda row: row.softmax(0),
        ),
    ],
)
def test_kinds_of_text_classifier(tt_export, kind, changes, activation):
    tokens = tiny.tokenizer()
    tokens.model_input_names = ["input_ids", "attention_mask"]
    model = tiny.text_classifier(FOLDER, kind=kind, tokens=tokens, **changes)
    export(tt_export, "classify")
    for text, labels in zip(tiny.TEXTS, answers(tiny.TEXTS)):
        ranked = sorted(zip(activation(alone(model, tokens, text)).tolist(), tiny.LABELS), reverse=True)
        assert_labels(labels, [{"label": label, "score": score} for score, label in ranked])


@pytest.mark.slow
def test_an_adapter_with_a_head_of_its_own(tt_export):
    peft = pytest.importorskip("peft")
    tiny.text_model(Path("base"))
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(FOLDER)
    export(tt_export, "classify")
    scores = alone(model, tiny.tokenizer(), tiny.TEXTS[1]).softmax(0).sort(descending=True)
    expected = [{"label": f"LABEL_{place}", "score": score} for score, place in zip(*(x.tolist() for x in scores))]
    assert_labels(answers(tiny.TEXTS[1]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--dtype", "bfloat16"), ("--dtype", "float16"), ("--precision", "auto")])
def test_other_number_formats(tt_export, flags):
    tiny.embedder(FOLDER)
    assert "Warning" not in export(tt_export, "embed", *flags).stderr
    assert torch.cosine_similarity(answers(tiny.TEXTS), torch.tensor(stored("embed")[1]["default"])).min() > 0.999


@pytest.mark.slow
def test_a_classifier_of_grey_images(tt_export):
    model = tiny.image_classifier(FOLDER, channels=1)
    export(tt_export, "classify")
    grey = tiny.picture().convert("L")
    pixels = transformers.AutoImageProcessor.from_pretrained(FOLDER)(grey, return_tensors="pt")
    assert answers(tiny.picture())[0]["score"] == pytest.approx(model(**pixels).logits.softmax(1).max().item(), 1e-5)


@pytest.mark.slow
def test_the_check_catches_wrong_preprocessing(tt_export, monkeypatch):
    tiny.text_classifier(FOLDER)
    job = Texts.job
    monkeypatch.setattr(Texts, "job", lambda self, item, *rest: job(self, item[1:], *rest))
    assert "whole inputs" in export(tt_export, "classify", status=1).stdout
    assert not Path("m.circle").exists()


def _modules(*modules):
    return lambda: tiny.add_modules(FOLDER, *modules)


def _file(name, content):
    return lambda: (tiny.add_modules(FOLDER, MEAN), tiny.write_json(FOLDER / name, content))


def _config(**changes):
    path = FOLDER / "config.json"
    return lambda: tiny.write_json(path, json.loads(path.read_text()) | changes)


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        ("embed", _modules(MEAN, ("LSTM", {})), "a module LSTM"),
        ("embed", _modules(("WordWeights", {}), MEAN), "comes WordWeights"),
        ("embed", _modules(("Pooling", {"pooling_mode": "median"})), "pools by 'median'"),
        ("embed", _modules(("Pooling", {"pooling_mode_new_tokens": True})), "pooling_mode_new_tokens=True"),
        ("embed", _modules(("Pooling", None)), "1_Pooling/config.json is missing"),
        ("embed", _modules(MEAN, ("Dense", {"in_features": 32, "out_features": 4})), "2_Dense has no weights"),
        ("embed", _modules(MEAN, ("Dense", {"activation_function": "os.system"})), "no module of torch.nn"),
        ("embed", _modules(MEAN, ("Normalize", {"module_input_name": "token_embeddings"})), "module_input_name"),
        ("embed", _file("modules.json", [{"path": "", "type": "custom_st.Transformer"}]), "code of its own"),
        ("embed", _file("sentence_bert_config.json", {"query_length": 32}), "query_length=32"),
        ("embed", _file("config_sentence_transformers.json", {"model_type": "SparseEncoder"}), "a SparseEncoder"),
        ("embed", _config(num_hidden_layers=2), "lacks 16 weights"),
        ("embed", lambda: [path.unlink() for path in FOLDER.glob("tokenizer*")], "the tokenizer of model"),
        ("rerank", lambda: None, "BertModel is no sequence classifier"),
        ("classify", lambda: None, "BertModel is no classifier"),
        ("classify", _config(architectures=["BertForSequenceClassification"]), "such as classifier.bias"),
    ],
)
def test_what_cannot_be_followed_is_refused(tt_export, task, change, message):
    tiny.text_model(FOLDER)
    change()
    assert message in export(tt_export, task, status=2).stderr


def test_a_task_needs_a_pretrained_model_and_makes_its_own_inputs(tt_export):
    assert "takes hf:ORG/NAME" in tt_export("model.py", "--task", "embed", "-o", "m.circle", status=2).stderr
    FOLDER.mkdir()
    assert "Leave out --input" in export(tt_export, "embed", "--dynamic", "input_ids:0", status=2).stderr


def test_a_plain_export_mentions_the_task_that_fits(tt_export):
    makers = {"embed": tiny.embedder, "rerank": tiny.reranker, "classify": tiny.text_classifier}
    for task, make in makers.items():
        make(Path(task))
        assert f"--task {task}," in task_advice(task)
    tiny.text_model(FOLDER)
    assert task_advice(str(FOLDER)) == ""
    assert "--task embed," in tt_export("embed", "-o", "m.circle", "--no-verify").stderr
