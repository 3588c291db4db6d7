"""Quantised checkpoints of Hugging Face models, read without the libraries and the GPU that they were made for."""
