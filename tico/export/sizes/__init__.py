"""Sizes that depend on values. Converters take them for dynamic dimensions, and the tensors are then padded."""
