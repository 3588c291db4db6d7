"""Run the file of small_cnn.py from Python, and compare it with PyTorch.

python samples/run_small_cnn.py small_cnn.circle
"""

import sys

import torch
from small_cnn import SmallCnn

import tico

torch.manual_seed(0)  # the command line's seed, so these are the weights in the file
module, image = SmallCnn().eval(), torch.randn(1, 3, 32, 32)

with tico.load(sys.argv[1], device="emulator") as session:
    print("Class on the emulator:", int(session(image).argmax()), "and in PyTorch:", int(module(image).argmax()))
    print("ttnn calls: {calls}, operators on the host: {host_ops}".format(**session.report()))

report = tico.verify(module, sys.argv[1], (image,), device="emulator")
print(report)
sys.exit(not report.passed)
