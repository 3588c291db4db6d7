"""Bindings that flatc generates from circle.fbs."""
