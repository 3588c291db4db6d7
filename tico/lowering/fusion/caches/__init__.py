"""Fusions that write to a key-value cache and attend to it."""
