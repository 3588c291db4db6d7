"""Mixtures of experts in a file, on `cpu` and on LiteRT."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import Dim
from torch.utils.flop_counter import FlopCounterMode

import tico
from tests.experts.mixtures import FAMILIES, block, model, tokens
from tests.support import Function, assert_exports, operators
from tico.comparison.trial import written
from tico.export.capture.patches.experts import whole_experts
from tico.runtime.circle_model import open_model

QUICK = ("ergo",)
TOKENS = [({1: Dim("tokens", max=2048)},)]


def experts_of(family):
    return Function(lambda m, *operands: m.experts(*operands), experts=block(family).block.experts).eval()


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_a_family_is_right_folded_and_unfolded(family):
    found = operators(assert_exports(model(family), torch.randint(96, (2, 9))))
    assert found["EXPERTS_IN"] + found["EXPERTS_OUT"] == 2


@pytest.mark.parametrize(
    ("way", "strict"), [("eager", False), pytest.param("batched_mm", True, marks=pytest.mark.slow)]
)
def test_every_stock_implementation_is_captured_and_left_in_place(way, strict):
    module = block("qwen3_moe", experts_implementation=way)
    assert operators(assert_exports(module, tokens(5), strict=strict))["EXPERTS_OUT"] == 1
    assert module.block.experts.config._experts_implementation == way


def test_one_trace_serves_any_number_of_tokens():
    module = block("gpt_oss")
    made = tico.convert_methods(module, {"forward": (tokens(5),)}, {"forward": TOKENS})
    unfolded = tico.CircleModel(written(open_model(made), fold=False))
    for count in (1, 2, 70):
        torch.testing.assert_close([made(tokens(count)), unfolded(tokens(count))], [module(tokens(count))] * 2)


def test_litert_runs_the_builtins():
    pytest.importorskip("ai_edge_litert")
    module = block("gpt_oss")
    with tico.load(tico.convert(module, (tokens(7),)), "litert", fallback=False) as session:
        torch.testing.assert_close(session(tokens(7)), module(tokens(7)))


def test_half_floats_round_and_break_ties_as_in_transformers():
    module, x = block("qwen3_moe", num_experts=128, num_experts_per_tok=8).bfloat16(), tokens(100).bfloat16()
    torch.testing.assert_close(tico.convert(module, (x,))(x), module(x))


def test_an_expert_may_be_chosen_twice_but_must_exist():
    module, x, scores = experts_of("gpt_oss"), tokens(3)[0], torch.rand(3, 2)
    made = assert_exports(module, x, torch.tensor([[0, 0], [7, 2], [2, 2]]), scores)
    with pytest.raises(tico.TicoError, match="expert 8 is chosen, but only 0 to 7 exist"):
        made(x, torch.tensor([[0, 1], [8, 2], [2, 3]]), scores)


def test_no_spelling_copies_the_experts_and_cpu_computes_only_the_chosen():
    module, x = block("mixtral", hidden_size=256, intermediate_size=256), tokens(16, 256)
    made, weights = tico.convert(module, (x,)), 8 * 3 * 256 * 256
    assert max(node.output.numel for node in written(open_model(made), fold=False).main.graph.nodes) < weights / 8
    with FlopCounterMode(display=False) as counter:
        made(x)
    assert 0 < counter.get_total_flops() < 1.1 * 2 * 16 * weights * 2 / 8


def test_a_grouped_product_is_converted():
    def forward(m, x, ends):
        return torch._grouped_mm(x, m.weights.mT, ends)

    module = Function(forward, weights=torch.randn(3, 16, 8).bfloat16())
    made = assert_exports(module, torch.randn(6, 8).bfloat16(), torch.tensor([2, 2, 6], dtype=torch.int32))
    assert operators(made)["EXPERTS_IN"] == 1


def test_another_thread_can_train_during_a_capture():
    module = block("mixtral").requires_grad_()
    with whole_experts(), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: module(tokens(3)).sum().backward()).result()
    assert module.block.experts.down_proj.grad.any()


@pytest.mark.parametrize("chosen", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_mixture_that_gives_every_token_to_every_expert_is_made_sparse(chosen):
    module = block("llama4_text", num_experts_per_tok=chosen)
    made = assert_exports(module, tokens(5), dynamic_shapes=[({1: Dim.AUTO},)])
    assert (operators(made)["EXPERTS_OUT"], operators(made)["BATCH_MATMUL"]) == (1, 0)
    for count in (1, 40):
        torch.testing.assert_close(made(tokens(count)), module(tokens(count)))


def test_one_whose_gate_makes_something_of_zeros_stays_as_it_is():
    module = block("llama4_text", hidden_act="sigmoid")
    assert operators(assert_exports(module, tokens(5)))["EXPERTS_OUT"] == 0


@pytest.mark.parametrize(
    "product",
    [
        lambda w, x: torch.bmm(w, x[:, :, None]),
        lambda w, x: torch.bmm(w.mT, x[:, :, None]),
        lambda w, x: torch.bmm(x[:, None], w),
        lambda w, x: torch.bmm(x[:, None], w.mT),
    ],
)
def test_matrices_that_are_picked_for_each_row_are_not_copied(product):
    module = Function(lambda m, x, choices: product(m.weights[choices], x), weights=torch.randn(4, 64, 64) / 8)
    found = operators(assert_exports(module, torch.randn(5, 64), torch.tensor([3, 0, -1, 1, 1])))
    assert (found["EXPERTS_IN"], found["GATHER"]) == (1, 0)
