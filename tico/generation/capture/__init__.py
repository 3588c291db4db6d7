"""Tracing a language model of transformers around a paged cache, without knowing its architecture."""
