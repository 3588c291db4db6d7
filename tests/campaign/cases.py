"""The campaign's cases. Each has a name that says how to make it again, and runs on an open simulator."""

import copy
import random
from collections.abc import Callable
from contextlib import contextmanager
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
from tests.campaign.shapes import CAUSAL, SEQ2SEQ
from tests.experts import mixtures
from tests.forms import control_cases, flex_cases, size_cases
from tests.forms.judge import assert_runs, expected_of
from tests.generation import paged_cases, tiny
from tests.lowering import kernel_cases
from tests.lowering.place.blocks import Classifier
from tests.lowering.sizes.test_large import SMALLEST
from tests.program.witness.test_witnesses import ROWS
from tests.quantized import test_other_tools
from tests.tasks.stored import stored
from tests.tasks.tiny import TEXTS, picture
from tests.zoo import ZOO
from tico.devices.backend import Options
from tico.devices.ttnn.backend import SimulatorBackend
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.generation.tokens import decode, prefill
from tico.ir import TensorData
from tico.lowering import lower
from tico.lowering.mesh import vocabulary
from tico.lowering.place import batches
from tico.program.calls import FUNCTIONS
from tico.program.cost.launches import cycles_of_call
from tico.program.ledger import entries, kind_of
from tico.program.specs import TILE, DataType
from tico.program.target import target_of
from tico.runtime.circle_model import open_model
from tico.runtime.structure import bind
from tico.verification.kernels import CallChecker

BOUNDS = {"fp32": 0.004, "bf16": 0.03, "bfp8": 0.05, "fast": 0.05, "bfp4": 0.3}
"""On the relative L2 distance of a whole model from PyTorch. Each of its calls is checked too."""
FORMS = control_cases.CASES | size_cases.CASES | flex_cases.CASES
_DECODING_BOUND = 0.04
"""Decode attention with few heads loses 0.02 by itself, to an approximate exp that cannot be turned off."""
_MIXTURES = [("qwen3_moe", count, precision) for count in (1, 4, 300) for precision in ("bf16", "fast")]
_MIXTURES += [("gpt_oss", 1, "bf16"), ("gpt_oss", 4, "bf16"), ("deepseek_v3", 4, "bf16")]
"""With a lane for each choice, with unused experts skipped, and with all of them computed."""
_AMONG_MOVES = ("convolution", "convolution_1d", "pool")
"""The moves around these take longer to compile than they do, so two of three cases are without them."""
_ONE_LAYER = dict(num_hidden_layers=1)
_BATCHES = {
    "batch": ("llama", _ONE_LAYER | dict(head_dim=64), "bf16"),
    "window": ("mistral", _ONE_LAYER, "bf16"),
    "experts": ("qwen3_moe", _ONE_LAYER, "bf16"),
    "fast": ("llama", _ONE_LAYER | dict(head_dim=64), "fast"),
    **{
        f"wide/{kind}/{precision}": (kind, tiny.WIDE[kind], precision)
        for kind in tiny.WIDE
        for precision in ("bf16", "fast")
    },
}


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


@contextmanager
def _on(device):
    """Sessions on the simulator take the campaign's own, which is slow to start, and have their calls checked."""
    checker = CallChecker(device.arch)

    class Checked(SimulatorBackend):
        def __init__(self, model, options):
            super().__init__(model, options)
            self._store.watcher = checker

        def open_device(self, options):
            return device

    with mock.patch(f"{SimulatorBackend.__module__}.SimulatorBackend", Checked), mock.patch.object(device, "close"):
        yield checker.checks


def _model(module, inputs, precision, device, **options):
    model = tico.convert(module.eval(), tuple(inputs))
    with _on(device) as checks, tico.load(model, "simulator", precision, fallback=False, **options) as session:
        return checks, _failure(session(*inputs), module(*copy.deepcopy(inputs)), BOUNDS[precision])


