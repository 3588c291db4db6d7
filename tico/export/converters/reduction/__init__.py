"""Converters of operators that work along an axis: reductions, scans and sorting."""
