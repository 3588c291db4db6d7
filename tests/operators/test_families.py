"""What OpInfo's samples leave out: narrow dtypes, extreme values, duplicates, high ranks and dynamic sizes.

A test exports many calls at once, since an export costs far more than a call.
"""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import tico
from tests.support import Function
from tico.export.capture.decompose import decomposition_table
from tico.export.converters.promotion import overloads
from tico.export.registry import CONVERTERS
from tico.runtime.circle_model import open_model

HALVES = [torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
SPECIAL = [0.0, 1e-30, 1e-7, 1e-3, 0.3, 0.5, 0.9999, 1.0, 1.0001, 2.5, 9.0, 89.0, 1e4, 1e20, 3e38, math.inf, math.nan]


@pytest.fixture
def matches(tmp_path):
    """Holds the file of a function that returns a dict to PyTorch, folded and unfolded."""

    def check(function, *args, dynamic=None, others=(), reference=None, **tolerances):
        shapes = dynamic and (tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic),)
        tico.convert(Function(function), args, dynamic_shapes=shapes).save(path := tmp_path / "model.circle")
        for fold in (True, False):
            model, wrong = tico.CircleModel(open_model(path, fold=fold)), {}
            for inputs in (args, *others):
                got = model(*inputs)
                for name, expected in (reference or function)(*inputs).items():
                    try:
                        torch.testing.assert_close(got[name], expected, equal_nan=True, **tolerances)
                    except AssertionError as error:
                        wrong[name] = " ".join(str(error).split())
            assert not wrong, "\n".join(f"{name}: {text}" for name, text in wrong.items())

    return check


def whole_range(dtype, *shape):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max, shape, dtype=dtype)
    x.view(-1)[:3] = torch.tensor([limits.min, limits.max, 0])
    return x


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_functions_keep_their_relative_precision_from_tiny_to_infinite(matches, dtype):
    names = "asin acos atan sinh cosh tan asinh acosh atanh log2 log10 log1p expm1 exp2 erf erfc reciprocal trunc sign"
    x = torch.tensor([*SPECIAL, *(-n for n in SPECIAL)]).to(dtype)
    rtol = 2e-5 if dtype is torch.float32 else torch.finfo(dtype).eps

    def calls(x):
        return {name: getattr(torch, name)(x) for name in names.split()}

    def in_float64(x):  # in narrower dtypes, PyTorch's own cosh overflows early and its erf is rough near 0
        return {name: result.to(dtype) for name, result in calls(x.double()).items()}

    matches(calls, x, reference=in_float64, rtol=rtol, atol=1e-6 if dtype.itemsize == 2 else 1e-37)


def test_logarithms_of_powers_are_whole(matches):
    twos, tens = 2.0 ** torch.arange(-30, 31), 10.0 ** torch.arange(0, 10)
    matches(lambda a, b: {"log2": a.log2(), "log10": b.log10()}, twos, tens, rtol=0, atol=0)


def test_binary_functions_on_every_pair_of_special_values(matches):
    x = torch.tensor([*SPECIAL, *(-n for n in SPECIAL[:-1])])
    names = ["atan2", "hypot", "fmax", "fmin", "maximum", "copysign", "pow", "floor_divide"]
    matches(lambda a, b: {name: getattr(torch, name)(a, b) for name in names}, x[:, None], x)
    y = x[(x.abs() < 1e10) & (x.abs() > 1e-10) | (x == 0) | ~x.isfinite()]  # PyTorch's own fmod overflows beyond
    matches(
        lambda a, b: {"fmod": a.fmod(b), "remainder": a % b, "root": a**0.5, "inverse root": a**-0.5}, y[:, None], y
    )


