"""Metadata that is wrong under checksums that are right, as a faulty or hostile tool would write it."""

from functools import reduce
from operator import getitem

import pytest
import torch

import tico
from tests.fuzz.files import Parts
from tests.fuzz.target import STORED
from tico.circle import read_model

S0, OTHER = ({"symbol": [name, 1, None]} for name in ("s0", "other"))
TENSOR = ["tensor", 0, [], []]


def changed(name, way, value):
    """`way` starts in the first entry, or with a slash at the top."""
    parts = Parts(min(STORED.glob(f"v*/**/{name}" + ".circle" * ("." not in name))).read_bytes())
    *keys, last = [int(key) if key.isdigit() else key for key in way.lstrip("/").split("/")]
    reduce(getitem, keys, parts.notes if way[0] == "/" else parts.notes["entries"][0])[last] = value
    return memoryview(parts.packed())


@pytest.mark.parametrize(
    ("name", "way", "value", "complaint"),
    [
        ("state", "/format", "1", r"\['format'\] is missing or of a wrong kind"),
        ("state", "/entries", [], "not for its subgraphs"),
        ("state", "/sources/0/1", "12", r"\['sources'\]\[0\]\[1\]"),
        ("state", "sources/0", 99, "a source line for each operator"),
        ("state", "sources/0", -1, "wrong kind"),
        ("state", "/state", {}, "no first value"),
        ("state", "/state/total/0", 99, "buffer 99"),
        ("state", "/state/total/1", "int32", "another type"),
        ("state", "/state/total/1", "complex64", "wrong kind"),
        ("state", "/state/total/2", [2**40], "its buffer has 320 bytes"),
        ("state", "state", [], "a shape for each input"),
        ("state", "shapes/0", [81], "another shape"),
        ("state", "shapes/0", [80, 1], "another rank"),
        ("state", "shapes/0", [True], "no dimension"),
        ("state", "written_inputs", [[0, 5]], "that there is not"),
        ("attention", "written_inputs", [[0, 0]], "it writes float32"),
        ("state", "parameters", [], "each input once"),
        ("attention", "parameters/1/1", TENSOR, "each input once"),
        ("attention", "parameters/1/0", "args_0", "one name"),
        ("state", "result/1", 7, "output 7"),
        ("state", "result/1", -1, "no structure"),
        ("state", "result/0", "number", "is a tensor"),
        ("state", "result/0", "set", "no structure"),
        ("state", "result", ["constant", {}, [], []], "no structure"),
        ("state", "result", ["dict", None, ["a", "a"], [TENSOR, TENSOR]], "no structure"),
        ("state", "result", ["dict", None, [{}], [TENSOR]], "no structure"),
        ("state", "result", ["record", "m:C", [1], [TENSOR]], "no structure"),
        ("state", "result", ["namedtuple", None, ["a"], [TENSOR]], "no structure"),
        ("dynamic", "shapes/0/0", {"symbol": ["s0", 5, 2]}, "runs from 5 to 2"),
        ("dynamic", "shapes/0/1", {"symbol": ["s0", 3, 9]}, "two ranges"),
        ("dynamic", "shapes/0/0", {"terms": [[1, S0, S0]]}, "no input gives"),
        ("dynamic", "conditions", [OTHER], "no input gives"),
        ("dynamic", "conditions", [{"floordiv": [S0, 0]}], "divided by zero"),
        ("dynamic", "conditions", [{"eval": [1, 2]}], "no dimension"),
        ("dynamic", "conditions", [{"terms": [[2**62, 2**62, S0]]}], "beyond int64"),
        ("attention", "spans/0/3", [], "names tensors"),
        ("attention", "spans/0/2/0", 999, "names tensors"),
        ("precision", "/settings/precision/formats", ["bfp8"], "wrong kind"),
        ("llama", "/settings/generation/cache_size", "40", "cache_size"),
        ("llama", "/settings/generation/stop_tokens", 2, "stop_tokens"),
        ("optional", "defaults/0/0", 2, "no argument"),
        ("optional", "defaults/0/1", 2**70, "wrong kind"),
        ("optional", "defaults", [[0, 0], [1, 1]], "no other input gives"),
        ("float32", "/float32", [9], "source line"),
        ("halves.tflite", "halves/inputs/0/0", 9, "half float"),
        ("halves.tflite", "halves/outputs/0/1", "int8", "half float"),
    ],
)
def test_a_wrong_field_is_named(name, way, value, complaint):
    with pytest.raises(tico.FileFormatError, match=complaint):
        read_model(changed(name, way, value), "m.circle")


@pytest.mark.parametrize("text", [b"", b"{", b"\xff", b"[]", b"null", b'{"format":1}'])
def test_metadata_that_is_not_our_json(text):
    parts = Parts((STORED / "v1/state.circle").read_bytes())
    parts.notes = text
    with pytest.raises(tico.FileFormatError, match="damaged: its metadata"):
        read_model(memoryview(parts.packed()), "m.circle")


def test_keys_that_a_later_release_adds_are_passed_over():
    assert read_model(changed("state", "/settings/later", [1]), "m.circle").settings == {"later": [1]}


def test_an_input_that_is_written_with_another_size_refuses_the_call():
    parts = Parts((STORED / "v1/sizes.circle").read_bytes())
    parts.notes["entries"][0]["written_inputs"] = [[0, 1]]  # x[..., :7] over x
    model = tico.CircleModel(read_model(memoryview(parts.packed()), "m.circle"))
    with pytest.raises(tico.InputError, match=r"other sizes than args_0: \[1, 2, 9\]"):
        model(torch.ones(1, 2, 9), torch.ones(5))


def test_a_condition_that_would_divide_by_zero_refuses_the_call():
    condition = {"floordiv": [8, {"terms": [[1, S0], [-2]]}]}
    model = tico.CircleModel(read_model(changed("dynamic", "conditions", [condition]), "m.circle"))
    assert model(torch.ones(3, 5, 4)).shape == (3, 12)
    with pytest.raises(tico.InputError, match=r"other sizes than args_0: \[2, 5, 4\]"):
        model(torch.ones(2, 5, 4))
