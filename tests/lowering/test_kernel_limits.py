"""Programs stay within what ttnn's real kernels get right. The simulator's tests run the same cases."""

import pytest
import torch
from torch import nn, randn

import tico
from tests.lowering.harness import Net, launching_calls, program_of
from tests.lowering.kernel_cases import CASES, Case
from tests.program.witness.conv import on_host
from tests.program.witness.decoding import POSITION
from tests.program.witness.rows import T, row
from tico.program.calls import Refused
from tico.program.listing import format_program
from tico.program.specs import BFLOAT16, DEVICE, FLOAT32, INT32, ROW_MAJOR, TILE, compute_config

WIDE_SUMS = {"compute_kernel_config": compute_config("HiFi3")}


def program_for(case, arch=None):
    case = CASES[case] if isinstance(case, str) else case
    return program_of(tico.convert(*case.build()), case.precision, arch)


def calls_to(name, program):
    return [call for call in program.calls if call.function.endswith(f".{name}")]


@pytest.mark.parametrize("name", CASES)
def test_the_emulator_agrees_with_pytorch(name):
    CASES[name].check("emulator")


def long_convolution(taps, dtype):
    sizes = dict(in_channels=32, out_channels=32, batch_size=1, input_height=1, input_width=200, kernel_size=(1, taps))
    image, weight = T((1, 1, 200, 32), dtype), on_host(32, 32, 1, taps)
    return row("conv2d", input_tensor=image, weight_tensor=weight, device=DEVICE, **sizes)


def decode(size):
    q, cache = T((1, 1, 2, size)), T((1, 2, 32, size))
    return row("scaled_dot_product_attention_decode", q, cache, cache, cur_pos_tensor=POSITION, scale=1, **WIDE_SUMS)


ONE_LINE = dict(input_tensor=T((1, 1, 240, 8)), weight_tensor=on_host(72, 8, 1, 2), device=DEVICE, kernel_size=(1, 2))
ONE_LINE |= dict(in_channels=8, out_channels=72, batch_size=1, input_height=15, input_width=16)
WRONG = [
    (row("avg_pool2d", T((1, 4, 4, 160)), 1, 4, 4, 160, [2, 2], [2, 2], [0, 0], **WIDE_SUMS), "overruns its register"),
    (row("pad", T((5, 8), FLOAT32, ROW_MAJOR), [(0, 1), (0, 0)], 1.0), "two bfloat16 halves"),
    (row("pad", T((5, 8), INT32), [(0, 1), (0, 0)], -1), "as unsigned"),
    (long_convolution(129, BFLOAT16), "does not compile"),
    (long_convolution(65, FLOAT32), "does not compile"),
    *((decode(size), "a part of a head") for size in (160, 192, 224, 288)),
    (row("where", T((8,)), T((5, 8)), T((5, 8))), "first row"),
    (row("where", T((5, 8)), T((8,)), 1.0), "first row"),
    (row("conv2d", **ONE_LINE), "noise"),
    (row("max_pool2d", T((1, 4, 4, 72)), 1, 4, 4, 72, [2, 2], [2, 2], [0, 0], [1, 1], output_layout=TILE), "places"),
    (row("softplus", T((5, 8))), "0 below -5"),
    (row("pow", T((5, 8)), T((5, 8))), "wrong for zeros"),
    (row("pow", T((5, 8), FLOAT32), -1.5), "gives NaN"),
    *((row(name, T((5, 8), FLOAT32)), "10 bits") for name in ("layer_norm", "rms_norm", "softmax")),
]


@pytest.mark.parametrize(("call", "reason"), WRONG, ids=str)
def test_a_call_that_the_kernel_gets_wrong_is_refused(call, reason):
    with pytest.raises(Refused, match=reason):
        call.build()


@pytest.mark.parametrize(
    ("name", "function", "in_float32"),
    [
        ("average of 256 channels", "avg_pool2d", False),
        ("average of 160 channels with padding", "avg_pool2d", False),
        ("average of 36 pixels", "avg_pool2d", True),
        *((f"decoding a head of {n}", "scaled_dot_product_attention_decode", False) for n in (160, 192, 224)),
        *((f"decoding a head of {n}", "scaled_dot_product_attention_decode", True) for n in (96, 256)),
    ],
)
def test_sums_are_float32_wherever_the_register_has_room(name, function, in_float32):
    (call,) = calls_to(function, program_for(name))
    assert call.kwargs["compute_kernel_config"].option("fp32_dest_acc_en") is in_float32


@pytest.mark.parametrize("arch", ["wormhole", "blackhole"])
@pytest.mark.parametrize(
    ("name", "widths"),
    [("kernel of 129", [65, 64]), ("float32 kernel of 65", [33, 32]), ("depthwise kernel of 71", [36, 35])],
)
def test_a_long_kernel_is_cut_into_strips(name, widths, arch):
    assert [call.kwargs["kernel_size"][1] for call in calls_to("conv2d", program_for(name, arch))] == widths


@pytest.mark.parametrize("name", ["odd inputs", "guarded division", "guarded hidden rows", "hidden rows"])
def test_nothing_is_bfloat16_before_a_test_for_nan(name):
    program = program_for(name)
    tests = calls_to("ne", program) or program.calls[-1:]
    before = program.calls[: program.calls.index(tests[0]) + 1]
    assert {x.dtype for call in before for x in (*call.operands, *call.results)} == {FLOAT32}


@pytest.mark.filterwarnings("error::tico.TicoWarning")
def test_a_nan_input_is_warned_of_unless_the_model_tests_for_it():
    x = torch.tensor([1.0, torch.nan, -torch.inf])
    Case(lambda: (lambda x: x.nan_to_num().relu(), x)).check("emulator")
    with tico.load(tico.convert(nn.ReLU().eval(), (randn(3),)), "emulator", fallback=False) as session:
        session(x.nan_to_num(0, neginf=-torch.inf))
        with pytest.warns(tico.TicoWarning, match="holds NaN"):
            session(x)


def test_pytorchs_own_guard_in_logsumexp_leaves_the_model_in_bfloat16():
    module = Net(lambda m, x: m.layer(x).logsumexp(-1), layer=nn.Linear(8, 8))
    program = program_for(Case(lambda: (module, randn(3, 8))))
    assert {x.dtype for call in program.calls for x in call.results} == {BFLOAT16}


@pytest.mark.parametrize(("name", "tables"), [("float32 table", 3), ("int32 table", 4)])
def test_a_table_of_32_bit_numbers_is_not_read_whole(name, tables):
    calls = launching_calls(program_for(name))
    assert (calls["embedding"], calls.get("gather")) == (tables, None)


def test_the_kernel_never_gets_an_angle_beyond_its_range():
    assert launching_calls(program_for("large angles"))["floor"] == 2  # one reduction serves sine and cosine
    computed = Case(lambda: (Net(lambda m, x: (m.layer(x) * x).sin(), layer=nn.Linear(32, 32)), randn(5, 32)))
    assert launching_calls(program_for(computed)) == {"linear": 1, "typecast": 1, "multiply": 1, "clamp": 1, "sin": 1}
    for frequency, is_reduced in ((0.5, False), (12345.0, True)):
        counted = Case(lambda f=frequency: (lambda places: (places * f).sin(), torch.arange(5)))
        assert ("floor" in launching_calls(program_for(counted))) is is_reduced


def test_an_integer_mask_is_uploaded_as_truth_values():
    """The stock simulator of Wormhole runs no call that computes on int32."""
    program = program_for("integer mask")
    assert launching_calls(program) == {"where": 1}
    assert ".bool()" in format_program(program)