@pytest.mark.parametrize("dtype", HALVES)
def test_scalars_beside_half_floats_are_rounded_as_pytorch_does(matches, dtype):
    def calls(x, scale):
        return {
            **{"mul": x * 0.1, "div": x / 0.3, "add": x + 0.1, "rsub": 0.1 - x, "large": (x / 1000) * 1e5},
            **{"by tensor": x * scale, "over tensor": x / scale, "less": x < 0.1, "clamp": x.clamp(-0.1, 0.3)},
            **{"floor": torch.div(x, 0.3, rounding_mode="floor"), "where": torch.where(x > 0, x, 0.1)},
        }

    matches(calls, torch.randn(512).to(dtype), torch.tensor(0.7), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_over_their_whole_range(matches, dtype):
    def calls(a, b, count):
        divisor = torch.where((b == 0) | (b == -1), 3, b)
        return {
            **{"and": a & b, "or": a | b, "xor": a ^ b, "not": ~a, "low bits": a & 15, "or 5": a | 5},
            **{"left": a << count, "right": a >> count, "sum": a + b, "product": a * b, "abs": a.abs()},
            **{"floor": a // divisor, "trunc": a.div(divisor, rounding_mode="trunc"), "relu": a.relu()},
            **{"remainder": a % divisor, "fmod": a.fmod(divisor), "halved": a * 0.5, "square": a**2},
            **{"plus 300": a + 300, "below 300": a < 300, "is -200": a == -200, "above 0.5": a > 0.5},
            **{"total": a.sum(), "running": a.cumsum(0), "sorted": tuple(a.sort(stable=True)), "argmin": a.argmin()},
            **{"matmul": a.view(8, 8) @ b.view(8, 8), "padded": F.pad(a, (1, -2), value=7), "any": a.any()},
        }

    counts = (torch.arange(64) * 2 - 4).to(dtype)
    matches(calls, whole_range(dtype, 64), whole_range(dtype, 64).flip(0), counts, rtol=0, atol=0)


def test_mixed_dtypes_promote(matches):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float32]

    def calls(*tensors):
        pairs = [(a, b) for place, a in enumerate(tensors) for b in tensors[place:]]
        return {f"{a.dtype} {b.dtype}": (a + b, a[0] * b, a <= b) for a, b in pairs}

    matches(calls, *((torch.rand(6) * 9).to(dtype) for dtype in dtypes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8])
def test_scatters_with_duplicates(matches, dtype):
    def calls(x, index, new):
        results = {
            f"{how} {own}": x.scatter_reduce(1, index, new, how, include_self=own)
            for how, own in [("sum", False), ("prod", True), ("mean", True), ("amax", False), ("amin", True)]
        }
        return results | {
            "last wins": x.scatter(1, index, new),
            "rows": x.index_copy(0, index[0, :3] % 3, x.flip(0)),
            "put": x.index_put((index % 3 - 3, index), new),
            "accumulate": x.index_put((index % 3, -1 - index), new, accumulate=True),
        }

    x, new = (torch.randint(1, 3, (3, count)).to(dtype) for count in (4, 6))
    matches(calls, x, torch.randint(4, (3, 6)), new)


def test_assignment_keeps_and_replaces_nan_and_infinity(matches):
    def assigned(x, where, value):
        x = x.clone()
        x[where] = value
        return x

    def calls(x, index, new):
        return {
            "apart": assigned(x, (index, slice(None), index), new),
            "together": assigned(x, (slice(None), index[:, None], index), new[0, :2]),
            "mask": assigned(x, x > 0, -math.inf),
            "rows by mask": assigned(x, x[:, :, 0].isnan(), x[0, 0]),
            "strided": assigned(x, (..., slice(1, None, 2)), new[0, 0]),
            "one": assigned(x, (-1, 2), math.nan),
            "in turn": x.masked_scatter(x > 0, x.flip(0)),
        }

    x = torch.tensor(SPECIAL[-5:] * 12).view(3, 4, 5) * torch.randn(3, 4, 5).sign()
    matches(calls, x, torch.tensor([2, -3]), x[1:, :, 0].clone())


@pytest.mark.parametrize("index", [-1, 4, 2**32])
def test_a_scatter_out_of_range_fails_rather_than_writes_to_another_row(index):
    x = torch.zeros(3, 4)
    model = tico.convert(Function(lambda x, i: x.scatter(1, i, 1.0)), (x, torch.zeros(2, 1, dtype=torch.int64)))
    with pytest.raises(tico.InputError, match="out of range"):
        model(x, torch.tensor([[0], [index]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_orders_are_stable_and_put_nan_last(matches, dtype):
    def calls(x):
        return {
            **{f"sort {down}": tuple(x.sort(dim=0, descending=down, stable=True)) for down in (False, True)},
            **{"smallest": x.topk(3, largest=False).values, "largest": x.topk(3).values, "argmax": x.argmax(0)},
            **{"min": tuple(x.min(1)), "cummax": tuple(x.cummax(1)), "median": x.median(1).values},
            **{"nanmedian": x.nanmedian(1).values, "buckets": torch.bucketize(x, x[0].sort().values, right=True)},
        }

    values = torch.tensor([math.nan, math.inf, -math.inf, *[1, 2, 3] * 3], dtype=dtype)
    matches(calls, values[torch.randint(len(values), (9, 7))])


def test_as_strided_reads_the_memory_that_pytorch_does(matches):
    def calls(x):
        return {
            "transposed": x.t().as_strided((2, 3), (1, 2)),
            "copied": x.t().contiguous().as_strided((2, 3), (1, 2)),
            "result of a transposed": (x.t() + 1).as_strided((5,), (2,), 1),
            "offset": x[1:].as_strided((2, 2), (3, 1)),
            "given offset": x[1:].as_strided((2, 2), (3, 1), 7),
        }

    matches(calls, torch.randn(4, 5))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (2, 1, 2, 3, 1, 2, 2, 2)], ids=str)
def test_rank_0_empty_and_rank_8(matches, shape):
    def calls(x):
        return {
            **{"sum": x.sum(-1), "mean": x.mean(0), "prod": x.prod(), "all": x.all(), "softmax": x.softmax(0)},
            **{"cumsum": x.cumsum(0), "sort": x.sort(0).values, "flip": x.flip(-1), "roll": x.roll(1)},
            **{"stack": torch.stack([x, x * 2], -1)[..., 1], "norm": x.norm(), "fill": x.masked_fill(x > 0, 2)},
        }

    matches(calls, torch.randn(shape))


def test_dynamic_sizes(matches):
    def calls(x, index):
        rows, columns = x.shape
        return {
            **{"var": x.var(1), "sort": tuple(x.sort(1)), "tril": x.tril(1), "cumsum": x.cumsum(0)},
            **{"scaled": x * columns, "range": torch.arange(rows), "last": x[:, -1], "pick": x[index, -index]},
            **{"flip": x.flip(1), "scatter": x.index_copy(0, index[:2], x[:2] * 2), "cdist": torch.cdist(x, x, 1)},
            **{"add": x.index_add(1, index, x[:, index]), "windows": x.unfold(1, 2, 1), "argmax": x.argmax()},
            **{"roll": x.roll(1, 1), "einsum": torch.einsum("ab,cb->ac", x, x), "ones": x.new_ones(columns, 2)},
        }

    other = torch.randn(7, 9), torch.tensor([6, 1, 1, 0, 3, 2])
    matches(calls, torch.randn(4, 5), torch.tensor([0, 3, 2]), dynamic=[(0, 1), (0,)], others=[other])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention(matches, dtype):
    def calls(q, k, v, mask):
        attend = F.scaled_dot_product_attention
        return {
            "grouped": attend(q, k, v, is_causal=True, scale=0.3, enable_gqa=True),
            "boolean": attend(q, k, v, mask > 0, enable_gqa=True),
            "added": attend(q[0, :2], k[0], v[0], mask),
            "rank 5": attend(q.view(2, 2, 2, 3, 8), k[:, None], v[:, None], mask[None]),
        }

    q, k, v, mask = (torch.randn(shape).to(dtype) for shape in [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6), (3, 5)])
    mask[1] = -math.inf
    matches(calls, q, k, v, mask, **({"rtol": 0.02, "atol": 0.02} if dtype is torch.bfloat16 else {}))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[1:].as_strided((2,), (1,), 0), "outside its operand"),
        (lambda x: x.view(torch.int32), "bits of one dtype"),
        (lambda x: F.dropout(x, 0.5, True), "random numbers"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "random numbers"),
    ],
)
def test_refusals_say_why(function, reason):
    with pytest.raises(tico.ExportError, match=reason):
        tico.convert(Function(function), (torch.randn(3, 4),))


