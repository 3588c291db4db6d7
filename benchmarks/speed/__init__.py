"""Estimated times on a card: `python -m benchmarks.speed`."""
