"""`tico.quantize` and `--quantize`. PyTorch's float results and LiteRT are the references."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.fuzz.files import Parts
from tests.generation import tiny
from tests.litert import run_on_litert
from tests.support import Function, operators
from tico.circle import write_model
from tico.ir import TensorData
from tico.ir.packed import Unpacked, nibbles_of
from tico.runtime.circle_model import open_model
from tico_schema import circle as schema

BOUNDS = {"int8": 0.015, "int4": 0.25}


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def content(model):
    write_model(open_model(model), file := io.BytesIO())
    return file.getvalue()


def every_layer(m, ids, image):
    tokens = m.table(ids) @ m.right + m.up(m.conv(image)).mean((2, 3))[:, None]
    return F.linear(tokens, m.table.weight) + tokens @ m.table.weight.T


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    parts = dict(table=nn.Embedding(33, 64), conv=nn.Conv2d(5, 32, 3), up=nn.ConvTranspose2d(32, 64, 2))
    module = Function(every_layer, right=nn.Parameter(torch.randn(64, 64) / 8), **parts).requires_grad_(False)
    args = torch.randint(33, (2, 5)), torch.randn(2, 5, 6, 6)
    return tico.convert(module, args), args, module(*args)


@pytest.mark.parametrize("group_size", [32, 0])
@pytest.mark.parametrize("name", BOUNDS)
def test_every_kind_of_layer_here_and_on_litert(network, name, group_size, tmp_path):
    floats, args, expected = network
    tico.quantize(floats, name, [args], group_size=group_size).save(path := tmp_path / "m.circle")
    model = tico.CircleModel.load(path)
    assert 1e-4 < error(model(*args), expected) < BOUNDS[name]
    for xnnpack in (False, True):
        assert error(run_on_litert(path, args, xnnpack=xnnpack)[0], model(*args)) < 1e-5
    parts = Parts(path.read_bytes())
    codes = [tensor for tensor in parts.graph.tensors if tensor.quantization]
    assert [tensor.type for tensor in codes] == [getattr(schema.TensorType, name.upper())] * 4
    assert (parts.notes["format"], Parts(content(floats)).notes["format"]) == (2, 1)
    assert content(model) == path.read_bytes()


@pytest.mark.parametrize("device", ["emulator", "litert", pytest.param("mock", marks=pytest.mark.ttnn)])
def test_on_other_devices(network, device):
    floats, args, expected = network
    with tico.load(tico.quantize(floats), device, fallback=False) as session:
        result = session(*args)
    assert result.shape == expected.shape and (device == "mock" or error(result, expected) < 0.03)


def test_quantised_matrices_become_block_floats_and_others_do_not():
    module = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False), nn.Linear(64, 8)).eval()
    model = tico.quantize(tico.convert(module, (torch.randn(2, 64),)), "int4")
    with tico.load(model, "emulator") as usual, tico.load(model, "emulator", "bf16") as wide:
        assert usual.report()["precision"] == {"": "bfp8", "2": "bf16"}
        assert wide.report()["weight_bytes"] - usual.report()["weight_bytes"] == 8 * (2048 - 1088)


@pytest.mark.parametrize(("name", "share"), [("int8", 0.55), ("int4", 0.3)])
def test_size_against_bfloat16(name, share, tmp_path):
    module, x = nn.Linear(512, 256, bias=False).bfloat16().eval(), torch.randn(2, 512).bfloat16()
    model = tico.quantize(tico.convert(module, (x,)), name)
    assert len(content(model)) < share * module.weight.nbytes
    model.save(path := tmp_path / "m.tflite")
    assert error(run_on_litert(path, [x.float()])[0], model(x)) < 0.01


@pytest.mark.slow
def test_weights_inside_branches():
    def choose(m, x):
        return torch.cond(x.sum() > 0, m.first, lambda x: m.second(x) * 2, (x,))

    module = Function(choose, first=nn.Linear(64, 32), second=nn.Linear(64, 32)).requires_grad_(False)
    model = tico.quantize(tico.convert(module, (x := torch.randn(2, 64),)))
    assert len(content(model)) < module.first.weight.nbytes + module.second.weight.nbytes
    for device in ("cpu", "emulator"):
        with tico.load(model, device, fallback=False) as session:
            assert all(1e-4 < error(session(y), module(y)) < 0.03 for y in (x, -x))


def test_calibration_spares_the_columns_with_large_inputs():
    sizes = torch.ones(128).index_fill(0, torch.tensor([3, 40, 70, 100]), 50)
    module = Function(lambda m, x: m.layer(x * m.sizes), layer=nn.Linear(128, 256), sizes=sizes).requires_grad_(False)
    seen, unseen = torch.randn(2, 32, 128)
    floats = tico.convert(module, (seen,))
    blind, calibrated = (error(tico.quantize(floats, "int8", given)(unseen), module(unseen)) for given in ([], [seen]))
    assert calibrated < 0.7 * blind


def test_zeros_stay_zeros_and_a_mask_stays_a_float():
    layer, mask = nn.Linear(64, 32, bias=False).requires_grad_(False), torch.ones(32, 32).triu().log()
    layer.weight[:9], layer.weight[9] = 0, 1e-42
    module, x = (
        Function(lambda m, x: (m.layer(x), x[:, :32].abs() @ m.mask), layer=layer, mask=mask),
        torch.randn(2, 64),
    )
    for group_size in (0, 32):
        model = tico.quantize(tico.convert(module, (x,)), group_size=group_size)
        torch.testing.assert_close(model(x), module(x), rtol=0, atol=0.02)
        assert operators(model)["DEQUANTIZE"] == 1 and not model(x)[0][:, :9].any()


def test_shapes_share_their_floats_and_little_memory_does_without(monkeypatch):
    module, shapes = nn.Linear(64, 32).eval().requires_grad_(False), ({0: torch.export.Dim("rows")},)
    model = tico.quantize(tico.convert(module, (torch.randn(2, 64),), dynamic_shapes=shapes))
    for memory, copies in ((1 << 40, 1), (1, 0)):
        monkeypatch.setattr("tico.devices.cpu.weights.memory_bytes", lambda memory=memory: memory)
        with tico.load(model, "cpu") as session:
            assert all(error(session(x), module(x)) < 0.01 for x in (torch.randn(3, 64), torch.randn(5, 64)))
            assert len(session._loaded.backend._context.weights.dequantized) == copies


def test_nibbles_of_an_odd_count_in_odd_chunks(monkeypatch):
    monkeypatch.setattr("tico.ir.data.CHUNK_BYTES", 5)
    numbers = torch.randint(-8, 8, (3, 5), dtype=torch.int8)
    packed = nibbles_of(data := TensorData(numbers))
    flat = np.append(numbers.numpy(), 0) % 16
    assert packed.array().tolist() == (flat[::2] + 16 * flat[1::2]).tolist()
    assert torch.equal(Unpacked(packed, data.shape, data.dtype, 4).tensor(), numbers)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"weights": "int3"}, "int8, int4"),
        ({"group_size": -1}, "8 or more"),
        ({"calibration": torch.ones(2)}, "a list"),
    ],
)
def test_bad_arguments(network, options, complaint):
    with pytest.raises(tico.InputError, match=complaint):
        tico.quantize(network[0], **options)


def test_nothing_is_quantised_twice(network):
    with pytest.raises(tico.InputError, match="quantised already"):
        tico.quantize(tico.quantize(network[0]), "int4")


def test_the_command_says_the_cost_and_verify_allows_for_it(tt_export, tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\nmodel = torch.nn.Linear(64, 64).eval()\nexample_inputs = torch.randn(4, 64)"
    )
    output = tt_export("m.py", "-o", "m.circle", "--quantize", "int4").output
    assert "Quantised 1 weight, which took 16.4 kB, to int4" in output and "relative L2 error 0.0" in output
    assert "weights 2.6 kB" in tt_export("inspect", "m.circle").output
    tt_export("verify", "m.circle", "--against", "m.py", "--device", "cpu")
    assert "goes with --quantize" in tt_export("m.py", "-o", "m.circle", "--group-size", "64", status=2).output


@pytest.mark.slow
def test_a_task_with_dynamic_sizes(tt_export):
    import transformers

    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=1, intermediate_size=64)
    module, tokenizer = transformers.BertModel(transformers.BertConfig(vocab_size=258, **sizes)), tiny.tokenizer()
    tokenizer.pad_token = "</s>"
    module.save_pretrained("bert"), tokenizer.save_pretrained("bert")
    assert "Quantised 8 weights" in tt_export("bert", "--task", "embed", "--quantize", "int8", "-o", "m.circle").output
    expected = module.eval()(torch.tensor([tokenizer.encode("a text")])).last_hidden_state.mean(1).detach()
    for device in ("cpu", "emulator"):
        with tico.pipeline("m.circle", device=device) as run:
            assert error(run(["a text"]), expected) < 0.02


@pytest.mark.slow
def test_a_language_model_stores_each_weight_once(tt_export, tmp_path):
    module, tokenizer = tiny.model("llama"), tiny.tokenizer()
    module.save_pretrained("llama"), tokenizer.save_pretrained("llama")
    output = tt_export("llama", "--task", "generate", "--cache-size", 96, "--quantize", "int8", "-o", "m.circle").output
    assert "Quantised 15 weights" in output and "the top token is the float model's at 6" in output
    parts = Parts((tmp_path / "m.circle").read_bytes())
    assert len({t.buffer for graph in parts.model.subgraphs for t in graph.tensors if t.quantization}) == 15
    expected = tiny.greedy(module, tokenizer.encode("Once"), 4)
    with tico.load("m.circle", "cpu") as session:
        assert "".join(tico.generate(session, "Once", max_new_tokens=4)) == tokenizer.decode(expected)
