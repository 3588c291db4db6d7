"""A file that is damaged, or is no Circle file, gets one error that names the cause."""

import gzip
import io
import os
import pickle
import random
import struct

import numpy as np
import pytest
import safetensors.torch
import torch

import tico
from tests.fuzz.files import Parts, Sketch, resealed
from tests.fuzz.mutations import mutate
from tests.fuzz.target import SEEDS, STORED, exercise
from tests.support import Function
from tico.circle import read_model
from tico.jobs.describe import describe_file
from tico_schema import circle as schema

STATE = (STORED / "v1/state.circle").read_bytes()


def opened(content):
    return tico.CircleModel(read_model(memoryview(bytes(content)), "m.circle"))


def written_by(save, item):
    save(item, file := io.BytesIO())
    return file.getvalue()


OTHER_FILES = {
    "empty": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1",
    "ONNX": b"\x08\x07\x12\x07pytorch",
    "zip archive": written_by(torch.save, {}),
    "safetensors": safetensors.torch.save({"x": torch.ones(2)}),
    "pickle": pickle.dumps({}),
    "NumPy": written_by(lambda item, file: np.save(file, item), [1]),
    "Unpack it": gzip.compress(STATE),
    "HTML": b"\n<!DOCTYPE html><title>404</title>",
    "zeros": bytes(4096),
    "too short": STATE[:6],
    "is text": b"import torch\n",
    "identifier": STATE.replace(b"CIR0", b"CIR1"),
}


@pytest.mark.parametrize("complaint", OTHER_FILES)
def test_other_files_are_named(tmp_path, complaint):
    (tmp_path / "m.circle").write_bytes(OTHER_FILES[complaint])
    with pytest.raises(tico.FileFormatError, match=f"m.circle .*{complaint}"):
        tico.load(tmp_path / "m.circle", "cpu")


def test_a_folder_is_named(tmp_path):
    with pytest.raises(tico.TicoError, match=r"directory|folder"):
        tico.load(tmp_path, "cpu")


@pytest.mark.parametrize("seal", [resealed, bytes])
def test_a_newer_format_says_so_whatever_else_has_changed(seal):
    newer = STATE.replace(b'"format":1,"entries"', b'"format":9,"changed"')
    with pytest.raises(tico.FileFormatError, match=r"newer format version 9.*Upgrade tt-export"):
        opened(seal(newer))


def flips_that_go_unnoticed(content, x, expected):
    places = set()
    for place in range(len(content)):
        for bit in range(8):
            changed = bytearray(content)
            changed[place] ^= 1 << bit
            try:
                result = opened(changed)(x.clone())
            except tico.FileFormatError:
                continue
            torch.testing.assert_close(result, expected)
            places.add(place)
    return places


def test_no_flipped_bit_is_a_wrong_answer():
    tensors = safetensors.torch.load_file(STORED / "v1/state.safetensors")
    root = schema.Model.GetRootAs(STATE)
    buffers = [root.Buffers(index) for index in range(root.BuffersLength())]
    (length,), (weight,) = struct.unpack_from("<Q", buffers[-1].DataAsNumpy()), [b for b in buffers if b.Offset()]
    unnoticed = flips_that_go_unnoticed(STATE, tensors["input.0.0"], tensors["output.0.0"])
    assert unnoticed == set(range(length, weight.Offset()))  # the alignment, which nothing reads


def test_no_flipped_bit_passes_a_file_without_constants_for_another_tools(tmp_path):
    x = torch.randn(2)
    tico.convert(Function(lambda x: {"y": -x}), (x,)).save(tmp_path / "m.circle")
    assert not flips_that_go_unnoticed((tmp_path / "m.circle").read_bytes(), x, {"y": -x})


@pytest.mark.parametrize("name", ["v1/state", "samsung/mlp"])
def test_a_cut_anywhere_says_so(name):
    content = (STORED / f"{name}.circle").read_bytes()
    for length in range(8, len(content.rstrip(b"\0"))):
        with pytest.raises(tico.FileFormatError, match="cut short"):
            opened(content[:length])


@pytest.fixture
def open_file(tmp_path):
    tico.convert(torch.nn.Linear(200, 200).eval(), (torch.ones(200),)).save(path := tmp_path / "m.circle")
    return path, tico.CircleModel.load(path)


def test_a_file_that_is_cut_after_opening_is_an_error_and_no_crash(open_file):
    path, model = open_file
    tico.load(model, "cpu").close()
    os.truncate(path, 0)
    with pytest.raises(tico.FileFormatError, match="cut short after it was opened"):
        model(torch.ones(200))


def test_a_file_that_is_overwritten_before_its_weights_are_used_is_an_error(open_file):
    path, model = open_file
    with open(path, "rb+") as file:
        file.write(bytes(path.stat().st_size))
    with pytest.raises(tico.FileFormatError, match="checksum of the weight"):
        model(torch.ones(200))


