"""From a PyTorch module to a Model: capture, passes, converters, rewrites."""
