"""Passes over a finished list of calls: their order, their memory, and what the host checks before a run."""
