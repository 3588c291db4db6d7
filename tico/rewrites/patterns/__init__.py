"""Rewrites that find one ordinary operator in several. Devices apply them when they open a file; export does not."""
