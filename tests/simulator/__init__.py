"""Real ttnn kernels on a simulated Wormhole. `python -m tests.simulator` sets one up and runs these tests."""