def _form(case, device, confirmed):
    torch.manual_seed(0)
    module, calls, *shapes = case()
    model, expected = tico.convert(module, calls[0], None, *shapes), expected_of(module, calls)
    with _on(device) as checks:
        try:
            assert_runs(model, calls, expected, "simulator", BOUNDS["bf16"])
        except AssertionError:
            return checks, "the model differs from PyTorch"
    return checks, ""


def _new_in_form(case, device, confirmed):
    """Only the calls whose kind the ledger lacks. A selection takes many small ones."""
    torch.manual_seed(0)
    module, calls, *_ = case()
    known = {entry.kind for entry in entries() if entry.chip == device.arch}
    return _zoo(lambda: (module, calls[0], {}), "bf16", device, confirmed | known)


def _limit(case, device, confirmed):
    with _on(device) as checks:
        try:
            case.check("simulator", device.arch)
        except AssertionError as error:
            return checks, " ".join(f"the model differs from PyTorch. {error}".split())
    return checks, ""


def _calls_of(module, args, kwargs, precision, device, choose):
    """Some of a model's calls, with the numbers that they have in it."""
    model = open_model(tico.convert(module.eval(), tuple(args), kwargs))
    program = lower(model.main.graph, Options(precision, arch=device.arch), model.state)
    inputs = bind(model.main, args, kwargs)
    return run_program(excerpt(program, inputs, choose(program.calls), device.arch), device)


def layer_of(family, number, arch):
    """The module, its inputs and its precision. Each chip gets other cases."""
    build, _, precisions = FAMILIES[family]
    torch.manual_seed(number)
    return *build(random.Random(f"{family}/{number}/{arch}")), precisions[number % len(precisions)]


def _layer(family, number, device, confirmed):
    module, inputs, precision = layer_of(family, number, device.arch)
    if family not in _AMONG_MOVES or number % 3 == 0:
        return _model(module, inputs, precision, device)
    return _calls_of(module, inputs, {}, precision, device, lambda calls: filter(_computes, calls))


def _computes(call):
    return not FUNCTIONS[call.function].exact


def _llama(device, confirmed):
    """Through the two signatures. The prompt's second block starts inside a page."""
    module, ids = tiny.model("llama", num_hidden_layers=1, head_dim=64, initializer_range=0.05), torch.arange(2, 74)
    model = tico.convert_for_generation(module, tiny.tokenizer(), len(ids))
    with _on(device) as checks, tico.load(model, "simulator", fallback=False) as session:
        logits = [prefill(session, ids[:70].tolist()), *(decode(session, int(ids[n]), n) for n in (70, 71))]
    return checks, _failure(logits, list(module(ids[None]).logits[0, 69:]), _DECODING_BOUND)


def _batch(kind, sizes, precision, device, confirmed, **options):
    """Four sequences on both sides of a page, a window and a chunk. A wide layer is slow, and gets two."""
    lengths = (2, 33) if sizes in tiny.WIDE.values() else (2, 31, 33, 140)
    module = tiny.model(kind, **{"initializer_range": 0.05} | sizes)
    model = open_model(tico.convert_for_generation(module, tiny.tokenizer(), 64))
    with _on(device) as checks:
        actual, expected = tiny.forced_logits(module, model, lengths, "simulator", precision=precision, **options)
    return checks, _failure([actual], [expected], max(_DECODING_BOUND, BOUNDS[precision]))


def _new_in_shapes(make, precision, device, confirmed):
    """Of each shape that an Engine runs, the kinds that the ledger lacks. The cache is full of noise."""
    torch.manual_seed(0)
    (model, shapes), checks = make(), []
    known = confirmed | {entry.kind for entry in entries() if entry.chip == device.arch}
    noise = {key: TensorData(torch.randn(data.shape)) for key, data in model.state.items()}
    for entry, inputs in shapes:
        program = lower(entry.graph.copy(), Options(precision, arch=device.arch), noise)
        if wanted := new_kinds(known, device.arch, program.calls):
            known |= set(map(kind_of, wanted))
            checks += run_program(excerpt(program, inputs, wanted, device.arch), device)[0]
    return checks, ""


