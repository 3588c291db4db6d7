"""Quantised files of other tools give what those tools' runtimes gave.

Samsung TICO 0.3.0 wrote the .circle files, after its PTQ, and its reference runtime gave their outputs.
ai-edge-quantizer 0.10.0 wrote the .tflite files, by its stock recipes, and LiteRT 2.4.1's builtin kernels gave theirs.
"""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tico
from tests.fuzz.files import Parts, Sketch
from tests.litert import run_on_litert
from tests.support import ROOT
from tico.circle import read_model
from tico_schema import circle as schema

FOLDER = ROOT / "tests/stored/quantized"
IN_BYTES = ["litert_int8.tflite", "samsung_uint8.circle", "samsung_norm.circle", "samsung_conv.circle"]
IN_SHORTS = ["litert_int16.tflite", "samsung_uint4.circle"]


def stored(name):
    tensors = load_file((FOLDER / name).with_suffix(".safetensors"))
    return tensors["input"], tensors["output"]


def assert_within_a_step(actual, expected):
    assert actual.dtype == expected.dtype and not expected.is_floating_point()
    torch.testing.assert_close(actual.int(), expected.int(), rtol=0, atol=1)


@pytest.mark.parametrize("name", IN_BYTES + IN_SHORTS)
def test_integer_files_on_cpu(name):
    x, expected = stored(name)
    assert_within_a_step(tico.CircleModel.load(FOLDER / name)(x), expected)


@pytest.mark.parametrize("name", IN_BYTES[:2])
def test_integer_files_on_the_emulator_without_the_host(name):
    x, expected = stored(name)
    with tico.load(FOLDER / name, "emulator", fallback=False) as session:
        assert_within_a_step(session(x), expected)


# For the last two LiteRT also rounds each row of activations to int8, in every call.
@pytest.mark.parametrize(("name", "bound"), [("int4", 1e-6), ("dynamic", 0.005), ("blocks", 0.005)])
def test_files_with_float_activations(name, bound):
    x, expected = stored(name := f"litert_{name}.tflite")
    torch.testing.assert_close(tico.CircleModel.load(FOLDER / name)(x), expected, rtol=0, atol=bound)


def test_our_own_file_after_litert_s_quantiser():
    x, expected = stored("litert_softmax.tflite")
    with pytest.warns(tico.TicoWarning, match="Another tool has quantised"):
        assert_within_a_step(tico.CircleModel.load(FOLDER / "litert_softmax.tflite")(x), expected)


@pytest.mark.parametrize("name", ["litert_int8.tflite", "samsung_uint4.circle", "litert_blocks.tflite"])
def test_saved_again_it_gives_the_same_here_and_on_litert(name, tmp_path):
    x, model = stored(name)[0], tico.CircleModel.load(FOLDER / name)
    model.save(path := tmp_path / "again.circle")
    assert torch.equal(tico.CircleModel.load(path)(x), model(x))
    torch.testing.assert_close(
        run_on_litert(path, [x])[0].double(), model(x).double(), rtol=0, atol=1e-6 if "blocks" in name else 1
    )


def scaled(scale, zero_point=(0,), axis=0):
    return schema.QuantizationParametersT(scale=list(scale), zeroPoint=list(zero_point), quantizedDimension=axis)


def lookup():
    """Rows of an int8 table with a scale for each, and then uint8."""
    sketch = Sketch()
    table = sketch.constant(np.arange(-6, 6).reshape(3, 4), "int8")
    rows = sketch.op("EMBEDDING_LOOKUP", [sketch.input([2], "int32"), table], [2, 4])
    result = sketch.op("QUANTIZE", [rows], [2, 4], "uint8")
    sketch.graph.tensors[table].quantization = scaled([0.5, 1, 2], [0] * 3)
    sketch.graph.tensors[result].quantization = scaled([1], [100])
    return sketch


def opened(content):
    return tico.CircleModel(read_model(memoryview(content), "the file"))


def test_a_lookup_as_on_litert(tmp_path):
    (path := tmp_path / "m.circle").write_bytes(lookup().packed())
    ids = torch.tensor([0, 2], dtype=torch.int32)
    assert_within_a_step(tico.CircleModel.load(path)(ids), run_on_litert(path, [ids])[0])


@pytest.mark.parametrize(
    ("tensor", "field", "item", "complaint"),
    [
        (0, "quantization", scaled([1, 2], [0, 0]), "has 2 scales for its axis 0"),
        (0, "quantization", scaled([1, 2, 3], [0] * 3, axis=1), "has 3 scales for its axis 1"),
        (0, "quantization", scaled([1, 2, 3], [0] * 3, axis=-2), "for its axis -2"),
        (0, "quantization", scaled([1, 2, 3], [0, 0]), "3 scales and 2 zero points"),
        (0, "quantization", scaled([1, float("nan"), 3]), "negative or not finite"),
        (0, "quantization", scaled([1], [128]), "not from -128 to 127"),
        (0, "quantization", schema.QuantizationParametersT(detailsType=1), "unknown kind of tensor"),
        (0, "type", schema.TensorType.INT4, "when packed, is uint8.6., and its buffer has 12 bytes"),
        (3, "quantization", scaled([0]), "has a scale of 0"),
        (3, "quantization", None, "integers without a scale"),
    ],
)
def test_scales_are_held_to_shapes(tensor, field, item, complaint):
    sketch = lookup()
    setattr(sketch.graph.tensors[tensor], field, item)
    with pytest.raises(tico.FileFormatError, match=complaint):
        opened(sketch.packed())


@pytest.mark.parametrize(
    ("field", "item", "complaint"),
    [("blockSize", 16, "its scales are"), ("blockSize", 0, "blocks of 0"), ("scales", 99, "no tensor 99")],
)
def test_blocks_are_held_to_shapes(field, item, complaint):
    parts = Parts((FOLDER / "litert_blocks.tflite").read_bytes())
    details = next(t.quantization.details for t in parts.graph.tensors if t.quantization and t.quantization.details)
    setattr(details, field, item)
    with pytest.raises(tico.FileFormatError, match=complaint):
        opened(parts.packed())
