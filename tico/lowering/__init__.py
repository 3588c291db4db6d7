"""Graph to Program. Nothing in this package imports ttnn. docs/lowering.md describes the stages."""

from tico.lowering.pipeline import lower

__all__ = ["lower"]
