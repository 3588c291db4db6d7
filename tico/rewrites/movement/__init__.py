"""Rewrites that merge, move or drop reshapes, transposes, broadcasts and slices."""
