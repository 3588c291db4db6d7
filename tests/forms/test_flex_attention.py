"""`flex_attention`."""

from functools import cache

import pytest
import torch

import tico
from tests.forms.flex_cases import CASES
from tests.forms.judge import assert_runs, expected_of, reopened
from tests.forms.test_control import DEVICES
from tests.lowering.harness import program_of
from tests.support import operators

NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name != "causal_with_shared_keys")) for name in CASES]


@cache
def exported(name):
    torch.manual_seed(0)
    module, calls, *shapes = CASES[name]()
    return reopened(tico.convert(module, calls[0], None, *shapes)), calls, expected_of(module, calls)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_it_gives_what_pytorch_gives(name, device):
    assert_runs(*exported(name), device)


@pytest.mark.parametrize("name", NAMES)
def test_a_mask_or_a_bias_keeps_it_one_operator(name):
    assert operators(exported(name)[0])["ATTENTION"] == (name not in ("soft_cap", "log_sum_exp"))


def test_a_causal_mask_becomes_the_kernel_s_own():
    (call,) = program_of(exported("causal_with_shared_keys")[0]).calls
    assert call.kwargs["is_causal"] and "attn_mask" not in call.kwargs
