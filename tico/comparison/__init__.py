"""Holding a model's results to the expected ones: the bounds, the golden file, and a trial run."""
