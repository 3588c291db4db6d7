"""Images: reading them as people have them, and sizing them with the processor's settings in the file."""

import io
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tico.errors import ExportError, FileFormatError, InputError
from tico.ir import Model
from tico.ir.dims import is_static
from tico.support.files import map_file
from tico.tasks.buckets import Buckets, for_images
from tico.tasks.one_pass import Parts
from tico.tasks.pretrained import Pretrained, import_transformers
from tico.tasks.registry import TOPIC
from tico.tasks.task import Job, require_intact

_PROCESSORS = (
    *("Beit", "Bit", "ChineseCLIP", "CLIP", "ConvNext", "DeiT", "DINOv3ViT", "Donut", "EfficientNet", "Levit"),
    *("MobileNetV1", "MobileNetV2", "MobileViT", "Perceiver", "PoolFormer", "Pvt", "RTDetr", "Segformer", "Siglip"),
    *("TextNet", "ViT"),
)
"""The image processors of transformers that a file may name. They only compute; some others download or start OCR."""
_MODES = {1: "L", 3: "RGB"}
"""By the number of channels."""
_LARGEST_SIDE = 8192
_LEAST_CROP = 0.25
_LONGEST_ASPECT = 200
"""Most processors scale the short side, so the long one of a thin strip would fill the memory."""


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise InputError('Images need Pillow. In the checkout, run: pip install ".[hf]"') from error
    return Image


def _in_8_bits(image: Any) -> Any:
    """Pillow's own conversion would clip all above 255 to white. A wide format may also hold just 8 bits."""
    values, tops = np.asarray(image), (1, 255) if image.mode == "F" else (255, 65535)
    if (top := next((top for top in tops if 0 <= values.min() <= values.max() <= top), None)) is None:
        raise ValueError(f"its values are not from 0 to {tops[-1]}, so black and white are unknown")
    return _pillow().fromarray((values * np.float32(255 / top)).round().astype(np.uint8))


