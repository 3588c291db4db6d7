"""An export from the command line also runs the emulator, and says what a chip would need."""

import re
from pathlib import Path

import pytest

MODEL = """import torch
from torch import nn

class Spread(nn.Module):
    def forward(self, x):
        return nn.functional.layer_norm(x + {offset}, [32])

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.spread = nn.Linear(32, 32), Spread()
    def forward(self, x):
        return {result}

model, example_inputs = Net(), (torch.randn(4, 32),)
"""


def export(tt_export, *options, offset=0.5, result="self.spread(self.layer(x))"):
    Path("model.py").write_text(MODEL.format(offset=offset, result=result))
    return tt_export("model.py", "-o", "m.circle", *options)


def test_a_model_that_bfloat16_suits_gets_no_warning(tt_export):
    result = export(tt_export)
    assert "On the emulator at bf16 it is within the bounds" in result.stdout and "Warning" not in result.stderr


@pytest.mark.parametrize(
    ("result", "line", "flag"),
    [("self.spread(self.layer(x))", 6, "spread=fp32"), ("torch.layer_norm(self.layer(x) + 999, [32])", 13, "fp32")],
)
def test_the_warning_has_the_line_and_a_flag_that_helps(tt_export, result, line, flag):
    warning = export(tt_export, offset=999, result=result).stderr
    assert f"model.py:{line}" in warning and re.findall(r"--precision (\S+)\.", warning) == [flag]
    assert "Warning" not in export(tt_export, "--precision", flag, offset=999, result=result).stderr


def test_no_flag_is_promised_that_does_not_help(tt_export):
    warning = export(tt_export, result="(self.layer(x) * 3000).round().long() % 2").stderr
    assert "--precision fp32 does not mend it" in warning


def test_no_verify_skips_it(tt_export):
    assert "emulator" not in export(tt_export, "--no-verify", offset=999).output
