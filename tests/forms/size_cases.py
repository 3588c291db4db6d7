"""Models with sizes that depend on values. Each function gives the module, its calls, and perhaps dynamic shapes."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.support import Function

randn, tensor = torch.randn, torch.tensor
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def distinct(*shape):
    """Numbers that bfloat16 holds and tells apart, and none of which is 0."""
    count = torch.Size(shape).numel()
    return (torch.randperm(count).reshape(shape) - count // 2 + 0.5) / 8


def masks(*shape, empty=True):
    """Some, all, and perhaps none of the elements."""
    some = torch.arange(torch.Size(shape).numel()).reshape(shape) % 3 != 0
    return [some, torch.ones_like(some), *[torch.zeros_like(some)] * empty]


def selecting(function, empty=True, **parts):
    return Function(function, **parts), [(distinct(7, 4), mask) for mask in masks(7, empty=empty)]


def _detections(boxes, scores):
    keep = scores > 0
    boxes, scores = boxes[keep], scores[keep]
    is_wide = boxes[:, 2] > boxes[:, 0]
    order = scores[is_wide].argsort(descending=True)
    return torch.cat([boxes[is_wide], scores[is_wide, None]], 1)[order][:3]


@case
def detections():
    return Function(_detections), [(distinct(20, 4), distinct(20) + shift) for shift in (0, -1, -9)]


@case
def routed_experts():
    def forward(m, x):
        weight, chosen = x[:, :3].softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            rows, slot = torch.where(chosen == number)
            out.index_add_(0, rows, expert(x[rows]) * weight[rows, slot, None])
        return out

    experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    return Function(forward, experts=experts), [(distinct(6, 16) / 4,), (torch.arange(16.0).repeat(6, 1) / 4,)]


@case
def coordinates():
    def forward(x, m):
        fixed = torch.nonzero_static(m, size=6, fill_value=-1)
        return (x > 0).nonzero(), x.masked_select(m[:, None]), m.nonzero().shape[0], fixed, x.T[:, m], x[m, 1]

    return selecting(forward)


@case
def written_back():
    def forward(x, m):
        y, z, w = x.clone(), x.clone(), x.clone()
        y[torch.where(x > 0)] *= 2
        z[m] = x[m].flip(0).cumsum(0)
        w[m, torch.tensor([2])] = 5.0
        return y, z, w

    return selecting(forward)


@case
def totals():
    def forward(x, m):
        y = x[m]
        return y.T @ y, (y * 0.5).prod(0), (y > 0).all(0), y.softmax(0), y.sum() / (y.shape[0] + 1), y[:, 0].cumsum(0)

    return selecting(forward)


@case
def extremes():
    def forward(x, m):
        y = x[m]
        torch._check(y.shape[0] >= 2)
        best = *y.max(0), y.argmin(), (y * 8).long().amin(0), y[0], y[-1], *y.topk(2, 0)
        return *best, *y.sort(0), y.mean(0), y.var(0)

    return selecting(forward, empty=False)


@case
def moves():
    def forward(x, m):
        y, others = x[m], x[~m]
        joined = torch.cat([y, x[:1], others * 2])
        return joined, y.T.flatten(), y.repeat(2, 1), F.pad(y, (0, 0, 1, 2), value=3.0), y[1:], y[::2], y[:, None] - y

    return selecting(forward)


@case
def layers_on_a_selection():
    def forward(m, x, keep):
        rows = m.norm(m.layer(x[keep]))
        torch._check(rows.shape[0] > 0)
        every = m.layer(x)[None, None]
        seen = F.scaled_dot_product_attention(every, rows[None, None], rows[None, None])
        return rows, seen, m.conv(rows.reshape(-1, 2, 4, 4))

    return selecting(forward, False, layer=nn.Linear(4, 32), norm=nn.LayerNorm(32), conv=nn.Conv2d(2, 3, 3))


@case
def ignored_labels():
    def forward(m, labels):
        kept = labels[labels >= 0]
        return m.table(kept), 12 // (kept + 100)

    calls = [(tensor(labels),) for labels in ([-100, 3, -100, 0], [-100] * 4)]
    return Function(forward, table=nn.Embedding(5, 32)), calls


@case
def distinct_values():
    def forward(x):
        return *x.unique(return_inverse=True, return_counts=True), *x.flatten().unique_consecutive(return_counts=True)

    return Function(forward), [(tensor([[3, 3, 1], [0, 3, 1]]),), (torch.zeros(2, 3, dtype=torch.int64),)]


@case
def slices_at_a_tensor():
    def forward(x, i):
        y = x.clone()
        y[: i.item()] = 0
        y[i:, 1] = x[0, 0]
        return x[i : i + 2], x[:i].sum(0), x[i:], y

    return Function(forward), [(distinct(5, 4), tensor(i)) for i in (1, 4, -3, -1, 9, -9)]


@case
def cache_written_at_a_tensor():
    def forward(m, rows, i):
        m.cache[:, i : i + 2] = rows
        return m.cache.sum(1)

    return Function(forward, cache=torch.zeros(1, 6, 8)), [(distinct(1, 2, 8), tensor(i)) for i in (1, 4, 2)]


@case
def largest_and_all():
    return selecting(lambda x, m: (x[m].amax(0), x[m]), empty=False)


@case
def sizes_from_a_tensor():
    def forward(x, sizes):
        n, rest = sizes.tolist()
        for size in (n, rest):
            torch._check(size >= 0)
            torch._check(size <= 6)
        first, second = x.split([n, rest])
        return torch.arange(n), torch.ones(n, 2), torch.cat([first * 2, second]), x.narrow(0, n // 2, 2), n + 1

    return Function(forward), [(distinct(6, 4), tensor(sizes)) for sizes in ([2, 4], [6, 0], [0, 6])]


@case
def dynamic_selection():
    rows = {0: Dim("rows")}
    calls = [(distinct(n, 4), mask) for n in (5, 9) for mask in masks(n)]
    return Function(lambda x, m: (x[m] * 2, (x * m[:, None]).nonzero())), calls, {"args": (rows, rows)}


@case
def python_counter():
    def forward(x, limit):
        def step(i, out):
            out = out.clone()
            out[i] = x[i] * i
            return i + 1, out

        return torch.while_loop(lambda i, _: i < limit, step, (0, torch.zeros_like(x)))

    return Function(forward), [(distinct(4, 3), tensor(limit)) for limit in (3, 0)]


@case
def selections_and_branches():
    def forward(m, x, keep):
        rows = x[keep]
        through = torch.cond(keep.all(), lambda: m.layer(rows), lambda: rows * 2)
        return through, torch.cond(keep.any().item(), lambda: x[:2] * 2, lambda: x + x[~keep].amax(0))

    return selecting(forward, layer=nn.Linear(4, 4))


def _packed(rnn, total_length=5, state=None):
    def forward(m, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        outputs, last = m.rnn(packed, m.state if state is not None else None)
        return pad_packed_sequence(outputs, batch_first=True, padding_value=-1, total_length=total_length), last

    calls = [(randn(3, 5, 4), tensor(lengths)) for lengths in ([2, 5, 3], [1, 1, 4])]
    return Function(forward, rnn=rnn, state=state), calls


@case
def packed_lstm():
    return _packed(nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3))


@case
def packed_gru():
    return _packed(nn.GRU(4, 6, bidirectional=True), None, randn(2, 3, 6))


@case
def packed_data():
    def forward(m, x, lengths):
        packed = pack_padded_sequence(x, lengths)
        outputs = m.rnn(packed._replace(data=m.layer(packed.data)))[0]
        return outputs.data, outputs.batch_sizes

    calls = [(randn(5, 3, 4), tensor(lengths)) for lengths in ([5, 3, 2], [3, 1, 1])]
    return Function(forward, layer=nn.Linear(4, 4), rnn=nn.RNN(4, 6)), calls
