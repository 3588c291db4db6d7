"""Mixtures of experts on the emulator and the mock."""

import pytest
import torch
from torch.export import Dim

import tico
from tests.experts.mixtures import FAMILIES, block, of_real_size, tokens
from tests.lowering.harness import TOLERANCES, assert_close, check, ideal_emulator, launching_calls, program_of
from tests.support import Function
from tico.lowering.fusion import experts
from tico.program.cost.estimate import estimate
from tico.program.specs import BFLOAT4_B, BFLOAT8_B
from tico.program.target import N150

QUICK = ("gpt_oss",)


def exact_tokens(count, width=64):
    """bfloat16 holds them, so the device's router sees what PyTorch's does."""
    return tokens(count, width).bfloat16().float()


def products(program):
    """How each product by the experts runs, by the rank of its weights."""
    calls = [call for call in program.calls if "matmul" in call.function and call.args[1].rank == 4]
    return ["listed" if "indices" in x.kwargs else "used" if "sparsity" in x.kwargs else "all" for x in calls]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_a_family_runs_on_the_device(family):
    module = block(family)
    made = tico.convert(module, (tokens(5),), dynamic_shapes=[({1: Dim.AUTO},)])
    with tico.load(made, "emulator", fallback=False) as session:
        for count in (1, 4, 40):
            assert_close(session(exact_tokens(count)), module(exact_tokens(count)), TOLERANCES["bf16"])
            assert session.report()["host_ops"] == []


@pytest.mark.parametrize(("count", "way"), [(1, "listed"), (4, "used"), (300, "all")])
def test_the_number_of_tokens_decides_how_experts_run(count, way):
    program = check(block("gpt_oss", num_local_experts=16, hidden_size=72), tokens(count, 72), precision="fp32")
    assert products(program)[:2] == [way] * 2


def test_many_tokens_are_taken_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(experts, "_MOST_ELEMENTS", 8 * 64 * 32)
    assert len(products(check(block("gpt_oss"), tokens(70), precision="fp32"))) == 9


def test_a_gate_that_is_not_elementwise_runs_too():
    module = block("mixtral")
    module.block.experts._apply_gate = lambda rows: rows.unflatten(1, (-1, 2)).amax(2)
    assert len(products(check(module, tokens(5), precision="fp32"))) == 2


@pytest.mark.parametrize(("precision", "dtype"), [("fast", BFLOAT8_B), ("bfp4", BFLOAT4_B)])
def test_experts_take_block_floats_and_the_router_does_not(precision, dtype):
    program = check(block("mixtral"), exact_tokens(4), precision=precision)
    assert [weight.tensor.dtype for weight in program.weights if weight.tensor.dtype.is_block_float] == [dtype] * 3


def test_the_router_chooses_as_pytorch_does():
    module, x = block("qwen3_moe", num_experts=128, num_experts_per_tok=8, moe_intermediate_size=8), exact_tokens(256)
    with tico.load(tico.convert(module, (x,)), "emulator", fallback=False) as session:
        errors = (session(x) - module(x)).norm(dim=-1) / module(x).norm(dim=-1)
    assert errors.max() < 0.05  # with a router in bfloat16, four tokens are further off


def test_a_choice_from_the_host_is_checked():
    module = Function(lambda m, *operands: m.experts(*operands), experts=block("mixtral").block.experts).eval()
    x, scores = tokens(3)[0], torch.rand(3, 2)
    check(module, x, torch.tensor([[0, 0], [7, 2], [2, 2]]), scores)
    session = tico.load(tico.convert(module, (x, torch.zeros(3, 2, dtype=torch.int64), scores)), "emulator")
    with session, pytest.raises(tico.TicoError, match="8"):
        session(x, torch.full((3, 2), 8), scores)


@pytest.mark.parametrize(("parallel", "chips"), [("tensor", 8), ("data", 2)])
def test_chips_share_the_experts_or_the_tokens(parallel, chips):
    module, x = block("gpt_oss"), tokens(6).view(2, 3, 64)
    options = dict(mesh=(1, chips), parallel=parallel, precision="fp32", fallback=False)
    with ideal_emulator(), tico.load(tico.convert(module, (x,)), "emulator", **options) as session:
        assert_close(session(x), module(x), TOLERANCES["fp32"])
        calls = [row["function"] for row in session.report()["estimate"]["calls"]]
    assert calls.count("ttnn.all_reduce") == (parallel == "tensor")


def test_the_estimate_follows_the_experts_that_are_read():
    def seconds(count):
        program = program_of(tico.convert(of_real_size(), (tokens(count, 2048).bfloat16(),)), "fast")
        assert launching_calls(program)["sparse_matmul"] == 3
        return estimate(program, N150)["seconds"]

    reading_one = 3 * 2048 * 768 * 17 / 16 / N150.dram_bytes_per_second
    assert 8 < seconds(1) / reading_one < 32
    assert 100 < seconds(32) / reading_one < 400


@pytest.mark.slow
@pytest.mark.ttnn
@pytest.mark.parametrize("count", [16, 128])
def test_real_sizes_run_on_the_mock_from_one_copy_of_the_weights(count):
    made = tico.convert(of_real_size(count), (tokens(5, 2048).bfloat16(),), dynamic_shapes=[{1: Dim("tokens")}])
    with tico.load(made, "mock", "fast", fallback=False) as session:
        for rows in (1, 32, 2048):
            session(tokens(rows, 2048).bfloat16())
            report = session.report()
            assert report["host_ops"] == [] and report["peak_activation_bytes"] < 512 << 20
        kept = [spec for _, spec in session._loaded.backend._store._kept if spec.dtype is BFLOAT8_B]
    assert len(kept) == 3
