"""Graph to Program. Nothing in this package imports ttnn."""
