"""A Hugging Face model takes all that its tokenizer or processor gives, and calls without the extras keep working."""

import numpy as np
import pytest
import torch
import transformers

import tico
from tests.generation import tiny
from tico.runtime.circle_model import open_model

SIZES = dict(vocab_size=258, hidden_size=32, num_hidden_layers=1, num_attention_heads=1, intermediate_size=32)


def saved(kind, tokenizer_gives=(), **config):
    module = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config)).eval()
    module.save_pretrained("folder")
    if tokenizer_gives:
        tokenizer = tiny.tokenizer()
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", *tokenizer_gives]
        tokenizer.save_pretrained("folder")
    return module.requires_grad_(False)


def inputs():
    return {value.name: str(value.type) for value in open_model("m.circle").main.graph.inputs}


def test_token_types_are_taken_and_may_be_left_out(tt_export):
    module = saved("bert", **SIZES)
    tt_export("folder", "-o", "m.circle", "--dynamic", "input_ids:0,1")
    assert inputs() == dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), "int64[s0, s1]")
    assert "token_type_ids: int64[s0, s1], optional" in tt_export("inspect", "m.circle").stdout
    ids, mask, types = torch.randint(258, (3, 7)), torch.ones(3, 7).long(), torch.randint(2, (3, 7))
    for device, bound in (("cpu", 1e-5), ("emulator", 0.1)):
        with tico.load("m.circle", device, fallback=False) as session:
            for more in ((types,), (), (None,)):
                actual, expected = session(ids, mask, *more)[0], module(ids, mask, *more)[0]
                torch.testing.assert_close(actual, expected, atol=bound, rtol=0)
            with pytest.raises(tico.InputError, match=r"should be int64\[s0, s1\], and is int64\[7\]"):
                session(ids[0], mask[0])
    assert tico.verify(module, "m.circle", (ids, mask), layers=True).layers

    np.savez("named.npz", attention_mask=mask, input_ids=ids)
    np.savez("unnamed.npz", ids, mask)
    np.savez("all.npz", ids, mask, types)
    for file, more in (("named.npz", ()), ("unnamed.npz", ()), ("all.npz", (types,))):
        tt_export("run", "m.circle", file, "-o", "out.npz", "--device", "cpu")
        torch.testing.assert_close(torch.tensor(np.load("out.npz")["last_hidden_state"]), module(ids, mask, *more)[0])


def test_a_file_without_the_optional_input_is_version_1_and_verifies(tt_export):
    module = saved("bert", **SIZES)
    examples = {"input_ids": torch.randint(258, (1, 9)), "attention_mask": torch.ones(1, 9).long()}
    tico.convert(module, (), examples).save("two.circle")
    tt_export("folder", "-o", "m.circle", "--input", "input_ids=1x9")
    for name, version in (("two.circle", b"1"), ("m.circle", b"2")):
        with open(name, "rb") as file:
            assert b'{"format":' + version in file.read()
    printed = tt_export("verify", "two.circle", "--against", "folder", "--input", "input_ids=1x9", "--device", "cpu")
    assert "Matches PyTorch" in printed.stdout and "also takes token_type_ids" in printed.stdout


def test_an_input_that_no_value_stands_in_for_is_named(tt_export):
    saved("gpt2", ["attention_mask", "token_type_ids"], vocab_size=258, n_embd=32, n_layer=1, n_head=1)
    assert "--input token_type_ids=" in tt_export("folder", "-o", "m.circle", "--no-verify").stderr
    assert list(inputs()) == ["input_ids", "attention_mask"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tokenizer_gives", "config", "optional"),
    [
        ("deberta-v2", ["token_type_ids"], SIZES | dict(type_vocab_size=0), ["token_type_ids"]),
        ("distilbert", ["token_type_ids"], dict(vocab_size=258, dim=32, n_layers=1, n_heads=1), ["token_type_ids"]),
        ("roberta", ["attention_mask"], SIZES | dict(type_vocab_size=1), []),
        ("layoutlm", [], SIZES, ["bbox", "token_type_ids"]),
        ("wav2vec2", [], SIZES | dict(conv_dim=[16] * 7, feat_extract_norm="layer"), ["attention_mask"]),
    ],
)
def test_other_kinds_of_model(tt_export, kind, tokenizer_gives, config, optional):
    saved(kind, tokenizer_gives, **config)
    if kind == "wav2vec2":
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained("folder")
    assert "Matches PyTorch" in tt_export("folder", "-o", "m.circle").stdout
    assert [list(inputs())[place] for place in open_model("m.circle").main.defaults] == optional


@pytest.mark.slow
def test_a_model_of_images_and_text_says_that_it_generates_from_text_only(tt_export):
    text, vision = SIZES | dict(model_type="llama"), SIZES | dict(model_type="clip_vision_model")
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=257)
    transformers.LlavaForConditionalGeneration(config).save_pretrained("folder")
    tiny.tokenizer().save_pretrained("folder")
    assert "text only" in tt_export("folder", "--task", "generate", "--cache-size", 16, "-o", "m.circle").stderr
