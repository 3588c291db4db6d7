"""Files on which fuzzing met an error that was not ours, or a result of another type than the declared one."""

import numpy as np
import pytest
import torch

import tico
from tests.fuzz.files import Sketch
from tico.circle import read_model


def opened(build):
    build(sketch := Sketch())
    return tico.CircleModel(read_model(memoryview(sketch.packed()), "m.circle"))


def resize(s, shape):
    s.op("RESIZE_NEAREST_NEIGHBOR", [s.input(shape), s.constant([4, 4])], [1, 4, 4, 1])


def transposed(s, image, kernel):
    operands = [s.constant([1, 4, 4, 1]), s.constant(np.ones(kernel), "float32"), s.input(image)]
    s.op("TRANSPOSE_CONV", operands, [1, 4, 4, 1], stride_h=1, stride_w=1, padding="VALID")


def volume(s):
    operands = [s.input([1, 1, 1, 1, 0]), s.input([1, 1, 1, 0, 1]), s.input([1])]
    s.op("CONV_3D", operands, [1] * 5, stride_d=1, stride_h=1, stride_w=1)


REFUSED = {
    "TRANSPOSE_CONV.*image": lambda s: transposed(s, [1, 0, 0, 1], [1, 3, 3, 1]),
    "TRANSPOSE_CONV.*kernel": lambda s: transposed(s, [1, 2, 2, 1], [1, 3, 0, 1]),
    "CONV_3D.*no channels": volume,
    "ATAN2.*takes floats": lambda s: s.op("ATAN2", [s.input([2], "int32"), s.constant(0)], [2], "int32"),
    "no pixels": lambda s: resize(s, [1, 0, 0, 1]),
    "index 1 is out of range": lambda s: s.op("GATHER", [s.input([2, 1]), s.constant(1)], [2], axis=1),
    "index -1 is out of range": lambda s: s.op("GATHER_ND", [s.input([2, 2, 2]), s.constant([1, -1])], [2]),
    "empty axis": lambda s: s.op("GATHER_ND", [s.input([0, 1]), s.input([2], "int32")], []),
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_refused_on_opening(complaint):
    with pytest.raises(tico.FileFormatError, match=complaint):
        opened(REFUSED[complaint])


@pytest.mark.parametrize(
    ("build", "x", "reference"),
    [
        (lambda s: s.op("SLICE", [s.input([]), s.constant([]), s.constant([])], []), torch.tensor(2.0), torch.clone),
        (lambda s: s.op("REDUCE_PROD", [s.input([0]), s.constant(0)], []), torch.ones(0), torch.prod),
        (
            lambda s: s.op("DYNAMIC_UPDATE_SLICE", [s.input([1]), s.constant([], "float32"), s.constant([0])], [1]),
            torch.ones(1),
            torch.clone,
        ),
    ],
)
def test_operators_with_nothing_to_do_are_lowered(build, x, reference):
    with tico.load(opened(build), "emulator", fallback=False) as session:
        torch.testing.assert_close(session(x), reference(x))


def test_a_large_constant_of_indices_is_checked_before_lowering():
    model = opened(lambda s: s.op("GATHER", [s.input([2, 3]), s.constant([3] * 100)], [2, 100], axis=1))
    with pytest.raises(tico.InputError, match="index 3 is out of range"):
        tico.load(model, "emulator")


@pytest.mark.parametrize(
    ("build", "shape", "complaint"),
    [
        (lambda s: resize(s, [1, -1, -1, 1]), (1, 0, 0, 1), "no pixels"),
        (lambda s: s.op("GATHER", [s.input([2, -1]), s.constant([0, 5])], [2, 2], axis=1), (2, 3), "out of range"),
    ],
)
def test_refused_for_the_sizes_of_a_call(build, shape, complaint):
    with tico.load(opened(build), "emulator") as session, pytest.raises(tico.InputError, match=complaint):
        session(torch.ones(shape))


@pytest.mark.filterwarnings("ignore::tico.TicoWarning")
def test_rules_that_lead_back_to_each_other_end():
    """No rule takes a constant index outside its table, and two of them try another axis."""

    def build(s):
        index = s.op("ADD", [s.constant([2]), s.constant([3])], [1], "int32")
        s.op("GATHER", [s.input([2, 4]), index], [1, 4], axis=0)

    with pytest.raises(tico.TicoError, match="out of range"), tico.load(opened(build), "emulator") as session:
        session(torch.ones(2, 4))
