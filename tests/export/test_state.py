"""What forward() keeps outside of buffers is carried from call to call, or refused with its line."""

import copy
import itertools
import random
import runpy
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import tico
from tests.support import Function
from tico.runtime.circle_model import open_model

pytestmark = pytest.mark.filterwarnings("error::tico.errors.TicoWarning")


class Keeping(nn.Module):
    """`forward` runs `step`, whose result is the module's. A name that starts with `buffer` is registered."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, item in attributes.items():
            self.register_buffer(name, item) if name.startswith("buffer") else setattr(self, name, item)
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def zeros():
    return torch.zeros(2, 3)


def contents(module):
    return repr([(vars(part), part.state_dict()) for part in module.modules()])


def assert_follows(module, model, calls=5, shape=(2, 3)):
    """The module has not been called, so this also shows that the export left it alone."""
    for x in torch.randn(calls, *shape):
        with torch.no_grad():
            torch.testing.assert_close(model(x.clone()), module(x.clone()))


def accumulate(m, x):
    m.h = m.h + x
    return m.h


def in_place(m, x):
    m.h[0] += x[1]
    return m.h.mul_(0.5) + x


def delay(m, x):
    old, m.h, m.g = m.h, m.g, x
    return old


def swap_buffers(m, x):
    m.buffer_a, m.buffer_b = m.buffer_b, m.buffer_a + x
    return m.buffer_a - m.buffer_b * 2


def recur(m, x):
    m.pair = m.cell(x, m.pair)
    return m.pair[0]


def in_containers(m, x):
    m.table["k"][1] = m.table["k"][1] * 0.5 + m.box.h
    m.box.h = x
    return m.table["k"][1] + m.table["k"][0]


def count_in_a_tensor(m, x):
    m.n += 1
    return x * m.n


def through_two_names(m, x):
    m.h.add_(x)
    return m.same[0] * 2


def shift(m, x):
    m.line = [*m.line[1:], x]
    return m.line[0] * 1


def through_data(m, x):
    m.n.data += 1
    m.h.data.add_(x)
    return m.h * m.n


def through_vars(m, x):
    vars(m)["h"] = m.h + x
    return m.h * 2


def in_a_default():
    def step(_, x, total=zeros()):  # noqa: B008
        return total.add_(x) * 1

    return Keeping(step)


def add_to_buffer(m, x):
    return m.buffer.add_(x) * 1


def nested(step, **attributes):
    return Keeping(
        lambda m, x: m.b(m.a(x)), a=Keeping(step, **attributes), b=Keeping(step, **copy.deepcopy(attributes))
    )


CARRIED = {
    "assigned": lambda: Keeping(accumulate, h=torch.ones(2, 3)),
    "written in place": lambda: Keeping(in_place, h=zeros()),
    "two that start as one": lambda: Keeping(delay, **dict.fromkeys("hg", zeros())),
    "in submodules": lambda: nested(accumulate, h=zeros()),
    "buffers of submodules": lambda: nested(swap_buffers, buffer_a=zeros(), buffer_b=zeros() + 1),
    "a tuple": lambda: Keeping(recur, cell=nn.LSTMCell(3, 3), pair=(zeros(), zeros())),
    "containers": lambda: Keeping(in_containers, table={"k": [zeros() + 1, zeros()]}, box=SimpleNamespace(h=zeros())),
    "a counter": lambda: Keeping(count_in_a_tensor, n=torch.tensor(0)),
    "a delay line of one tensor": lambda: Keeping(shift, line=[zeros()] * 5),
    "through .data": lambda: Keeping(through_data, h=zeros(), n=torch.zeros(1)),
    "through vars()": lambda: Keeping(through_vars, h=zeros()),
    "a default argument": in_a_default,
    "a module in a plain list": lambda: Keeping(lambda m, x: m.a[0](x), a=[Keeping(add_to_buffer, buffer=zeros())]),
    "a module that is used twice": lambda: nn.Sequential(*[Keeping(accumulate, h=zeros())] * 2).eval(),
    "a buffer that is used twice": lambda: nn.Sequential(*[Keeping(add_to_buffer, buffer=zeros())] * 2).eval(),
    "one under two names": lambda: Keeping(through_two_names, h=(h := zeros()), same=[h]),
}


@pytest.mark.parametrize("name", CARRIED)
def test_a_tensor_that_keeps_its_type_is_state(name, tmp_path):
    module = CARRIED[name]()
    before = contents(module)
    tico.convert(module, (zeros(),)).save(tmp_path / "m.circle")
    assert contents(module) == before
    assert tico.verify(module, tmp_path / "m.circle", (torch.randn(2, 3),)).passed and contents(module) == before
    assert_follows(module, tico.CircleModel.load(tmp_path / "m.circle"))


def test_state_in_an_attribute_stays_on_the_device_and_resets():
    module, x = Keeping(accumulate, h=zeros()), torch.ones(2, 3)
    model = tico.convert(module, (x,), strict=True)
    assert list(open_model(model).state) == ["h"]
    with tico.load(model, "emulator", fallback=False) as session:
        first = [session(x) for _ in range(3)]
        session.reset()
        expected = [module(x) for _ in range(3)]
        torch.testing.assert_close([*first, session(x)], [*expected, expected[0]])


def test_methods_share_state_in_an_attribute():
    class Coder(nn.Module):
        def encode(self, x):
            self.code = x * 2
            return x

        def decode(self, x):
            return x if self.code is None else x + self.code

    module, examples = Coder().eval(), {"encode": (zeros(),), "decode": (zeros(),)}
    module.code = None
    with pytest.raises(tico.ExportError, match=r"changes self\.code from None"):
        tico.convert_methods(module, examples)
    module.code = zeros()
    with tico.load(tico.convert_methods(module, examples), "cpu") as session:
        for name, x in zip(["decode", "encode", "decode", "decode"], torch.randn(4, 2, 3)):
            torch.testing.assert_close(session.run((x,), entry=name), getattr(module, name)(x))


def from_none(m, x):
    m.kept = x if m.kept is None else x + m.kept  # refused
    return m.kept > 100


def first_frame(m, x):
    if not hasattr(m, "kept"):
        m.kept = x  # refused
    return x - m.kept


def history(m, x):
    m.kept.append(x)  # refused
    return sum(m.kept)


def late_history(m, x):
    m.kept.append(x)  # refused
    return x if len(m.kept) < 10 else m.kept[-10]


def in_a_dict(m, x):
    m.kept["last"] = x + m.kept.get("last", 0)  # refused
    return m.kept["last"]


def late_counter(m, x):
    m.kept += 1  # refused
    return x if m.kept < 1000 else -x


def late_index(m, x):
    y = x * 1
    y[:, m.kept // 50] = 0
    m.kept += 1  # refused
    return y


def drawn(m, x):
    return x * m.kept.random()  # refused


def flag(m, x):
    y = x * 2 if m.kept else x
    m.kept = False  # refused
    return y


def in_an_array(m, x):
    m.kept[0] += 1  # refused
    return x * float(m.kept[0])


def iterator(m, x):
    return x * next(m.kept)  # refused


def other_dtype(m, x):
    m.buffer_kept = m.buffer_kept + x.mean()  # refused
    return m.buffer_kept * 1


def growing(m, x):
    m.buffer_kept = torch.cat([m.buffer_kept, x])  # refused
    return m.buffer_kept.sum(0)


def in_a_closure():
    kept = 0

    def step(_, x):
        nonlocal kept
        kept += 1  # refused
        return x * kept

    return Keeping(step)


class InTheClass(nn.Module):
    kept = 0

    def forward(self, x):
        InTheClass.kept += 1  # refused
        return x * self.kept


def through_a_view(m, x):
    m.kept.add_(x)
    m.old, old = m.kept, m.old  # refused
    return old * 1


REFUSED = {
    "None": lambda: Keeping(from_none, kept=None),
    "a number that becomes a tensor": lambda: Keeping(from_none, kept=0.0),
    "a tensor that grows by broadcasting": lambda: Keeping(from_none, kept=torch.zeros(1)),
    "a new attribute": lambda: Keeping(first_frame),
    "a list": lambda: Keeping(history, kept=[]),
    "a deque": lambda: Keeping(history, kept=deque(maxlen=2)),
    "a list that matters later": lambda: Keeping(late_history, kept=[]),
    "a dict": lambda: Keeping(in_a_dict, kept={}),
    "a counter that matters later": lambda: nested(late_counter, kept=0),
    "an index that moves later": lambda: Keeping(late_index, kept=0),
    "Python's generator": lambda: Keeping(drawn, kept=random.Random(0)),
    "NumPy's generator": lambda: Keeping(drawn, kept=np.random.default_rng(0)),
    "a flag": lambda: Keeping(flag, kept=True),
    "an array": lambda: Keeping(in_an_array, kept=np.zeros(1)),
    "a buffer's dtype": lambda: Keeping(other_dtype, buffer_kept=torch.tensor(0)),
    "a buffer's shape": lambda: Keeping(growing, buffer_kept=torch.zeros(0, 3)),
    "a closure": in_a_closure,
    "a class attribute": lambda: InTheClass().eval(),
    "shared memory": lambda: Keeping(through_a_view, kept=zeros(), old=zeros()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_that_a_later_call_reads_is_refused(name):
    module, untouched = REFUSED[name](), REFUSED[name]()
    before = contents(module)
    with pytest.raises(tico.ExportError, match=r"kept.*\n.*test_state.py:\d+: .*# refused\n(?s:.*)(zeros|clone)\(\)"):
        tico.convert(module, (zeros(),))
    assert contents(module) == before and InTheClass.kept == 0
    if name != "a class attribute":
        torch.testing.assert_close(module(x := torch.randn(2, 3)), untouched(x.clone()))


def test_a_model_that_sets_itself_up_exports_after_a_call():
    def step(m, x):
        if not m.is_scaled:
            m.layer.weight.data.div_(2)
            m.is_scaled = True
        return m.layer(x)

    module = Keeping(step, layer=nn.Linear(3, 3), is_scaled=False)
    with pytest.raises(tico.ExportError, match="call it once before"):
        tico.convert(module, (zeros(),))
    module(zeros())
    assert_follows(module, tico.convert(module, (zeros(),)))


def test_a_change_to_the_callers_dict_gets_a_warning_unless_it_is_returned():
    def step(_, x):
        x["h"] = x["h"] + 1
        return x

    with pytest.warns(tico.TicoWarning, match="items of its argument x.*return the new values"):
        tico.convert(Keeping(lambda m, x: step(m, x)["h"]), ({"h": zeros()},))
    model = tico.convert(Keeping(step), ({"h": zeros()},))
    torch.testing.assert_close(model({"h": zeros()}), step(None, {"h": zeros()}))


def test_a_shared_buffer_need_not_be_persistent():
    part = Keeping(add_to_buffer)
    part.register_buffer("buffer", zeros(), persistent=False)
    module = nn.Sequential(part, part).eval()
    assert_follows(module, tico.convert(module, (zeros(),)))


def test_two_states_may_get_one_tensor():
    def step(m, x):
        m.b = m.c
        m.a = m.b
        m.c = m.c + x
        return m.a * 2

    module = Keeping(step, a=zeros(), b=zeros(), c=zeros())
    assert_follows(module, tico.convert(module, (zeros(),)))


def test_an_iterator_is_refused():
    with pytest.raises(tico.ExportError, match=r"self\.kept.*\n.*# refused"):
        tico.convert(Keeping(iterator, kept=itertools.count(1)), (zeros(),))


def test_state_with_a_dynamic_dimension_is_refused():
    with pytest.raises(tico.ExportError, match=r"self\.g .*dynamic dimension.*\n.*test_state.py"):
        tico.convert(Keeping(delay, h=zeros(), g=zeros()), (zeros(),), dynamic_shapes=({0: Dim.DYNAMIC},))


def only_written(m, x):
    m.attention = x.softmax(-1)
    m.maps.append(m.attention.detach())
    m.calls += 1
    m.features["x"] = x + 1
    return m.attention * m.features["x"]


def lazily_filled(m, x):
    if m.table is None:
        m.table = torch.arange(3.0).sin()
    if x.dtype not in m.masks:
        m.masks[x.dtype] = torch.ones(3, 3).tril()
    if len(m.buffer) < 3:
        m.register_buffer("buffer", torch.arange(8.0))
    return (x + m.table) @ m.masks[x.dtype] * m.buffer[:3]


def started_afresh(m, x):
    m.parts, m.depth = [], 0
    for _ in range(2):
        m.depth += 1
        m.parts.append(x * m.depth)
    return sum(m.parts)


HARMLESS = {
    "only written": lambda: Keeping(only_written, attention=zeros(), maps=[], calls=0, features={}),
    "lazily filled": lambda: Keeping(lazily_filled, table=None, masks={}, buffer=torch.zeros(1)),
    "started afresh": lambda: Keeping(started_afresh),
    "a recurrent layer": lambda: Keeping(lambda m, x: m.rnn(x[None])[0], rnn=nn.GRU(3, 4)),
    "weight_norm": lambda: Keeping(lambda m, x: m.layer(x), layer=nn.utils.weight_norm(nn.Linear(3, 4))),
    "spectral_norm": lambda: Keeping(lambda m, x: m.layer(x), layer=nn.utils.spectral_norm(nn.Linear(3, 4))),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", HARMLESS)
def test_what_no_later_call_depends_on_is_no_state(name):
    module = HARMLESS[name]()
    before = contents(module)
    model = tico.convert(module, (zeros(),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert contents(module) == before and not open_model(model).state
    assert_follows(module, model, shape=(4, 3))


def test_a_branch_on_state_is_refused():
    def step(m, x):
        m.n += 1
        return x if m.n < 5 else -x

    with pytest.raises(tico.ExportError, match="depends on the values"):
        tico.convert(Keeping(step, n=torch.tensor(0)), (zeros(),))


PLACES = ["m.a", "m.b", "m.buffer", "m.sub.a", "m.sub.buffer", "m.items[0]", "m.table['k']"]
STATEMENTS = [
    "{0} = {1} * 0.5 + y",
    "{0} = y.tanh()",
    "{0}, {1} = {1}, {0}",
    "{0} = {1}",
    "{0} += y",
    "{0}.mul_(0.5)",
    "{0}[1] = y[0]",
    "y = y + {0}",
    "y = {0} - {1}",
]
ODD_STATEMENTS = [
    "m.n += 1; y = y * m.n",
    "m.log.append(y * 1)",
    "y = y + sum(m.log)",
    "m.late = y * 1 if m.late is None else m.late + y",
    "y = y if m.late is None else y + m.late",
]


def random_module(seed):
    choose = random.Random(seed)
    lines = [choose.choice(STATEMENTS).format(*choose.sample(PLACES, 2)) for _ in range(choose.randint(2, 6))]
    for line in choose.sample(ODD_STATEMENTS, choose.choice([0, 0, 2])):
        lines.insert(choose.randint(0, len(lines)), line)
    text = "\n    ".join(["def step(m, x):", "y = x * 1", *lines, f"return y + {choose.choice(PLACES)}"])
    exec(text, scope := {})
    a, b, c, d, e, f, g = (x.clone() for x in torch.randn(7, 2, 3, generator=torch.Generator().manual_seed(seed)))
    sub = Keeping(None, a=f, buffer=g)
    return text, Keeping(scope["step"], a=a, b=b, buffer=c, items=[d], table={"k": e}, sub=sub, n=0, log=[], late=None)


@pytest.mark.parametrize("seeds", [[*range(10), 424], pytest.param(range(10, 300), marks=pytest.mark.slow)])
def test_random_modules_with_state_are_right_or_refused(seeds):
    exported = 0
    for seed in seeds:
        (text, module), (_, reference) = random_module(seed), random_module(seed)
        try:
            model = tico.convert(module, (zeros(),))
        except tico.ExportError as error:
            assert "a later call reads it" in str(error) or "shares memory" in str(error), text
            assert any(odd in text for odd in ODD_STATEMENTS) or "shares memory" in str(error), text
            continue
        exported += 1
        for x in torch.randn(8, 2, 3):
            expected = reference(x)
            torch.testing.assert_close([model(x), module(x)], [expected] * 2, msg=text)
    assert exported > len(seeds) * 0.5


def test_the_advice_for_a_librarys_state_is_not_to_edit_it(tmp_path):
    file = tmp_path / "site-packages" / "vendor" / "layers.py"
    file.parent.mkdir(parents=True)
    file.write_text("def forward(m, x):\n    m.past.append(x)\n    return sum(m.past)\n")
    module = Function(runpy.run_path(str(file))["forward"], unused=nn.Identity()).eval()
    module.past = []
    with pytest.raises(tico.ExportError, match=r"(?s)self.past.*For the code in vendor") as refused:
        tico.convert(module, (torch.ones(2),))
    assert "pass it in" not in str(refused.value)
