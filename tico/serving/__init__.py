"""Serving files: an HTTP server with OpenAI's API, and a model class for vLLM."""
