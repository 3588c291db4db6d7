"""Tiled weights that are kept on disk between runs."""
