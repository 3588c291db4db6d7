"""Files that earlier releases wrote still open, and still give what PyTorch gave."""

from collections import OrderedDict
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import tico
from tests.fuzz.files import Parts
from tests.stored.make_features import Pair, Structures
from tests.support import ROOT
from tico.circle import FORMAT_VERSION
from tico.circle.metadata import NOTES_FORM
from tico.circle.notes import TREE_KINDS
from tico.ir import DType, ops
from tico.ir.dims import FUNCTIONS
from tico.runtime.circle_model import open_model

FILES = sorted((ROOT / "tests/stored").glob("v*/*.circle"))
CALLS = ROOT / "tests/stored/v1/calls"


def calls(path):
    """The inputs and PyTorch's outputs, for two calls in a row."""
    tensors = load_file(path.with_suffix(".safetensors"))
    for call in range(2):
        yield [[tensors[k] for k in sorted(tensors) if k.startswith(f"{side}.{call}.")] for side in ("input", "output")]


def test_every_format_version_has_files():
    assert {path.parent.name for path in FILES} == {f"v{version}" for version in range(1, FORMAT_VERSION + 1)}


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_file_gives_its_outputs(path, fold):
    model = tico.CircleModel(open_model(path, fold=fold))
    for inputs, expected in calls(path):
        torch.testing.assert_close(tree_leaves(model(*inputs)), expected)


def test_a_stored_input_is_written_to():
    x = torch.ones(80)
    tico.CircleModel.load(CALLS.parent / "state.circle")(x)
    torch.testing.assert_close(x, torch.full((80,), 2.0))


def test_stored_structures():
    model = tico.CircleModel.load(path := CALLS / "structures.circle")
    for inputs, (total, best) in calls(path):
        args, kwargs = Structures.call(*inputs)
        result = model(*args, **kwargs)
        assert type(result) is OrderedDict and list(result) == ["pair", "scores", "rest"]
        assert (result["pair"]._fields, result["pair"].high) == (Pair._fields, None)
        assert (result["scores"].label, result["rest"]) == ("fast", [(2 * len(total), 1.5)])
        torch.testing.assert_close([result["pair"].low, result["scores"].best], [total, best])


def test_stored_signatures_share_their_state():
    with tico.load(path := CALLS / "signatures.circle", "cpu") as session:
        for entry, (inputs, expected) in zip(("add", "read"), calls(path)):
            torch.testing.assert_close([session.run(inputs, entry=entry)], expected)


def test_a_stored_file_for_litert_has_its_half_floats_back():
    model = tico.CircleModel.load(path := CALLS / "halves.tflite")
    for inputs, expected in calls(path):
        torch.testing.assert_close([model(*inputs)], expected)


def test_a_stored_optional_input_may_be_left_out():
    model = tico.CircleModel.load(path := ROOT / "tests/stored/v2/optional.circle")
    (x, _), expected = next(calls(path))
    torch.testing.assert_close([model(x)], expected)


def test_stored_arithmetic_stays_in_float32():
    with tico.load(path := ROOT / "tests/stored/v2/float32.circle", "emulator", fallback=False) as session:
        for inputs, expected in calls(path):
            torch.testing.assert_close([session(*inputs)], expected)


def test_a_stored_mixture_of_experts_runs():
    model = tico.CircleModel.load(path := ROOT / "tests/stored/v2/experts.circle")
    for inputs, expected in calls(path):
        torch.testing.assert_close([model(*inputs)], expected)


def _filled_keys(item):
    if isinstance(item, dict):
        yield from (key for key, part in item.items() if part)
    for part in item.values() if isinstance(item, dict) else item if isinstance(item, list) else ():
        yield from _filled_keys(part)


def _form_keys(form):
    if isinstance(form, dict):
        yield from (key.rstrip("?") for key in form)
    for part in form.values() if isinstance(form, dict) else form if isinstance(form, list) else ():
        yield from _form_keys(part)


def _kinds(tree):
    return {tree.kind}.union(*map(_kinds, tree.children))


@cache
def all_of_ours():
    paths = [path for suffix in ("circle", "tflite") for path in (ROOT / "tests/stored").glob(f"v*/**/*.{suffix}")]
    return [Parts(path.read_bytes()).notes for path in paths], [open_model(path) for path in paths]


def test_stored_files_use_every_key_of_the_metadata():
    """So state, dynamic shapes, conditions, written inputs, spans, precisions and assets, and whatever is added."""
    assert {*_form_keys(NOTES_FORM), *FUNCTIONS, "symbol", "terms", "dtype"} <= set(_filled_keys(all_of_ours()[0]))


def test_stored_files_have_every_operator_dtype_and_structure():
    models = all_of_ours()[1]
    entries = [entry for model in models for entry in model.entries.values()]
    nodes = [node for entry in entries for node in entry.graph.all_nodes()]
    parameters = [parameter for entry in entries for parameter in entry.parameters]
    assert {node.op.name for node in nodes} == set(ops.BY_NAME)
    assert {node.output.dtype for node in nodes} == set(DType)
    assert set().union(*(_kinds(entry.result) for entry in entries)) == set(TREE_KINDS)
    assert {"namedtuple", "dict", "list", "constant"} <= set().union(*(_kinds(p.tree) for p in parameters))
    assert any(p.keyword_only for p in parameters) and any(len(model.entries) > 1 for model in models)