def _llama_on_two_chips(device, confirmed):
    """Its embedding is split too, as a large one would be."""
    with mock.patch.object(vocabulary, "_MOST_OF_DRAM", 0):
        return _batch(*_BATCHES["batch"], device, confirmed, mesh=(1, 2), parallel="tensor")


def _paged(number, device, confirmed):
    """Attention over pages alone, with random sizes."""
    precision = "fast" if number % 3 == 2 else "bf16"
    module, calls = paged_cases.random_case(random.Random(f"paged/{number}/{device.arch}"))
    with _on(device) as checks:
        actual, expected = paged_cases.results(module, calls, "simulator", precision=precision)
    return checks, _failure(actual, expected, _DECODING_BOUND)


def _mesh(parallel, precision, device, confirmed):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    return _model(module, [randn(6, 64)], precision, device, mesh=(1, 2), parallel=parallel)


def _experts(family, count, precision, device, confirmed, **options):
    x = mixtures.tokens(count).bfloat16().float()  # so that rounding the input changes no choice
    return _model(mixtures.block(family), [x], precision, device, **options)


def _task(name, device, confirmed):
    """A stored file, in a bucket of one row and in one of eight."""
    path, inputs = stored(name)[0], [picture()] * 3 if name == "classify_images" else TEXTS[:3]
    calls = [(TEXTS[1], part) if name == "rerank" else (part,) for part in (inputs[-1:], inputs)]

    def numbers(run):
        answers = [run(*call) for call in calls]
        if run.task != "classify":
            return answers
        by_label = [sorted(labels, key=lambda one: one["label"]) for answer in answers for labels in answer]
        return [torch.tensor([one["score"] for one in labels]) for labels in by_label]

    with tico.pipeline(path, "cpu") as run:  # the tests hold this to transformers
        expected = numbers(run)
    with _on(device) as checks, tico.pipeline(path, "simulator", fallback=False) as run:
        return checks, _failure(numbers(run), expected, BOUNDS["bf16"])


def _dynamic_int8(device, confirmed):
    torch.manual_seed(0)
    module = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 5)))
    return _model(module, [randn(2, 6)], "bf16", device)


def _int4_weights(device, confirmed):
    """The tests hold the file on cpu to PyTorch and to LiteRT."""
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).eval(), randn(4, 64)
    model = tico.quantize(tico.convert(module, (x,)), "int4")
    with _on(device) as checks, tico.load(model, "simulator", fallback=False) as session:
        return checks, _failure(session(x), model(x), BOUNDS["bfp8"])


def _integer_file(name, device, confirmed):
    x, expected = test_other_tools.stored(name)
    with _on(device) as checks, tico.load(test_other_tools.FOLDER / name, "simulator", fallback=False) as session:
        steps = int((session(x).int() - expected.int()).abs().max())
    return checks, f"the model is {steps} steps from its own runtime" * (steps > 1)


def new_kinds(confirmed, arch, calls):
    """The quickest call of each kind that is not among `confirmed`."""
    quickest = sorted(calls, key=lambda call: cycles_of_call(call, target_of(arch)), reverse=True)
    return [call for kind, call in {kind_of(call): call for call in quickest}.items() if kind not in {None, *confirmed}]


def _zoo(make, precision, device, confirmed):
    """The kinds that no earlier case has confirmed, with the model's own numbers."""
    return _calls_of(*make(), precision, device, partial(new_kinds, confirmed, device.arch))


def _sixteen_images():
    module, args, kwargs = ZOO["resnet50"].real()
    return module, args, {"pixel_values": torch.randn(16, *kwargs["pixel_values"].shape[1:])}


