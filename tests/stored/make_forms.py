"""Write the stored files with branches, loops and selections: `python -m tests.stored.make_forms`.

A file that exists is never written again.
"""

from pathlib import Path

import torch

import tico
from tests.forms import control_cases, size_cases
from tests.stored.make_features import store


def recurrence():
    calls = [(torch.randn(steps, 2, 3),) for steps in (4, 7)]
    return torch.nn.LSTM(3, 4, bidirectional=True).eval(), calls, ({0: torch.export.Dim("steps")},)


FILES = {
    "branch": control_cases.two_heads,
    "loop": control_cases.newton,
    "nested": control_cases.branch_in_a_loop,
    "dynamic_control": control_cases.dynamic_sizes,
    "recurrence": recurrence,
    "selection": size_cases.detections,
    "checked": size_cases.largest_and_all,
}

if __name__ == "__main__":
    for name, case in FILES.items():
        torch.manual_seed(0)
        module, calls, *shapes = case()
        model = tico.convert(module, calls[0], None, *shapes)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            store(Path(__file__).with_name("v2") / f"{name}.circle", model, [(args, module) for args in calls[:2]])
