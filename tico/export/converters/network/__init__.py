"""Converters of matrix products, attention, norms and recurrent layers."""
