"""Models with branches and loops. Each function gives the module, its calls, and perhaps its dynamic shapes."""

import torch
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

from tests.support import Function

randn, tensor = torch.randn, torch.tensor


def _both_signs(*shape):
    return [(randn(shape) + offset,) for offset in (2, -2, 3)]


def two_heads():
    def forward(m, x):
        return torch.cond(x.mean() > 0, lambda v: m.a(v).relu(), lambda v: m.b(v), (x,)) + 1

    return Function(forward, a=nn.Linear(40, 3), b=nn.Linear(40, 3)), _both_signs(2, 40)


def cheap_branches():
    """The logarithm is NaN where it is not chosen."""

    def forward(x):
        return torch.cond(x.min() > 0, lambda: (x.log(), x.argmax()), lambda: (x * tensor([2.0, 3.0]), x.argmin()))

    return Function(forward), [(randn(3, 2).abs() + 2,), (randn(3, 2) - 1,)]


def convolutions():
    def forward(m, x, flag):
        return torch.cond(flag, lambda v: m.conv(v).relu(), lambda v: v.clone(), (m.conv(x),)).mean((2, 3))

    return Function(forward, conv=nn.Conv2d(8, 8, 3, padding=1)), [
        (randn(1, 8, 6, 6), tensor(f)) for f in (True, False)
    ]


def guarded_index():
    def forward(m, ids):
        return torch.cond(ids.max() < 10, lambda: m.table(ids), lambda: torch.ones(3, 8))

    return Function(forward, table=nn.Embedding(10, 8)), [(tensor([1, 9, 4]),), (tensor([1, 99, 4]),)]


def halving():
    def forward(x):
        return torch.while_loop(lambda v: v.abs().max() > 1, lambda v: (v / 2,), (x,))[0]

    return Function(forward), [(randn(3, 4) * scale,) for scale in (20, 0.01, 300)]


def newton():
    """In bfloat16 it would never end."""

    def forward(a):
        def step(x, steps):
            return (x + a / x) / 2, steps + 1

        return torch.while_loop(lambda x, _: (x * x - a).abs().max() > 1e-3, step, (a.clone(), tensor(0)))

    return Function(forward), [(tensor([2.0, 9.0, 30.0]),), (tensor([1.0, 1.0, 1.0]),)]


def counted():
    def forward(m, x):
        return torch.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, m.layer(v).tanh()), (tensor(0), x))[1]

    return Function(forward, layer=nn.Linear(32, 32)), _both_signs(2, 32)


def branch_in_a_loop():
    def forward(m, x, count):
        def step(i, v, other):
            return i + 1, torch.cond(i % 2 == 0, lambda: m.layer(v), lambda: v + other), v.clone()

        return torch.while_loop(lambda i, *_: i < count, step, (tensor(0), x, x * 2))[1:]

    return Function(forward, layer=nn.Linear(32, 32)), [(randn(2, 32), tensor(count)) for count in (3, 0, 4)]


def greedy_tokens():
    def forward(m, first):
        def step(i, token, out):
            token = m.head(m.table(token)).argmax(-1)
            return i + 1, token, out.index_copy(0, i[None], token)

        start = tensor(0), first, torch.zeros(6, dtype=torch.int64)
        return torch.while_loop(lambda i, token, _: (i < 6) & (token[0] != 0), step, start)[2]

    table, head = nn.Embedding.from_pretrained(torch.eye(32)), nn.Linear(32, 32, bias=False)
    head.weight.data = torch.eye(32).roll(-1, 0)
    return Function(forward, table=table, head=head), [(tensor([first]),) for first in (3, 20, 0)]


def state_in_a_branch():
    def forward(m, x):
        def counting(v):
            m.total.add_(m.layer(v))
            return m.total * 2

        return torch.cond(x.sum() > 0, counting, lambda v: v + m.total, (x,))

    return Function(forward, total=torch.zeros(32), layer=nn.Linear(32, 32)), _both_signs(32) * 2


def state_in_a_loop():
    def forward(m, x):
        def step(v):
            m.steps.add_(1)
            return (v / 2,)

        return torch.while_loop(lambda v: v.max() > 1, step, (x,))[0], m.steps * 1

    return Function(forward, steps=torch.zeros(1)), [(tensor([1.0, scale]),) for scale in (5.0, 0.5, 40.0)]


def dynamic_sizes():
    def forward(m, x):
        def step(i, total):
            return i + 1, total + m.layer(x.index_select(0, i[None])).sum(0) / x.shape[0]

        total = torch.while_loop(lambda i, _: i < x.shape[0], step, (tensor(0), torch.zeros(32)))[1]
        flat = x.flatten()
        return total, torch.cond(x.shape[0] > 3, lambda: flat * 2, lambda: m.layer(flat.reshape(-1, 32)).flatten())

    return Function(forward, layer=nn.Linear(32, 32)), [(randn(n, 32),) for n in (5, 2)], {"args": ({0: Dim.AUTO},)}


def nan_test_after_a_branch():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda: m.layer(x).sqrt(), lambda: m.layer(x)).isnan().sum()

    layer = nn.Linear(32, 32, bias=False)
    layer.weight.data = torch.eye(32)
    return Function(forward, layer=layer), [(tensor([sign * 3.0, -sign] * 16),) for sign in (1, -1)]


def scanned_and_mapped():
    def forward(x):
        last, sums = scan(lambda total, row: (total + row, total * row), torch.ones(4), x)
        return last, sums, map_rows(lambda row, scale: row.cumsum(0) * scale, x, last)

    return Function(forward), _both_signs(3, 4)


CASES = {
    case.__name__: case
    for case in (
        *(two_heads, cheap_branches, convolutions, guarded_index, halving, newton, counted, branch_in_a_loop),
        *(greedy_tokens, state_in_a_branch, state_in_a_loop, dynamic_sizes, nan_test_after_a_branch),
        scanned_and_mapped,
    )
}
