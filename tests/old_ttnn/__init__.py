"""Real ttnn kernels on a simulated Wormhole. `python -m tests.old_ttnn` sets one up and runs these tests."""
