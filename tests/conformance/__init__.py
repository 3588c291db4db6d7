"""PyTorch's own OpInfo samples, through the written file. `python -m tests.conformance` runs them all."""
