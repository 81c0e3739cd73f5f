"""Class masks: reading and checking the user's, and making one from logits."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jaxmodels.errors import InputError
from jaxmodels.inputs.embedded import name_of
from jaxmodels.inputs.pictures.image import open_image
from jaxmodels.inputs.pictures.resampling import centres, sampled

UNLABELLED = 255
BLACK_AND_WHITE = (
    f"The masks hold only 0 and {UNLABELLED}, and {UNLABELLED} means unlabelled. If white is a class, save it as 1, or "
    "name it with --palette."
)
_BAND_VALUES = 1 << 22

Colours = tuple[tuple[str, int], ...]
"""Each colour of a palette as `#rrggbb`, in sorted order, with its class's number."""


def words_of(name: str) -> tuple[str, ...]:
    """Splits a name, so that `Left_Hand`, `left hand` and `LeftHand` agree."""
    return tuple(re.findall(r"[^\s_-]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def class_number(name: str, classes: Sequence[str]) -> int | None:
    alike = (number for number, class_name in enumerate(classes) if words_of(class_name) == words_of(name))
    return classes.index(name) if name in classes else next(alike, None)


def load_mask(
    source: Path | bytes | Image.Image, size: tuple[int, int], classes: int, colours: Colours = ()
) -> np.ndarray:
    """Reads the class of each pixel from a picture of `size`, which holds class numbers or else these colours."""
    path = name_of(source)
    try:
        with source.copy() if isinstance(source, Image.Image) else open_image(source) as image:
            upright = ImageOps.exif_transpose(image)
            mask = np.asarray(upright.convert("RGBA") if colours else upright)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the mask {path}: {error}. Give a PNG of class numbers.") from error
    if colours:
        mask = _classes_of(mask, colours, path)
    if mask.ndim == 3 and _is_grey(mask):
        mask = mask[..., 0]
    if mask.ndim == 3 or mask.dtype.kind == "f":
        raise InputError(
            f"The mask {path} is in colour. Give a grey or palette PNG whose values are class numbers, or name each "
            "colour's class with --palette."
        )
    height, width = mask.shape
    if (width, height) != size:
        raise InputError(
            f"The mask {path} is {width} by {height}, and its picture is {size[0]} by {size[1]}. Give one of the "
            "picture's size."
        )
    mask = (mask != 0 if mask.dtype == bool else mask).astype(np.int32)
    stray = mask[(mask != UNLABELLED) & ((mask < 0) | (mask >= classes))]
    if len(stray):
        raise InputError(
            f"The mask {path} holds the label {stray.max()}, and the model has {classes} classes. "
            f"Use 0 to {classes - 1}, and {UNLABELLED} for pixels to ignore; `finetune --classes` trains other classes."
        )
    return mask


def _is_grey(pixels: np.ndarray) -> bool:
    """Tells whether all the channels but alpha are alike."""
    colour_channels = 1 if pixels.shape[-1] == 2 else 3
    return bool((pixels[..., :colour_channels] == pixels[..., :1]).all())


def _classes_of(pixels: np.ndarray, colours: Colours, path: str) -> np.ndarray:
    codes = np.array([int(colour[1:], 16) for colour, _ in colours], np.uint32)
    pixel_codes = pixels.view(">u4")[..., 0] >> 8  # This drops the alpha.
    places = np.searchsorted(codes, pixel_codes).clip(max=len(codes) - 1)
    stray = pixel_codes[codes[places] != pixel_codes]
    if len(stray):
        unknown, counts = np.unique(stray, return_counts=True)
        rgb = int(unknown[counts.argmax()]).to_bytes(3)
        more = f", and {len(unknown) - 1} more such colours" if len(unknown) > 1 else ""
        raise InputError(
            f"The mask {path} has {counts.max()} pixels of {','.join(map(str, rgb))} (#{rgb.hex()}), which the "
            f"palette lacks{more}. Add it there under its class, or as `void` to ignore it. If JPEG or smoothing "
            "has blended the colours, export the masks again as PNG; if they hold class numbers, leave out --palette."
        )
    return np.array([number for _, number in colours], np.uint8)[places]


def mask_from_logits(logits: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes logits [height, width, classes] bilinearly, without antialiasing, and takes each pixel's best class."""
    width, height = size
    rows = centres(len(logits), height)
    columns = centres(logits.shape[1], width)
    # A band of rows at a time, since all the logits of a 24-megapixel photo would take 2.8 GB.
    band_count = height * width * logits.shape[-1] // _BAND_VALUES
    masks = []
    for band in np.array_split(rows, min(max(band_count, 1), height)):
        band_logits = sampled(sampled(logits, band, axis=0), columns, axis=1)
        masks.append(band_logits.argmax(axis=-1).astype(np.uint8))
    return np.concatenate(masks)


def is_black_and_white(mask: np.ndarray) -> bool:
    """Tells whether a mask looks as drawing tools save one of two classes."""
    unlabelled = np.count_nonzero(mask == UNLABELLED)
    return bool(unlabelled and unlabelled == np.count_nonzero(mask))
