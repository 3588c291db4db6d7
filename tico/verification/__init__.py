"""Comparing a file's results with PyTorch's."""