def test_operators_that_need_a_given_size(matches):
    def calls(x, repeats):
        return {
            "repeat_interleave": x.repeat_interleave(repeats, output_size=6),
            "one_hot": F.one_hot(repeats, 5),
            "one place": x.index_copy(0, repeats[1:2], x[:1] * 2),
            "window": x * torch.kaiser_window(4) * torch.hann_window(4),
        }

    matches(calls, torch.randn(4), torch.tensor([0, 2, 4, 0]))


def test_every_core_operator_for_inference_is_converted_or_decomposed():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    core = {op for op in overloads(" ".join(names)) if torch.Tag.core in op.tags and not op._schema.is_mutable}
    missing = core - CONVERTERS.keys() - decomposition_table().keys()
    excused = r"backward|_fft_|\.rand|_local_scalar_dense|\.sym_"  # the importer itself reads sizes
    assert len(core) > 150
    assert sorted(str(op) for op in missing if not re.search(excused, str(op))) == []


@pytest.mark.parametrize("function", [torch.signbit, lambda x: torch.ones(2).copysign(x)])
def test_that_the_sign_of_a_nan_is_lost_is_warned_of(function):
    with pytest.warns(tico.TicoWarning, match="takes every NaN for positive"):
        tico.convert(Function(function), (torch.ones(2),))
