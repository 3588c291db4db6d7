"""The file, as outside readers and our own see it."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.fuzz.files import Parts
from tests.fuzz.target import SEEDS
from tests.litert import run_on_litert
from tests.support import Function, operators
from tico.circle.flat import Bytes, Flat, Tables
from tico.circle.options import _bound_name
from tico.runtime.circle_model import open_model
from tico_schema import circle as ours
from tico_schema.layout import ENUMS


def theirs(name):
    return importlib.import_module(f"circle_schema.v0_10.circle.{name}")


def network(m, image):
    tokens = F.max_pool2d(m.conv(image).relu(), 3, 2, 1).flatten(2).mT
    return m.head(m.norm(F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)))


@pytest.fixture
def saved(tmp_path):
    module = Function(network, conv=nn.Conv2d(3, 8, 3, 2, 1), norm=nn.LayerNorm(8), head=nn.Linear(8, 20))
    image = torch.randn(1, 3, 12, 12)
    tico.convert(module, (image,)).save(tmp_path / "m.circle")
    return tmp_path / "m.circle", module, image


def test_circle_schema_reads_our_file(saved):
    path, module, _ = saved
    content = path.read_bytes()
    assert theirs("Model").Model.ModelBufferHasIdentifier(content, 0)
    model = theirs("Model").ModelT.InitFromPackedBuf(content, 0)
    (graph,), (signature,) = model.subgraphs, model.signatureDefs
    assert list(graph.tensors[signature.inputs[0].tensorIndex].shape) == [1, 3, 12, 12]
    codes = [model.operatorCodes[op.opcodeIndex].builtinCode for op in graph.operators]
    conv = graph.operators[codes.index(theirs("BuiltinOperator").BuiltinOperator.CONV_2D)]
    assert (conv.builtinOptions.strideH, conv.builtinOptions.fusedActivationFunction) == (2, 1)
    buffer = model.buffers[graph.tensors[conv.inputs[1]].buffer]
    assert buffer.offset % 64 == 0
    weight = np.frombuffer(content, np.float32, buffer.size // 4, buffer.offset).reshape(8, 3, 3, 3)
    np.testing.assert_array_equal(weight, module.conv.weight.detach().permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    "name", ["BuiltinOperator", "BuiltinOptions", "TensorType", "ActivationFunctionType", "Padding"]
)
def test_our_numbers_are_circles(name):
    numbers = {key: item for key, item in vars(getattr(ours, name)).items() if not key.startswith("_")}
    assert numbers.items() <= vars(getattr(theirs(name), name)).items()


def test_every_operator_has_its_name():
    assert vars(ours.BuiltinOperator).keys() >= vars(theirs("BuiltinOperator").BuiltinOperator).keys()


def test_our_fields_are_circles():
    class Recorder:
        def __getattr__(self, method):
            return lambda slot, _, default: found.append((method, slot, default))

    adders = [name for name in vars(ours) if "Add" in name[1:] and name.partition("Add")[0] in vars(ours)]
    adders = [name for name in adders if not name.endswith("AddBlockShape")]  # only TFLite has it
    assert len(adders) > 100
    for name in adders:
        found = []
        getattr(ours, name)(Recorder(), 0)
        getattr(theirs(name.partition("Add")[0]), name)(Recorder(), 0)
        assert found[0] == found[1], name


def assert_same_fields(flat, item, bound):
    if isinstance(item, dict):
        if item.get("builtin_options"):
            tables = {number: name for name, number in ENUMS["BuiltinOptions"][1].items()}
            kind = tables.get(item["builtin_options_type"])
            item["builtin_options"] = kind and flat.table(item["builtin_options"], kind)
        item.pop("details", None)  # a union, of which only the place is read
        for name, part in item.items():
            assert_same_fields(flat, part, getattr(bound, _bound_name(name)))
    elif isinstance(item, Bytes):
        assert flat.content[item.start : item.start + item.size] == (b"" if bound is None else bound.tobytes())
    elif isinstance(item, Tables | tuple):
        for part, other in zip(item, () if bound is None else bound, strict=True):
            assert_same_fields(flat, part, other)
    elif item is not None:
        assert item == ((bound or b"").decode() if isinstance(item, str) else bound)


def test_our_reader_sees_the_fields_that_circle_schema_does():
    for path in SEEDS:
        flat = Flat(memoryview(content := path.read_bytes()))
        assert_same_fields(flat, flat.root(), theirs("Model").ModelT.InitFromPackedBuf(content, 0))


def test_inspect_imports_neither_torch_nor_the_bindings():
    code = "import sys; from tico.jobs.describe import describe_file; describe_file(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, SEEDS[0]], text=True).split()
    assert "tico.circle.reading.read" in modules and not {"torch", "flatbuffers", "tico_schema.circle"} & set(modules)


@pytest.mark.parametrize("suffix", ["circle", "tflite"])
def test_litert_runs_our_file(saved, suffix):
    path, module, image = saved
    tico.CircleModel.load(path).save(other := path.with_name(f"again.{suffix}"))
    assert other.read_bytes()[4:8] == {"circle": b"CIR0", "tflite": b"TFL3"}[suffix]
    torch.testing.assert_close(run_on_litert(other, [image]), [module(image)])


def test_litert_sees_state_as_inputs_and_outputs(tmp_path):
    module, x = Function(lambda m, x: m.total.add_(x) * 2, total=torch.ones(3)), torch.randn(3)
    tico.convert(module, (x,)).save(tmp_path / "m.tflite")
    torch.testing.assert_close(run_on_litert(tmp_path / "m.tflite", [x, torch.ones(3)]), [(x + 1) * 2, x + 1])


def test_spans_fold_back(saved):
    assert {"ATTENTION", "LAYER_NORM"} <= set(operators(saved[0])) and "PAD" not in operators(saved[0])
    assert not any(node.op.composite for node in open_model(saved[0], fold=False).main.graph.nodes)


@pytest.mark.parametrize("epsilon", [1.0, "1e-05", [1e-05]])
def test_a_span_that_is_not_its_decomposition_runs_as_it_stands(saved, epsilon):
    path, module, image = saved
    parts = Parts(path.read_bytes())
    next(span for span in parts.notes["entries"][0]["spans"] if span[0] == "LAYER_NORM")[1]["epsilon"] = epsilon
    path.write_bytes(parts.packed())
    model = tico.CircleModel.load(path)
    assert "LAYER_NORM" not in operators(model)
    torch.testing.assert_close(model(image), module(image))


def test_the_same_model_gives_the_same_bytes_without_absolute_paths(saved):
    path, module, image = saved
    tico.convert(module, (image,)).save(again := path.with_name("again.circle"))
    assert again.read_bytes() == path.read_bytes()
    assert b"test_circle.py" in again.read_bytes() and __file__.encode() not in again.read_bytes()


def test_a_failed_write_leaves_the_earlier_file(saved, monkeypatch):
    path, before = saved[0], saved[0].read_bytes()

    def full_disk(self):
        yield memoryview(b"1234")
        raise OSError(28, "No space left on device")

    model = tico.convert(nn.Linear(30, 30).eval(), (torch.randn(30),))
    monkeypatch.setattr("tico.ir.data.TensorData.chunks", full_disk)
    with pytest.raises(tico.TicoError, match="No space left"):
        model.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_model_can_be_saved_over_the_file_that_it_maps(saved):
    path, module, image = saved
    model = tico.CircleModel.load(path)
    model.save(path)
    torch.testing.assert_close([model(image), tico.CircleModel.load(path)(image)], [module(image)] * 2)