def _in_parts(device, confirmed):
    """A batch that is small enough for the simulator, split as a large one would be."""

    def sizes(chain, batch, *rest):
        return [1 if place < 6 else batch for place in range(len(chain))]

    torch.manual_seed(0)
    with mock.patch.object(batches, "_cheapest_sizes", sizes):
        return _model(Classifier(16, 7), [randn(2, 3, 96, 96)], "bf16", device)


def _witness_rows():
    """One row for each function with each set of formats and layouts. The random models bring the other paths."""
    firsts = {}
    for row in ROWS:
        if kind_of(row.build()[1]) is not None:
            name = row.function.rpartition(".")[2]
            formats = [*(x.dtype for x in row.operands), *(x for x in row.args if isinstance(x, DataType))]
            words = dict.fromkeys(x.name.lower() for x in (*formats, row.operands[0].layout) if x is not TILE)
            firsts.setdefault("/".join(["call", name, *words]), row)
    return [Case(name, partial(_row, row)) for name, row in firsts.items()]


def all_cases(arch, scale=1):
    """The families take turns, so that a campaign that is cut short has some of each. The zoo comes last."""
    groups = [
        [Case(f"{family}/{number}", partial(_layer, family, number)) for number in range(round(count * scale))]
        for family, (_, count, _) in FAMILIES.items()
    ]
    cases = [case for turn in zip_longest(*groups) for case in turn if case] + _witness_rows()
    cases += [Case(f"limit/{name}", partial(_limit, case)) for name, case in kernel_cases.CASES.items()]
    cases += [Case(f"size/{name}", partial(_limit, case)) for name, (case, _) in SMALLEST.items()]
    cases += [Case(f"form/{name}", partial(_form, case)) for name, case in FORMS.items()]
    cases += [Case(f"new-in-form/{name}", partial(_new_in_form, case)) for name, case in FORMS.items()]
    cases += [Case(f"task/{name}", partial(_task, name)) for name in ("embed", "rerank", "classify_images")]
    cases += [Case("quantized/dynamic", _dynamic_int8), Case("quantized/weights", _int4_weights)]
    cases += [Case(f"quantized/{name}", partial(_integer_file, name)) for name in test_other_tools.IN_BYTES[:2]]
    cases.append(Case("generation/llama", _llama))
    cases += [Case(f"experts/{'/'.join(map(str, case))}", partial(_experts, *case)) for case in _MIXTURES]
    cases += [Case(f"generation/{name}", partial(_batch, *case)) for name, case in _BATCHES.items()]
    cases += [Case(f"seq2seq/{name}", partial(_new_in_shapes, make, "bf16")) for name, make in SEQ2SEQ.items()]
    for precision in ("bf16", "fast"):
        cases += [
            Case(f"engine/{name}/{precision}", partial(_new_in_shapes, CAUSAL[name], precision)) for name in CAUSAL
        ]
    cases += [Case(f"paged/{number}", partial(_paged, number)) for number in range(round(12 * scale))]
    if arch == "wormhole":  # ttsim cannot connect two Blackholes
        cases.append(Case("mesh/experts", partial(_experts, "qwen3_moe", 4, "bf16", mesh=(1, 2), parallel="tensor"), 2))
        cases.append(Case("mesh/llama", _llama_on_two_chips, chips=2))
        meshes = ("data", "bf16"), ("tensor", "bf16"), ("tensor", "fp32")
        cases += [Case(f"mesh/{'/'.join(mesh)}", partial(_mesh, *mesh), chips=2) for mesh in meshes]
    cases.append(Case("parts/classifier", _in_parts))
    models = {f"tiny-{name}": model.tiny for name, model in ZOO.items()}
    models |= {name: model.real for name, model in ZOO.items()} | {"resnet50-16": _sixteen_images}
    cases += [Case(f"zoo/{name}", partial(_zoo, make, "bf16")) for name, make in models.items()]
    return cases + [Case(f"zoo/fast/{name}", partial(_zoo, make, "fast")) for name, make in models.items()]
