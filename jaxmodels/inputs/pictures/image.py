"""Loads any picture as upright RGB, on white where it is transparent."""

import functools
import io
import os
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.files import files_in
from jaxmodels.inputs.embedded import name_of, unwrapped
from jaxmodels.progress import log
from jaxmodels.settings import Settings

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

PICTURE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_PILLOW_LIMIT_LOCK = threading.Lock()
_LAZY_READING_LOCK = threading.Lock()


def open_image(path: str | os.PathLike[str] | bytes, formats: tuple[str, ...] | None = None) -> Image.Image:
    """Opens a picture under our own size limit, since Pillow's would refuse a phone's largest photos.

    Pillow warns at its setting, and refuses at twice that.
    """
    with _PILLOW_LIMIT_LOCK, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        previous = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = limits.PIXELS // 2
        try:
            return Image.open(io.BytesIO(path) if isinstance(path, bytes) else path, formats=formats)
        except Image.DecompressionBombError as error:
            raise InputError(
                f"The image {name_of(path)} has over {limits.PIXELS:,} pixels, which is the limit. Scale it down."
            ) from error
        finally:
            Image.MAX_IMAGE_PIXELS = previous


def load_image(source: ImageSource) -> Image.Image:
    """Takes a path, bytes, a PIL image, or an array [height, width(, channels)] of uint8, uint16 or floats."""
    source = unwrapped(source)
    if source is None:
        raise InputError("An image is None. Give a path, bytes, a PIL image or an array.")
    try:
        if isinstance(source, Image.Image):
            # Pillow reads a file when it is first used, and several inputs that threads prepare may share the image.
            with _LAZY_READING_LOCK:
                source.load()
                source.getexif()
            return _upright_rgb(source)
        if isinstance(source, str | os.PathLike | bytes):
            with open_image(source) as image:
                # A phone's MPO file is one photo, whose other frames are previews and depth maps.
                if getattr(image, "is_animated", False) and image.format != "MPO":
                    _notice_frames(name_of(source))
                return _upright_rgb(image)
    except FileNotFoundError as error:
        raise InputError(f"The image {name_of(source)} does not exist. Check the path.") from error
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot decode the image {name_of(source)}: {str(error)[:200]}. Give a whole PNG, JPEG or WebP file."
        ) from error
    return _upright_rgb(_from_array(np.asarray(source)))


@functools.lru_cache(maxsize=1024)  # A picture is loaded for its check, and again in every epoch.
def _notice_frames(name: str) -> None:
    log.warning("The image %s has several frames or pages, and only the first is used.", name)


def picture_files(folder: Path) -> list[Path]:
    """Lists the pictures in the folder and below it, by their extensions, without hidden ones."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in PICTURE_FORMATS}
    return files_in(folder, suffixes | {".heic"}, "pictures")


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= 4)):
        raise InputError(f"An image array has shape {array.shape}. Give [height, width] or [height, width, channels].")
    if array.dtype == np.uint16:
        white = 65535
    elif array.dtype.kind in "iu":
        white = 255
    else:
        white = 1
    return _as_bytes(array, white, f"An image of {array.dtype}")


def _as_bytes(array: np.ndarray, white: int, label: str) -> Image.Image:
    darkest = array.min()
    lightest = array.max()
    if not (darkest >= 0 and lightest <= white):
        raise InputError(f"{label} runs from {darkest} to {lightest}. Scale it to 0..{white}.")
    if white == 65535 and 0 < lightest <= 255:
        log.warning(f"{label} has 16 bits and no value over {lightest}, so it is black. If 255 is white, use 8 bits.")
    return Image.fromarray(array if array.dtype == np.uint8 else np.rint(array * (255 / white)).astype(np.uint8))


def _upright_rgb(image: Image.Image) -> Image.Image:
    name = getattr(image, "filename", "")
    label = f"The image {name}" if name else "An image"
    # Mode I is any integers, and states no depth. Pillow also opens 16-bit PGM files in it.
    sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    image = ImageOps.exif_transpose(image)
    # Pillow's own conversion clips deep greys at 255, which turns them white.
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F":
            white = 1
        elif sixteen_bits or values.max() > 255:
            white = 65535
        else:
            white = 255
        image = _as_bytes(values, white, label)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def resize_width_first(image: Image.Image, width: int, height: int, resample: int) -> Image.Image:
    """Resizes in torchvision's order of passes. The order shows, since each pass rounds to bytes."""
    return image.resize((width, image.height), resample).resize((width, height), resample)


@dataclass(frozen=True)
class PixelSettings:
    """How a transformers image processor resamples, and turns bytes into floats."""

    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(cls, settings: Settings, resample: Image.Resampling, *, normalized: bool = False) -> Self:
        settings.require_one_of("do_resize", True)
        settings.require_one_of("resample", *map(int, Image.Resampling))
        normalized = settings.flag("do_normalize", normalized)
        return cls(
            settings.integer("resample", int(resample), least=0),
            settings.number("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1.0,
            settings.list_of("image_mean", float, 0.5, count=3) if normalized else (0,),
            settings.list_of("image_std", float, 0.5, count=3) if normalized else (1,),
        )

    def values(self, image: Image.Image | np.ndarray) -> np.ndarray:
        return ((np.asarray(image) * self.scale - self.mean) / self.std).astype(np.float32)
