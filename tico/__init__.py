"""Export PyTorch models to Circle files, and run them on Tenstorrent hardware through ttnn.

The names here, and those of `tico.passes`, `tico.extend` and `tico.testing`, are the public interface.
Each is imported when first used, so `import tico` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tico._version import __version__
from tico.errors import DeviceError, ExportError, FileFormatError, InputError, TicoError, TicoWarning

if TYPE_CHECKING:
    from tico.calibration.quantization import quantize
    from tico.calibration.search import choose_precision
    from tico.comparison.compare import Tolerance
    from tico.export.convert import convert, convert_from_exported_program, convert_from_pt2
    from tico.export.methods import convert_methods
    from tico.generation.engine.engine import Engine
    from tico.generation.export import convert_for_generation
    from tico.generation.stream import Generation, generate
    from tico.runtime.circle_model import CircleModel
    from tico.runtime.load import load
    from tico.runtime.session import Session
    from tico.serving.asgi import asgi_app
    from tico.tasks.pipeline import Pipeline, pipeline
    from tico.verification.golden import verify

_HOMES = {
    "CircleModel": "tico.runtime.circle_model",
    "Engine": "tico.generation.engine.engine",
    "Generation": "tico.generation.stream",
    "Pipeline": "tico.tasks.pipeline",
    "Session": "tico.runtime.session",
    "Tolerance": "tico.comparison.compare",
    "asgi_app": "tico.serving.asgi",
    "choose_precision": "tico.calibration.search",
    "convert": "tico.export.convert",
    "convert_for_generation": "tico.generation.export",
    "convert_from_exported_program": "tico.export.convert",
    "convert_from_pt2": "tico.export.convert",
    "convert_methods": "tico.export.methods",
    "generate": "tico.generation.stream",
    "load": "tico.runtime.load",
    "pipeline": "tico.tasks.pipeline",
    "quantize": "tico.calibration.quantization",
    "verify": "tico.verification.golden",
}

__all__ = [
    "CircleModel",
    "DeviceError",
    "Engine",
    "ExportError",
    "FileFormatError",
    "Generation",
    "InputError",
    "Pipeline",
    "Session",
    "TicoError",
    "TicoWarning",
    "Tolerance",
    "__version__",
    "asgi_app",
    "choose_precision",
    "convert",
    "convert_for_generation",
    "convert_from_exported_program",
    "convert_from_pt2",
    "convert_methods",
    "generate",
    "load",
    "pipeline",
    "quantize",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in ("extend", "passes", "testing"):
        return import_module(f"tico.{name}")
    raise AttributeError(f"module 'tico' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
