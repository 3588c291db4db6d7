"""The reader's checks of the subgraphs that IF and WHILE call."""

import copy

import pytest
import torch

import tico
from tests.circle.test_limits import opened, refused
from tests.circle.test_stored import calls
from tests.fuzz.files import Parts, Sketch
from tests.fuzz.target import STORED
from tico_schema import circle as schema


def nested():
    """Subgraph 0 has a WHILE that calls 1 and 2, and 2 an IF that calls 3 and 4."""
    return Parts((STORED / "v2/nested.circle").read_bytes())


def caller(parts, subgraph):
    kinds = schema.IfOptionsT, schema.WhileOptionsT
    return next(op for op in parts.model.subgraphs[subgraph].operators if isinstance(op.builtinOptions, kinds))


def calling(index):
    return lambda parts: setattr(caller(parts, 2).builtinOptions, "thenSubgraphIndex", index)


def cut(side):
    return lambda parts: setattr(parts.model.subgraphs[2], side, getattr(parts.model.subgraphs[2], side)[:-1])


def swapped_results(parts):
    outputs = parts.model.subgraphs[2].outputs
    outputs[:2] = outputs[1], outputs[0]


def other_input_type(parts):
    branch = parts.model.subgraphs[3]
    branch.tensors[branch.inputs[0]].type = schema.TensorType.INT16


DAMAGE = {
    "subgraph 2 calls itself": calling(2),
    "subgraph 0 calls itself": calling(0),
    "calls subgraph 5, and there is none": calling(5),
    "calls subgraph -1, and there is none": calling(-1),
    "does not have an input for each operand": cut("inputs"),
    "does not return each operand": cut("outputs"),
    "its body changes a shape or a dtype": swapped_results,
    "the caller of subgraph 3 gives float32": other_input_type,
}


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_wrong_call_is_refused(complaint, foreign):
    DAMAGE[complaint](parts := nested())
    with pytest.raises(tico.FileFormatError, match=complaint):
        opened(parts.as_foreign() if foreign else parts)


def test_the_metadata_has_to_cover_every_subgraph():
    (parts := nested()).notes["subgraphs"].pop()
    with pytest.raises(tico.FileFormatError, match="its metadata is not for its subgraphs"):
        opened(parts)


def test_another_tool_s_loop_runs():
    model = tico.CircleModel(opened(nested().as_foreign()))
    for inputs, expected in calls(STORED / "v2/nested.circle"):
        torch.testing.assert_close(list(model(*inputs)), expected)


def chain(depth):
    """Both branches of each subgraph's IF are the next subgraph."""
    s = Sketch()
    flag = s.input([], "bool")
    s.op("IF", [flag, flag], [], "bool")
    s.model.subgraphs = [copy.deepcopy(s.graph) for _ in range(depth + 1)]
    for index, graph in enumerate(s.model.subgraphs, 1):
        graph.operators[0].builtinOptions = schema.IfOptionsT(index, index)
    s.model.subgraphs[-1].operators, s.model.subgraphs[-1].outputs = [], [flag]
    s.buffer(bytes(1 << 16))  # so that it stays within the limit on shared bytes
    return s


def test_deep_and_exponential_nesting_are_refused():
    assert tico.CircleModel(opened(chain(3)))(torch.tensor(True))
    refused(chain(17), "nesting")
    refused(chain(12), "calls")
