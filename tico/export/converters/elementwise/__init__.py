"""Converters of operators that work on each element alone."""