def test_inspect_reads_no_weight(open_file):
    path, _ = open_file
    path.write_bytes(path.read_bytes()[:-100_000] + bytes(100_000))
    assert "FULLY_CONNECTED" in describe_file(str(path))


def test_inspect_shows_an_escape_sequence_as_text(tmp_path):
    parts = Parts(STATE)
    parts.model.signatureDefs[0].inputs[0].name = "x\x1b[2J"
    parts.notes["sources"][0][0] = "\ud800.py"
    (tmp_path / "m.circle").write_bytes(parts.packed())
    text = describe_file(str(tmp_path / "m.circle"), graph=True)
    assert r"x\x1b[2J" in text and r"\ud800.py" in text and text.replace("\n", "").isprintable()


def two_operators():
    sketch = Sketch()
    sketch.op("ADD", [sketch.op("NEG", [sketch.input([2])], [2]), sketch.constant([1, 2], "float32")], [2])
    return sketch


TABLE_DAMAGE = {
    "read before anything writes it": lambda s: s.graph.operators.reverse(),
    "written twice": lambda s: s.graph.operators.append(s.graph.operators[0]),
    "no tensor 9": lambda s: setattr(s.graph.operators[1], "inputs", [0, 9]),
    "no tensor -2": lambda s: setattr(s.graph, "outputs", [-2]),
    "no operator code 7": lambda s: setattr(s.graph.operators[0], "opcodeIndex", 7),
    "buffer 5": lambda s: setattr(s.graph.tensors[1], "buffer", 5),
    "its buffer has 8 bytes": lambda s: setattr(s.graph.tensors[2], "shape", [3]),
    "negative size": lambda s: setattr(s.graph.tensors[0], "shapeSignature", [-3]),
    "the file says int32": lambda s: setattr(s.graph.tensors[1], "type", schema.TensorType.INT32),
    "has 1 results": lambda s: setattr(s.graph.operators[1], "outputs", []),
    "operands or options": lambda s: setattr(s.graph.operators[1], "inputs", [0]),
    "another operator's options": lambda s: setattr(s.graph.operators[1], "builtinOptionsType", 1),
    "its activation is 9": lambda s: setattr(s.graph.operators[1].builtinOptions, "fusedActivationFunction", 9),
    "listed twice": lambda s: setattr(s.graph, "inputs", [0, 0]),
    "no outputs": lambda s: setattr(s.graph, "outputs", []),
    "no graph": lambda s: setattr(s.model, "subgraphs", []),
    "subgraph 3": lambda s: setattr(s.model, "signatureDefs", [schema.SignatureDefT(subgraphIndex=3)]),
    "cut short": lambda s: s.model.buffers.append(schema.BufferT(offset=2**63, size=2**63)),
    "two codes": lambda s: setattr(s.model.operatorCodes[0], "deprecatedBuiltinCode", 8),
    "operator number 999": lambda s: setattr(s.model.operatorCodes[0], "builtinCode", 999),
    "operator LSTM, which this release cannot run": lambda s: s.model.operatorCodes.__setitem__(
        0, schema.OperatorCodeT(deprecatedBuiltinCode=16, builtinCode=16)
    ),
    "compressed": lambda s: setattr(s.graph.tensors[2], "compressionType", 1),
}


@pytest.mark.parametrize("complaint", TABLE_DAMAGE)
def test_tables_that_make_no_sense_are_named(complaint):
    sketch = two_operators()
    torch.testing.assert_close(opened(sketch.packed())(torch.ones(2)), torch.tensor([0.0, 1.0]))
    TABLE_DAMAGE[complaint](sketch)
    with pytest.raises(tico.FileFormatError, match=complaint):
        opened(sketch.packed())


def test_inputs_with_one_name_stay_apart():
    sketch = Sketch()
    sketch.op("SUB", [sketch.input([2]), sketch.input([2])], [2])
    sketch.graph.tensors[0].name = sketch.graph.tensors[1].name = "x"
    a, b = torch.randn(2, 2)
    torch.testing.assert_close(opened(sketch.packed())(a, b), a - b)


@pytest.mark.parametrize("checksums", [True, False])
def test_seeded_mutations_raise_nothing_but_our_errors(checksums):
    seeds = [content for path in SEEDS if len(content := path.read_bytes()) < 9000]
    seeds = [c for c in seeds if Parts(c).notes] if checksums else [Parts(c).as_foreign().packed() for c in seeds]
    rng = random.Random(0)
    outcomes = [exercise(mutate(rng, rng.choice(seeds)), fold=trial % 4 > 0) for trial in range(400)]
    assert set() in outcomes and outcomes.count({"opened", "ran", "lowered"}) > 20
