"""Quantised checkpoints, through the loader of `hf:`.

Each file in tests/stored/checkpoints is one layer as its format's own code packed it, with the weight that the same
code gives back as `expected`: AutoGPTQ 0.7.1, AutoAWQ 0.2.7, compressed-tensors 0.21.0, and for fp8 transformers 5.27.
"""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tico
from tests.fuzz.files import Parts
from tests.generation import tiny
from tests.litert import run_on_litert
from tests.support import ROOT
from tico.loading.hub import load_pretrained

FOLDER = ROOT / "tests/stored/checkpoints"
LAYER = "model.layers.0.mlp.down_proj"
pytestmark = pytest.mark.filterwarnings("ignore:.*quantised activations")


def saved(folder, module, tensors, settings):
    module.config.architectures, module.config.dtype = [type(module).__name__], module.dtype
    module.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: x.clone() for key, x in tensors.items() if x is not None}, folder / "model.safetensors")
    return str(folder)


def with_layer(folder, name, parts=(), settings=()):
    """A Llama with the stored layer in it, and that layer's weight."""
    with safe_open(path := FOLDER / f"{name}.safetensors", "pt") as file:
        settings = json.loads(file.metadata()["quantization_config"]) | dict(settings)
    expected = (parts := load_file(path) | dict(parts)).pop("expected")
    module = tiny.model("llama", hidden_size=32, num_hidden_layers=1).to(expected.dtype)
    tensors = module.state_dict() | {f"{LAYER}.weight": None, "lm_head.weight": None}
    return saved(folder, module, tensors | {f"{LAYER}.{part}": x for part, x in parts.items()}, settings), expected


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.iterdir()))
def test_a_layer_has_its_packer_s_weight_and_stays_small(name, tmp_path):
    folder, expected = with_layer(tmp_path, name)
    layer, x = load_pretrained(folder)[0].get_submodule(LAYER), torch.eye(96, dtype=expected.dtype)
    torch.testing.assert_close(layer.weight, expected, rtol=2**-7 * ("nvfp4" in name), atol=0)
    tico.convert(layer, (x,)).save(path := tmp_path / "m.tflite")
    assert torch.equal(tico.CircleModel.load(path)(x).T, layer.weight)
    torch.testing.assert_close(run_on_litert(path, [x.float()])[0].T, layer.weight.float(), rtol=0, atol=0)
    bits = 8 if "8" in name else 4
    assert max(len(b.data) for b in Parts(path.read_bytes()).model.buffers[1:]) <= 32 * 128 * bits // 8


@pytest.mark.parametrize("device", ["emulator", pytest.param("mock", marks=pytest.mark.ttnn)])
@pytest.mark.parametrize("name", ["gptq_act_order", "fp8_blocks"])
def test_it_is_one_block_float_matrix_on_the_device(name, device, tmp_path):
    folder, expected = with_layer(tmp_path, name)
    layer, x = load_pretrained(folder, torch.float32)[0].get_submodule(LAYER), torch.eye(96)
    with tico.load(tico.convert(layer, (x,)), device, fallback=False) as session:
        result, report = session(x).T, session.report()
    assert (report["precision"], report["weight_bytes"]) == ({"": "bfp8"}, 3 * 1088)
    assert device == "mock" or (result - expected).norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize(
    ("name", "parts", "settings", "complaint"),
    [
        ("gptq", {}, {"checkpoint_format": "marlin"}, "its format is marlin"),
        ("gptq", {"qzeros": None}, {}, "do not fit together"),
        ("gptq", {"g_idx": torch.zeros(96).int()}, {}, "g_idx"),
        ("gptq", {"scales": torch.full((3, 32), torch.inf)}, {}, "a scale is not finite"),
        ("awq", {}, {"version": "gemv"}, "its layout is gemv"),
        ("awq", {"act.scales": torch.ones(4)}, {}, "no place for .*act.scales"),
        ("compressed_w4a16", {}, {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        ("compressed_w4a16", {"weight_shape": torch.tensor([32, 64])}, {}, "does not fit its shape"),
        ("fp8_blocks", {"weight_scale_inv": None}, {}, "the scales of .*down_proj.weight"),
    ],
)
def test_what_we_cannot_read_is_named(name, parts, settings, complaint, tmp_path):
    with pytest.raises(tico.InputError, match=complaint):
        load_pretrained(with_layer(tmp_path, name, parts, settings)[0])


def test_quantised_activations_are_announced(tmp_path):
    with pytest.warns(tico.TicoWarning, match="leaves the activations as floats"):
        load_pretrained(with_layer(tmp_path, "compressed_w8a8")[0])


def in_w4a16(folder, module, tensors):
    """Packs each projection as the stored layer of compressed-tensors is. Returns their dequantised weights."""
    with safe_open(FOLDER / "compressed_w4a16.safetensors", "pt") as file:
        settings = json.loads(file.metadata()["quantization_config"])
    rounded = {key: x for key, x in tensors.items() if x.ndim == 2 and ("proj" in key or "experts" in key)}
    packed = {key: x for key, x in tensors.items() if key not in rounded}
    for key, weight in rounded.items():
        scales = ((groups := weight.unflatten(1, (-1, 32))).abs().amax(2, keepdim=True) / 7).bfloat16()
        codes = (groups / scales).round()
        words = ((codes.view(len(codes), -1, 8).long() + 8) << torch.arange(0, 32, 4)).sum(2).int()
        packed |= {f"{key}_packed": words, f"{key}_scale": scales[..., 0], f"{key}_shape": torch.tensor(weight.shape)}
        rounded[key] = (codes * scales).flatten(1)
    return saved(folder, module, packed, settings), rounded


@pytest.mark.slow
def test_a_w4a16_llama_generates_the_tokens_of_its_dequantised_model(tt_export, tmp_path):
    module, tokenizer = tiny.model("llama", tie_word_embeddings=False), tiny.tokenizer()
    folder, rounded = in_w4a16(tmp_path / "llama", module, module.state_dict())
    module.load_state_dict(rounded, strict=False)
    tokenizer.save_pretrained(folder)
    tt_export(f"hf:{folder}", "--task", "generate", "--cache-size", 96, "-o", "m.circle")
    with tico.load("m.circle", "cpu") as session:
        text = "".join(tico.generate(session, "Once upon", max_new_tokens=12))
    assert text == tokenizer.decode(tiny.greedy(module, tokenizer.encode("Once upon"), 12))
    model = Parts((tmp_path / "m.circle").read_bytes()).model
    kept = {t.buffer for graph in model.subgraphs for t in graph.tensors if b"quantized_weight" in t.name}
    assert 0.25 < sum(len(model.buffers[at].data) for at in kept) / sum(2 * x.numel() for x in rounded.values()) < 0.3


@pytest.mark.slow
def test_experts_that_transformers_joins_become_floats(tmp_path):
    import transformers

    sizes = dict(
        hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2
    )
    module = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=50, num_local_experts=3, **sizes))
    module.save_pretrained(plain := tmp_path / "plain")
    folder, rounded = in_w4a16(tmp_path / "packed", module, tensors := load_file(plain / "model.safetensors"))
    save_file({key: x.clone() for key, x in (tensors | rounded).items()}, plain / "other.safetensors")
    (plain / "other.safetensors").replace(plain / "model.safetensors")
    with pytest.warns(tico.TicoWarning, match="joins or reshapes 9 quantised weights"):
        actual = load_pretrained(folder)[0]
    ids = torch.randint(50, (1, 5))
    torch.testing.assert_close(actual(ids).logits, load_pretrained(str(plain))[0](ids).logits)
