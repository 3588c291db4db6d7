"""Texts and images in, answers out: what comes before and after a model, and travels in its file."""
