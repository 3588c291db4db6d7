"""Converters of operators on images: convolutions, pools, padding and resizing."""
