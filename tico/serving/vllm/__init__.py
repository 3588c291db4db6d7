"""Serving a generation file in vLLM, through Tenstorrent's plugin. Nothing here imports vLLM."""
