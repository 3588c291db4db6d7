"""Quantised models of PyTorch, brought to the form that `tico.ir.quantized` describes."""
