"""Attention, however a model writes it, is one projection, one split, one kernel and one merge."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.lowering.harness import Net, calls, check, launching_calls
from tico.devices.ttnn.emulator import Emulator
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.standalone.cases import Problem, case_of
from tico.standalone.reproducer import reproducer_text

SDPA = "scaled_dot_product_attention"
FILL = "fill_implicit_tile_padding"
FUSED = {"linear": 2, "split_query_key_value_and_split_heads": 1, SDPA: 1, "concatenate_heads": 1}


def cut(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def merge(x):
    return x.transpose(1, 2).flatten(2)


def layer(attend, size=32, heads=2, key_heads=2):
    def forward(m, x, *extra):
        return m.o(merge(attend(cut(m.q(x), size), cut(m.k(x), size), cut(m.v(x), size), *extra)))

    keys = key_heads * size
    projections = {"q": nn.Linear(48, heads * size), "k": nn.Linear(48, keys, bias=False), "v": nn.Linear(48, keys)}
    return Net(forward, o=nn.Linear(heads * size, 48), **projections)


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def by_matmul(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def by_masked_fill(q, k, v):
    return ((q * 0.3) @ k.mT).masked_fill(future(q.shape[2]), -1e9).softmax(-1) @ v


def by_bmm(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(*q.shape[:3], -1) * 0.2
    return torch.bmm(scores.flatten(0, 1).softmax(-1), v.flatten(0, 1)).view(q.shape)


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, by_matmul, by_masked_fill, by_bmm])
def test_spellings(attend):
    assert calls(layer(attend), 3 * torch.randn(2, 9, 48)) == FUSED


@pytest.mark.parametrize(("size", "length"), [(20, 9), (80, 33), (32, 1)])
def test_head_padding_goes_into_the_weights(size, length):
    assert calls(layer(F.scaled_dot_product_attention, size), 3 * torch.randn(2, length, 48)) == FUSED


def test_packed_projection():
    def forward(m, x):
        q, k, v = m.qkv(x).reshape(2, 9, 3, 2, 32).permute(2, 0, 3, 1, 4).unbind()
        return m.o(merge(F.scaled_dot_product_attention(q, k, v, is_causal=True)))

    assert calls(Net(forward, qkv=nn.Linear(48, 192), o=nn.Linear(64, 48)), 3 * torch.randn(2, 9, 48)) == FUSED


def test_interleaved_projection_is_not_taken_for_a_packed_one():
    def forward(m, x):
        q, k, v = m.qkv(x).reshape(2, 9, 2, 96).transpose(1, 2).chunk(3, -1)
        return F.scaled_dot_product_attention(q, k, v)

    assert calls(Net(forward, qkv=nn.Linear(48, 192)), 3 * torch.randn(2, 9, 48))[SDPA] == 1


def test_rotary_and_grouped_queries():
    angles = torch.outer(torch.arange(9.0), 0.8 ** torch.arange(32.0)).repeat(1, 2)

    def rotate(x):
        return x * angles.cos() + torch.cat([-x[..., 32:], x[..., :32]], -1) * angles.sin()

    def repeat(x):
        return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(rotate(q), repeat(rotate(k)), repeat(v), is_causal=True)

    found = calls(layer(attend, 64, heads=6, key_heads=2), 3 * torch.randn(2, 9, 48))
    assert found == {**FUSED, "rotary_embedding_hf": 2}


def test_masked_attention_has_its_scale_in_the_weights():
    program = check(layer(F.scaled_dot_product_attention), 3 * torch.randn(2, 9, 48), torch.randn(2, 1, 9, 9))
    assert [call.kwargs["scale"] for call in program.calls if call.function.endswith(SDPA)] == [1]


@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_fully_masked_rows(kind):
    mask = torch.rand(2, 1, 5, 7) > 0.4
    mask[:, :, 1] = False
    if kind == "additive":
        mask = torch.where(mask, 0.0, -math.inf)
        mask[:, :, 2, :3] = torch.finfo(torch.float32).min
        mask[:, :, 2, 3:] = -math.inf
    q, k, v = torch.randn(2, 2, 5, 32), torch.randn(2, 2, 7, 32), torch.randn(2, 2, 7, 32)
    attend = Net(lambda m, *xs: F.scaled_dot_product_attention(*xs))
    found = calls(attend, q, k, v, mask)
    assert (found[SDPA], found.get("multiply")) == (1, None)
    assert SDPA not in calls(attend, q, k, v, mask, precision="fp32")


@pytest.mark.parametrize(("keys", "fills"), [(7, 1), (32, 0)])
def test_a_mask_hides_the_keys_that_are_tile_padding(keys, fills):
    def twice(m, q, k, mask):
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, k, mask), k, k, mask)

    program = check(Net(twice), torch.randn(1, 2, 5, 32), torch.randn(1, 2, keys, 32), torch.randn(1, 1, 5, keys))
    assert launching_calls(program).get(FILL, 0) == fills
    masks = [call.kwargs["attn_mask"] for call in program.calls if call.function.endswith(SDPA)]
    assert all(math.exp(mask.spec.fill) == 0 for mask in masks if fills)


def test_zeros_in_the_padding_of_a_mask_are_noticed_and_not_reproduced():
    inputs = [*torch.randn(3, 1, 2, 5, 32), torch.randn(1, 1, 5, 5)]
    program = check(Net(lambda m, *xs: F.scaled_dot_product_attention(*xs)), *inputs)
    fill, attend = (call for call in program.calls if call.function.endswith((FILL, SDPA)))
    assert FILL in reproducer_text(Problem("wrong result", "", "", "", "", case_of(attend, {}, False)), "attention")
    fill.args = (fill.args[0], 0.0)
    fill.results[0].spec = fill.results[0].spec.like(fill=0.0)
    assert Executor(program, Store(Emulator()))(inputs)[0].isnan().all()


@pytest.mark.parametrize("is_normalised", [False, True])
def test_keys_do_not_keep_what_a_reshape_left_in_their_padding(is_normalised):
    def forward(m, q, x):
        k = x.tanh().reshape(q.shape)
        return F.scaled_dot_product_attention(q, F.layer_norm(k, (32,)) if is_normalised else k, q)

    assert calls(Net(forward), torch.randn(1, 1, 10, 32), torch.randn(4, 80)).get(FILL, 0) == (not is_normalised)


def test_decoding_with_more_heads_than_its_kernel_takes():
    def step(m, q, k, v, position):
        keys, values = m.k.index_copy_(2, position, k), m.v.index_copy_(2, position, v)
        return F.scaled_dot_product_attention(q, keys, values, (torch.arange(32) <= position)[None], enable_gqa=True)

    net = Net(step, k=torch.randn(1, 1, 32, 32), v=torch.randn(1, 1, 32, 32))
    found = calls(net, torch.randn(1, 71, 1, 32), *torch.randn(2, 1, 1, 1, 32), torch.tensor([7]))
    assert (found[SDPA], found.get(f"{SDPA}_decode")) == (1, None)


def test_float32_is_composed():
    found = calls(layer(by_masked_fill), torch.randn(2, 9, 48), precision="fp32")
    assert (found["matmul"], found["exp"], found.get("softmax"), found.get(SDPA)) == (2, 1, None, None)


def test_mask_indexed_in_order_stays_on_the_device():
    def forward(m, q, mask):
        mask = mask[torch.arange(2)[:, None, None, None], torch.arange(5)]
        return F.scaled_dot_product_attention(q, q, q, mask)

    assert calls(Net(forward), torch.randn(2, 2, 5, 32), torch.rand(2, 5) > 0.3)[SDPA] == 1


def test_causal_with_more_keys_and_another_value_size():
    attend = Net(lambda m, *xs: F.scaled_dot_product_attention(*xs, is_causal=True))
    assert calls(attend, torch.randn(1, 2, 5, 20), torch.randn(1, 2, 7, 20), torch.randn(1, 2, 7, 40))[SDPA] == 1


def test_unpad_and_pad_cancel():
    def twice(m, q, k, v):
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v), k, v)

    found = calls(Net(twice), *torch.randn(3, 1, 2, 8, 20).unbind())
    assert found == {"pad": 3, SDPA: 2, "slice": 1}


def test_weights_that_are_returned_stay_computed():
    def forward(m, q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert launching_calls(check(Net(forward), *(torch.randn(3, 1, 2, 8, 32) / 2).unbind())) == {
        "matmul": 2,
        "softmax": 1,
    }


@pytest.mark.parametrize(("batch", "heads"), [(1, 2), (3, 4)])
def test_encoder_layer_of_torch(batch, heads):
    encoder = nn.TransformerEncoderLayer(64, heads, 96, activation="gelu", batch_first=True)
    program = check(encoder, torch.randn(batch, 9, 64))
    assert launching_calls(program) == {**FUSED, "linear": 4, "layer_norm": 2}
    assert {result.shape[-2] for call in program.calls for result in call.results} == {9}


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention_of_torch(batch_first, need_weights):
    def forward(m, x, hidden):
        return m.attend(x, x, x, key_padding_mask=hidden, need_weights=need_weights)[0]

    net = Net(forward, attend=nn.MultiheadAttention(64, 2, batch_first=batch_first))
    # As many sequences as tokens, so that only the numbers tell the two apart.
    found = calls(net, 3 * torch.randn(5, 5, 64), future(5))
    assert FUSED.items() <= found.items()
    assert found.get("permute", 0) == (0 if batch_first else 2)


@pytest.mark.parametrize("key_width", [64, 40])
def test_cross_attention_of_torch(key_width):
    attend = nn.MultiheadAttention(64, 2, kdim=key_width, vdim=key_width)
    net = Net(lambda m, x, y: m.attend(x, y, y)[0], attend=attend)
    assert calls(net, 3 * torch.randn(5, 3, 64), 3 * torch.randn(7, 3, key_width))[SDPA] == 1


@pytest.mark.ttnn
def test_launches_of_a_masked_encoder_layer():
    def launches(count):
        layers = [nn.TransformerEncoderLayer(64, 2, 96, activation="gelu", batch_first=True) for _ in range(count)]

        def forward(m, x, mask):
            for each in m.layers:
                q, k, v = F.linear(x, each.self_attn.in_proj_weight, each.self_attn.in_proj_bias).chunk(3, -1)
                heads = F.scaled_dot_product_attention(cut(q, 32), cut(k, 32), cut(v, 32), mask)
                x = each.norm1(x + each.self_attn.out_proj(merge(heads)))
                x = each.norm2(x + each.linear2(F.gelu(each.linear1(x))))
            return x

        inputs = torch.zeros(1, 32, 64), torch.ones(1, 1, 1, 32, dtype=torch.bool)
        model = tico.convert(Net(forward, layers=nn.ModuleList(layers)), inputs)
        with tico.load(model, device="mock", fallback=False) as session:
            return session.report()["launches"]

    assert launches(2) - launches(1) == 9
