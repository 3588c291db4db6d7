"""The campaign's cases. Each has a name that says how to make it again, and runs on an open simulator."""

import copy
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import tico
from tests.campaign.excerpts import excerpt
from tests.campaign.layers import FAMILIES, randn
from tests.generation import tiny
from tests.witness.test_witnesses import ROWS
from tests.zoo import ZOO
from tico.circle_model import open_model
from tico.generation.tokens import decode, prefill
from tico.ledger import kind_of
from tico.lowering import lower
from tico.runtime.backend import Options
from tico.runtime.executor import Executor
from tico.runtime.program_backend import SimulatorBackend
from tico.runtime.store import Store
from tico.runtime.structure import bind
from tico.verification.kernels import CallChecker, checking_calls

BOUNDS = {"fp32": 0.004, "bf16": 0.03, "bfp8": 0.05}
"""On the relative L2 distance of a whole model from PyTorch. Each of its calls is checked too."""
DECODING_BOUND = 0.05


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable
    """From the simulator and the kinds confirmed on it to the calls' checks, and what else is wrong."""
    chips: int = 1


def run_program(program, device):
    store, checker = Store(device), CallChecker(device.arch)
    store.watcher = checker
    Executor(program, store)([])
    return checker.checks, ""


def _row(row, device, confirmed):
    return run_program(row.build()[0], device)


def _failure(results, expected, bound):
    for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        error, size = (result.double() - wanted.double()).norm(), wanted.double().norm()
        if not error <= bound * size * wanted.is_floating_point():
            return f"the model is {error / size:.3g} from PyTorch"
    return ""


def _in_session(model, device, use, **options):
    """On the campaign's own simulator, which takes seconds to start."""
    with (
        mock.patch.object(SimulatorBackend, "open_device", lambda *_: device),
        mock.patch.object(device, "close"),
        tico.load(model, "simulator", fallback=False, **options) as session,
        checking_calls(session) as checks,
        torch.no_grad(),
    ):
        return checks, use(session)


def _model(module, inputs, precision, device, **options):
    def use(session):
        return _failure(session(*inputs), module(*copy.deepcopy(inputs)), BOUNDS[precision])

    return _in_session(tico.convert(module.eval(), tuple(inputs)), device, use, precision=precision, **options)


def layer_of(family, number):
    build, _, precisions = FAMILIES[family]
    torch.manual_seed(number)
    return *build(random.Random(f"{family}/{number}")), precisions[number % len(precisions)]


def _layer(family, number, device, confirmed):
    return _model(*layer_of(family, number), device)


DECODERS = [
    (32, 4, 2, 32), (64, 9, 3, 256), (64, 32, 8, 64), (128, 4, 4, 128), (160, 2, 1, 32), (192, 2, 2, 32),
    (224, 2, 1, 32), (256, 2, 1, 64), (96, 2, 2, 96), (32, 40, 8, 32),
]  # fmt: skip
"""The head size, the query heads, the key heads and the cache's size."""


def _decoder(size, heads, key_heads, room, device, confirmed):
    sizes = dict(head_dim=size, num_attention_heads=heads, num_key_value_heads=key_heads, hidden_size=heads * 8)
    module = tiny.model("llama", num_hidden_layers=1, initializer_range=0.05, **sizes)
    ids, prompt = torch.randint(2, 250, (min(room, 140),)), min(room, 140) - 2

    def use(session):
        logits = [prefill(session, ids[:prompt].tolist())]
        logits += [decode(session, int(ids[place]), place) for place in range(prompt, len(ids))]
        return _failure(logits, list(module(ids[None]).logits[0, prompt - 1 :]), DECODING_BOUND)

    return _in_session(tico.convert_for_generation(module, tiny.tokenizer(), room), device, use)


def _mesh(parallel, precision, device, confirmed):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    return _model(module, [randn(6, 64)], precision, device, mesh=(1, 2), parallel=parallel)


def _zoo(make, device, confirmed):
    """The first call of each kind that no earlier case has confirmed, with the model's own numbers."""
    module, args, kwargs = make()
    model = open_model(tico.convert(module, args, kwargs))
    program = lower(model.main.graph, Options(arch=device.arch), model.state)
    firsts = {kind_of(call): call for call in reversed(program.calls)}
    wanted = [call for kind, call in firsts.items() if kind is not None and kind not in confirmed]
    return run_program(excerpt(program, bind(model.main, args, kwargs), wanted, device.arch), device)


def _witness_rows():
    """One row of each kind."""
    firsts, numbers = {}, Counter()
    for row in ROWS:
        numbers[row.function] += 1
        name = f"call/{row.function.rpartition('.')[2]}/{numbers[row.function]}"
        firsts.setdefault(kind_of(row.build()[1]), Case(name, partial(_row, row)))
    return [case for kind, case in firsts.items() if kind is not None]


def all_cases(arch, scale=1):
    """The families take turns, so that a campaign that is cut short has some of each. The zoo comes last."""
    groups = [
        [Case(f"{family}/{number}", partial(_layer, family, number)) for number in range(round(count * scale))]
        for family, (_, count, _) in FAMILIES.items()
    ]
    groups.append([Case(f"decoder/{'x'.join(map(str, sizes))}", partial(_decoder, *sizes)) for sizes in DECODERS])
    cases = [case for turn in zip_longest(*groups) for case in turn if case] + _witness_rows()
    if arch == "wormhole":  # ttsim cannot connect two Blackholes
        meshes = ("data", "bf16"), ("tensor", "bf16"), ("tensor", "fp32")
        cases += [Case(f"mesh/{'/'.join(mesh)}", partial(_mesh, *mesh), chips=2) for mesh in meshes]
    cases += [Case(f"zoo/tiny-{name}", partial(_zoo, model.tiny)) for name, model in ZOO.items()]
    return cases + [Case(f"zoo/{name}", partial(_zoo, model.real)) for name, model in ZOO.items()]
