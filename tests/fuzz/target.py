"""What is done with each file. Anything but a TicoError is a finding."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from tico import CircleModel, TicoError, load
from tico.circle import read_model
from tico.circle.reading.memory import peak_bytes
from tico.ir import ops
from tico.ir.dims import as_linear, substitute
from tico.jobs.describe import describe_model
from tico.lowering import lower
from tico.runtime.choice import checked_options
from tico.runtime.inputs import graph_for, sizes_of
from tico.runtime.session import loaded_model
from tico.runtime.structure import unflatten

STORED = Path(__file__).parents[1] / "stored"
SEEDS = sorted(path for suffix in ("circle", "tflite") for path in STORED.rglob(f"*.{suffix}"))

# A file within the limits may rightly need more memory and time than a fuzzer has.
_RUN_BYTES, _LOWER_BYTES = 1 << 20, 1 << 26
_LOOP_SECONDS = 0.05


@contextmanager
def _refusals():
    try:
        yield
    except TicoError as error:
        if "can't allocate memory" in str(error):  # torch met the cap, so the size was not known beforehand
            raise MemoryError from error


def _sizes(entry):
    symbols = (linear[0] for value in entry.graph.inputs for dim in value.shape if (linear := as_linear(dim)))
    return {each.name: max(each.low, min(6, each.high or 6)) for each in symbols}


def _run(model, name, graph, inputs):
    entry = model.entries[name]
    # A session prepares every entry point, and another may be large.
    alone = CircleModel(replace(model, entries={name: entry}))
    with load(alone, "cpu", timeout=_LOOP_SECONDS) as session:
        session(**{p.name: unflatten(p.tree, inputs) for p in entry.parameters})
        for tensor, value in zip(loaded_model(session).run(entry, inputs), graph.outputs, strict=True):
            shape = tuple(map(max, tensor.shape, value.shape)) if value.made_by(ops.TRIM) else tensor.shape
            assert (shape, tensor.dtype) == (value.shape, value.dtype.to_torch()), "a result of another type"


def exercise(content, fold=True):
    """Open, describe, run and lower. Returns the stages that were passed."""
    passed = []
    with _refusals(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = read_model(memoryview(content), "the file", fold=fold)
        passed.append("opened")
        describe_model(model, "the file", graph=True).encode()
        for name, entry in model.entries.items():
            sizes = _sizes(entry)
            if any(min(substitute(x.shape, sizes), default=0) < 0 for x in entry.graph.inputs):
                continue  # there are no such tensors to call it with
            if (needed := peak_bytes(entry.graph.copy(sizes))) > _LOWER_BYTES:
                continue
            inputs = [torch.ones(substitute(x.shape, sizes), dtype=x.dtype.to_torch()) for x in entry.graph.inputs]
            graph = graph_for(entry, sizes_of(entry, inputs))
            with _refusals():
                if needed <= _RUN_BYTES:
                    _run(model, name, graph, inputs)
                    passed.append("ran")
            lower(graph, checked_options(model), model.state)
            passed.append("lowered")
    return set(passed)
