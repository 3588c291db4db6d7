"""What placement does for convolutions: the input's folds, batches in parts, and the average at the end."""

import random

import pytest
import torch
from torch import nn, randn

import tico
from tests.lowering.harness import Net, assert_close, check, ideal_emulator
from tests.lowering.place.blocks import Bottleneck, Classifier
from tico.devices.ttnn.emulator.formats import float32_everywhere
from tico.lowering import lower
from tico.lowering.place import batches
from tico.program.cost.estimate import estimate
from tico.program.settings import Settings
from tico.program.specs import DRAM, L1, TILE
from tico.program.steps import Upload
from tico.runtime.session import loaded_model


def exactly(module, *inputs, **options):
    """The Program, which without any rounding has to give PyTorch's numbers."""
    model = tico.convert(module.eval(), inputs)
    with ideal_emulator(), float32_everywhere(), tico.load(model, "emulator", fallback=False, **options) as session:
        assert_close(session(*inputs), module(*inputs), 1e-5)
        return loaded_model(session).latest_runner().program


def uploads(program):
    return [step for step in program.steps if isinstance(step, Upload)]


@pytest.mark.parametrize(
    ("layer", "shape", "channels", "kernel"),
    [
        (nn.Conv2d(3, 8, 7, 2, 3), (2, 3, 48, 64), 24, (2, 4)),
        (nn.Conv2d(3, 8, 3, 2, 1), (1, 3, 64, 66), 24, (1, 2)),
        (nn.Conv2d(3, 8, 3, 2), (1, 3, 65, 67), 3, (3, 3)),
        (nn.Conv2d(3, 8, 3, padding=1), (3, 3, 40, 40), 9, (1, 3)),
        (nn.Conv2d(12, 8, (5, 3), padding=(1, 0)), (1, 12, 64, 64), 24, (3, 3)),
        (nn.Conv2d(1, 8, (4, 11), (1, 4), (0, 2)), (2, 1, 40, 64), 16, (1, 4)),
        (nn.Conv2d(4, 8, 3, 2, 1, groups=2), (1, 4, 64, 64), 4, (3, 3)),
        (nn.Conv2d(3, 8, 3, 2, 2, dilation=2), (1, 3, 64, 64), 3, (3, 3)),
        (nn.Conv1d(1, 8, 10, 5), (2, 1, 4000), 5, (1, 2)),
        (nn.Conv1d(40, 8, 3, padding=1), (1, 40, 4100), 40, (1, 3)),
    ],
    ids=str,
)
def test_an_input_image_arrives_folded_and_in_tiles(layer, shape, channels, kernel):
    program = exactly(layer, randn(shape))
    first = program.calls[0]
    assert (first.function, first.kwargs["kernel_size"]) == ("ttnn.conv2d", kernel)
    assert [(step.result.layout, step.result.shape[3]) for step in uploads(program)] == [(TILE, channels)]


def test_an_emitted_script_folds_it_alike():
    x = randn(2, 3, 48, 64)
    (step,) = uploads(check(nn.Conv2d(3, 8, 7, 2, 3), x))
    folded = eval(step.expression("x")).reshape(2, -1, 32, 2, 2, 3, 2)
    # Line 2 is the first after the padding. Its pixels hold those of the next line last.
    assert torch.equal(folded[:, 2, :, 1, 0, :, 1], x[:, :, 3, ::2].mT)


def branching(m, x, y):
    early = m.stem(x).relu()
    late = m.second(torch.cat([m.first(early) + y, early * m.gain], 1))
    return early.amax((2, 3)), nn.functional.max_pool2d(late, 2), late.mean((2, 3))


@pytest.mark.parametrize("seed", range(6))
def test_any_sizes_of_parts_give_the_same_result(seed, monkeypatch):
    pick = random.Random(seed)

    def some_sizes(chain, batch, *rest):
        cuts = sorted(pick.sample(range(len(chain) + 1), 2))
        sizes = [pick.choice([1, 2, 4]), *pick.choices([1, 2, 4, batch], k=2)]
        return [sizes[sum(place >= cut for cut in cuts)] for place in range(len(chain))]

    monkeypatch.setattr(batches, "_cheapest_sizes", some_sizes)
    torch.manual_seed(seed)
    side = pick.choice([14, 16])
    layers = {"stem": nn.Conv2d(3, 8, 3, 2, 1), "first": Bottleneck(8, 4), "second": nn.Conv2d(16, 8, 3, padding=1)}
    module = Net(branching, gain=randn(8, 1, 1), **layers)
    program = exactly(module, randn(7, 3, 2 * side, 2 * side), randn(7, 8, side, side))
    assert min(call.kwargs["batch_size"] for call in program.calls if call.function == "ttnn.conv2d") < 7


def test_a_batch_that_does_not_fit_in_l1_runs_in_parts_that_do():
    with torch.device("meta"):
        module = Classifier(64, 7)
    model = tico.convert(module.to_empty(device="cpu"), (torch.zeros(16, 3, 224, 224),))._model
    placed, plain = (lower(model.main.graph.copy(), Settings(optimize=optimize)) for optimize in (True, False))
    assert [step.rows for step in uploads(placed)] == [(0, 4), (4, 8), (8, 12), (12, 16)]
    assert all(call.results[0].memory is not DRAM for call in placed.calls if call.function == "ttnn.conv2d")
    assert 4 * estimate(placed, Settings().target)["seconds"] < estimate(plain, Settings().target)["seconds"]


def test_the_images_of_a_batch_are_averaged_in_l1():
    torch.manual_seed(0)
    program = exactly(Classifier(16, 3), randn(3, 3, 56, 56))
    assert [call.results[0].memory for call in program.calls if call.function == "ttnn.mean"] == [L1]