def _as_seen(image: Any) -> Any:
    """In RGB, as a viewer shows it: upright, and on white where it is transparent."""
    from PIL import ImageCms, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    if image.has_transparency_data:
        image = _pillow().alpha_composite(_pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_of(item: Any) -> Any:
    """From a path, a file's bytes or an image of Pillow. No URL is fetched."""
    pillow, name = _pillow(), "the image"
    if isinstance(item, str | os.PathLike):
        name, item = os.fspath(item), map_file(item)
    elif not isinstance(item, bytes | pillow.Image):
        raise InputError(f"Expected an image's path, its bytes or a PIL image, got {type(item).__name__}.")
    pillow.init()
    formats = [kind for kind in pillow.ID if kind != "EPS"]  # that one is a program, which Ghostscript would run
    try:
        image = item if isinstance(item, pillow.Image) else pillow.open(io.BytesIO(item), formats=formats)
        if max(image.size) > _LONGEST_ASPECT * min(image.size):
            raise ValueError(f"one side is over {_LONGEST_ASPECT} times as long as the other")
        return _as_seen(image)
    except pillow.UnidentifiedImageError as error:
        raise InputError(f"Cannot read {name}: it is no image that Pillow knows. Save it as JPEG or PNG.") from error
    except Exception as error:  # a decoder raises whatever a broken file leads it to
        raise InputError(f"Cannot read {name}: {str(error).rstrip('.')}. Save it again as JPEG or PNG.") from error


def _processor_class(name: str) -> Any:
    """The one that needs no torchvision. Early releases of transformers 5 have it under the plain name."""
    _pillow()
    transformers = import_transformers()
    return getattr(transformers, f"{name}ImageProcessorPil", None) or getattr(transformers, f"{name}ImageProcessor")


def _pixels(processor: Any, image: Any, channels: int) -> Tensor:
    # Without being told, a processor takes the height of an image that is 1 or 3 pixels high for its channels.
    array = np.atleast_3d(np.array(image.convert(_MODES[channels])))
    return processor(array, input_data_format="channels_last", return_tensors="pt")["pixel_values"][0]


class Images:
    """The Medium of a file that takes images."""

    def __init__(self, model: Model) -> None:
        stored, inputs = model.settings[TOPIC]["image"], model.main.graph.inputs
        images = (x.rank == 4 and x.dtype.is_float and is_static(x.shape[1:]) and x.shape[1] in _MODES for x in inputs)
        require_intact(len(inputs) == 1 and all(images), "the model does not take images")
        (value,) = inputs
        self._name, self._shape, self._dtype = value.name, value.shape[1:], value.dtype.to_torch()
        require_intact(stored["processor"] in _PROCESSORS, "the image processor is unknown")
        kind, settings = _processor_class(stored["processor"]), stored["options"]
        if unknown := sorted(settings.keys() - kind.valid_kwargs.__annotations__.keys()):
            raise FileFormatError(
                f"The file's image processor has the option {unknown[0]!r:.60}, which this release of transformers "
                "lacks. Upgrade transformers, or export again."
            )
        numbers = [item for item in tree_leaves(settings) if isinstance(item, int | float)]
        crop = settings.get("crop_pct") or 1
        is_modest = all(abs(n) <= _LARGEST_SIDE for n in numbers) and isinstance(crop, int | float)
        require_intact(is_modest and crop >= _LEAST_CROP, "an image size is out of range")
        try:
            self._processor = kind(**settings)
            self.blank()
        except Exception as error:
            require_intact(False, f"the image processor fails: {error}")

    def buckets(self, on_chip: bool) -> Buckets:
        return for_images(on_chip)

    def job(self, item: Any, options: Any = None) -> Job:
        image = image_of(item)
        try:
            pixels = _pixels(self._processor, image, int(self._shape[0]))
        except ValueError as error:
            raise InputError(f"The model's processor refuses the image: {error}") from error
        if pixels.shape != self._shape:
            raise InputError(f"The image becomes {list(pixels.shape)}, and the model takes {list(self._shape)}.")
        return Job(pixels.to(self._dtype), options)

    def blank(self) -> Job:
        return self.job(_pillow().new("RGB", (int(self._shape[2]), int(self._shape[1])), "grey"))

    def batch(self, jobs: Sequence[Job], length: int) -> dict[str, Tensor]:
        return {self._name: torch.stack([job.inputs for job in jobs])}


class Processing:
    """At export: an image processor of transformers beside its model."""

    def __init__(self, pretrained: Pretrained, model: Any) -> None:
        _pillow()
        with pretrained.loading(f"the image processor of {pretrained.name}", "Save one beside the model.") as library:
            choice = {"backend": "pil"} if hasattr(library, "ViTImageProcessorPil") else {"use_fast": False}
            self._processor = pretrained.load(library.AutoImageProcessor, "preprocessor_config.json", **choice)
        self._name = type(self._processor).__name__.partition("ImageProcessor")[0]
        config = getattr(model.config, "vision_config", model.config)
        self._channels, self._dtype = getattr(config, "num_channels", 3), model.dtype
        if self._name not in _PROCESSORS:
            why = f"its {type(self._processor).__name__} cannot travel in a file. These can: {', '.join(_PROCESSORS)}"
            raise pretrained.refusal("classify", why)
        if self._channels not in _MODES:
            raise pretrained.refusal("classify", f"it takes {self._channels} channels, and an image has 1 or 3")

    def samples(self) -> list[Any]:
        """A wide and a tall image of soft patches."""
        random = np.random.default_rng(0)
        patches = (_pillow().fromarray(random.integers(256, size=(9, 9, 3), dtype=np.uint8)) for _ in range(2))
        return [image.resize(size) for image, size in zip(patches, ((400, 300), (190, 333)))]

    def alone(self, image: Any) -> dict[str, Tensor]:
        return {"pixel_values": _pixels(self._processor, image, self._channels)[None].to(self._dtype)}

    def parts(self) -> Parts:
        wide, tall = (self.alone(image)["pixel_values"] for image in self.samples())
        if wide.shape != tall.shape:
            raise ExportError(
                f"{type(self._processor).__name__} gives each image a size of its own, and a file for classify has "
                "one size. Save the processor with a fixed size or a crop."
            )
        known, saved = self._processor.valid_kwargs.__annotations__, json.loads(self._processor.to_json_string())
        options = {key: item for key, item in saved.items() if key in known and item is not None}
        buckets = [for_images(on_chip) for on_chip in (False, True)]
        settings = {"image": {"processor": self._name, "options": options}}
        return Parts({"pixel_values": torch.cat([wide, tall])}, "pixel_values:0", buckets, settings)
