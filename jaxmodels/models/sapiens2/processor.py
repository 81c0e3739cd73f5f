"""Sapiens2's preprocessing: the picture is stretched or letterboxed to the input's size, or a person is cropped out."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxmodels.inputs.media import Media, Processor
from jaxmodels.inputs.pictures.image import ImageSource, PixelSettings, load_image, resize_width_first
from jaxmodels.inputs.pictures.resampling import sampled_on_black
from jaxmodels.models.sapiens2.config import SEGMENTATION, Sapiens2Config, flattened_size
from jaxmodels.settings import Settings

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_BOX_MARGIN = 1.25
_HEATMAP_SIGMA = 6.0


class _Rectangle(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Sapiens2Processor(Processor):
    kinds = ("image",)

    def __init__(self, config: Sapiens2Config, settings: Settings) -> None:
        image = settings.section("image_processor")
        image = image.updated({key: value for key, value in _IMAGENET.items() if key not in image})
        image.require_one_of("do_center_crop", False)
        if config.task == SEGMENTATION:
            image.require_one_of("do_pad", False)
        self._letterboxes = image.flag("do_pad", config.task in ("normal", "pointmap"))
        self.heatmap_sigma = image.number("keypoint_heatmap_sigma", _HEATMAP_SIGMA)
        pixels = PixelSettings.read(image, Image.Resampling.BILINEAR, normalized=True)
        if min(pixels.std) > 2 and pixels.scale < 1:  # The early MLX exports count in bytes.
            mean = tuple(value / 255 for value in pixels.mean)
            std = tuple(value / 255 for value in pixels.std)
            pixels = replace(pixels, mean=mean, std=std)
        self.pixels = pixels
        size = image.section("size")
        default = image.list_of("image_size", int, config.image_size, count=2)
        self.height = size.integer("height", default[0])
        self.width = size.integer("width", default[1])
        if config.vision and (self.height % config.vision.patch or self.width % config.vision.patch):
            image.refuse("size", f"a multiple of the patch size, {config.vision.patch}")
        scale = 2**config.head.doublings / config.vision.patch if config.head and config.vision else 1
        self.output_size = round(self.width * scale), round(self.height * scale)
        if config.vision and config.head and config.head.scale:
            branch = config.head.scale
            grid = [side // config.vision.patch for side in (self.height, self.width)]
            if flattened_size(branch.widths, grid) != branch.sizes[0]:
                image.refuse("size", "the size that this pointmap head was made for, which its scale depends on")

    def image(self, source: ImageSource) -> Media:
        picture = load_image(source)
        canvas = Image.new("RGB", (self.width, self.height))
        left, top, width, height = self._place(picture.size)
        canvas.paste(resize_width_first(picture, width, height, self.pixels.resample), (left, top))
        return Media("image", (self.pixels.values(canvas)[None],))

    def _place(self, size: tuple[int, int]) -> _Rectangle:
        """Returns where a picture of this size lies within the input."""
        if not self._letterboxes:
            return _Rectangle(0, 0, self.width, self.height)
        scale = min(self.width / size[0], self.height / size[1])
        width, height = (max(int(side * scale), 1) for side in size)
        return _Rectangle((self.width - width) // 2, (self.height - height) // 2, width, height)

    def content(self, size: tuple[int, int]) -> tuple[slice, slice]:
        """Returns the rows and columns of the head's maps that show a picture of this size, and no padding."""
        left, top, width, height = (length * self.output_size[0] // self.width for length in self._place(size))
        return slice(top, top + max(height, 1)), slice(left, left + max(width, 1))

    def window(self, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the corner and the sides of what the pose head sees of a person's box (x, y, width, height)."""
        shape = np.array([self.width, self.height])
        sides = shape * (_BOX_MARGIN * box[2:] / shape).max()
        return box[:2] + (box[2:] - sides) / 2, sides

    def person(self, picture: Image.Image, box: np.ndarray) -> Media:
        corner, sides = self.window(box)
        values = np.asarray(picture)
        counts = np.array([self.width, self.height])
        is_enlarged = bool((sides <= counts - 1).all())
        for axis, start, side, count in zip((1, 0), corner, sides, counts, strict=True):
            values = sampled_on_black(values, np.linspace(start, start + side, count), axis, cubic=is_enlarged)
        return Media("image", (self.pixels.values(values)[None],))

    def natural_size(self) -> tuple[int, int]:
        return self.width, self.height

    def labels(self, mask: np.ndarray) -> np.ndarray:
        """Resizes a mask to the head's resolution."""
        return np.asarray(Image.fromarray(mask.astype(np.uint8)).resize(self.output_size, Image.Resampling.NEAREST))

    def files(self) -> dict[str, Any]:
        settings = {
            "image_processor_type": "Sapiens2ImageProcessor",
            "size": {"height": self.height, "width": self.width},
            "resample": self.pixels.resample,
            "rescale_factor": self.pixels.scale,
            "image_mean": np.broadcast_to(self.pixels.mean, 3).tolist(),
            "image_std": np.broadcast_to(self.pixels.std, 3).tolist(),
            "do_pad": self._letterboxes,
            "keypoint_heatmap_sigma": self.heatmap_sigma,
        }
        return {"preprocessor_config.json": settings}
