"""Holding a model to PyTorch over several calls, on each kind of device."""

import copy
import io
import warnings

import torch
from torch.utils._pytree import tree_leaves

import tico
from tests.lowering.harness import assert_close
from tico.circle import read_model, write_model
from tico.runtime.circle_model import open_model


def reopened(model, **options):
    write_model(open_model(model), file := io.BytesIO(), **options)
    return tico.CircleModel(read_model(file.getbuffer(), "the model"))


def expected_of(module, calls):
    """`torch.cond` compiles its branches on every new call, unless it is told to run them as they are."""
    reference = copy.deepcopy(module)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [copy.deepcopy(reference(*copy.deepcopy(args))) for args in calls]


def as_tensors(result):
    return [torch.as_tensor(leaf) for leaf in tree_leaves(result)]


def assert_runs(model, calls, expected, device, tolerance=0.02, **options):
    """No operator may fall back. Returns the report."""
    with tico.load(model, device, fallback=False, **options) as session:
        for args, wanted in zip(calls, expected, strict=True):
            results, wanted = as_tensors(session(*copy.deepcopy(args))), as_tensors(wanted)
            if device in ("cpu", "litert"):
                torch.testing.assert_close(results, wanted, atol=1e-5, rtol=1e-4, equal_nan=True)
            elif device != "mock":
                assert_close([x.nan_to_num(7) for x in results], [x.nan_to_num(7) for x in wanted], tolerance)
        return None if device == "simulator" else session.report()  # which would run it again there
