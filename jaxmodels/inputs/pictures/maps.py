"""Labels that have a value for each pixel, such as normals or an alpha matte."""

import os
from collections.abc import Collection
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jaxmodels.errors import InputError
from jaxmodels.inputs.embedded import name_of
from jaxmodels.inputs.pictures.image import open_image


def load_map(source: Any, size: tuple[int, int], channels: Collection[int], what: str) -> tuple[np.ndarray, bool]:
    """Returns float32 [height, width, channels], and whether they are a picture's values, scaled to 0..1."""
    values = _read(source, size, channels, what, palette_colours=True)
    if values.dtype in (np.uint8, np.uint16):
        return values / np.float32(np.iinfo(values.dtype).max), True
    return values.astype(np.float32), False


def load_region(source: Any, size: tuple[int, int]) -> np.ndarray:
    """Reads a mask as booleans. Any class but 0 is inside, so what `segment` writes will do."""
    values = _read(source, size, (1, 3, 4), "mask", palette_colours=False)
    has_alpha = values.shape[-1] == 4 and np.ptp(values[..., 3].astype(int)) > 0
    return np.count_nonzero(values[..., 3:] if has_alpha else values[..., :3], axis=-1) > 0


def _read(
    source: Any, size: tuple[int, int], channels: Collection[int], what: str, palette_colours: bool
) -> np.ndarray:
    label = f"{what} {name_of(source)}" if isinstance(source, str | os.PathLike) else what
    try:
        if isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".npy"):
            values = np.asarray(np.lib.format.open_memmap(source, "r"))
        elif isinstance(source, str | os.PathLike | bytes | Image.Image):
            with source.copy() if isinstance(source, Image.Image) else open_image(source) as image:
                upright = ImageOps.exif_transpose(image)
                if upright.mode == "LA" or (upright.mode == "P" and palette_colours):
                    upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
                values = np.asarray(upright)
        else:
            values = np.asarray(source)
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the {label}: {error}. Give a whole picture or .npy file.") from error
    width, height = size
    shaped = values[..., None] if values.ndim == 2 else values
    if values.dtype.kind not in "biuf" or shaped.shape not in [(height, width, count) for count in channels]:
        raise InputError(
            f"The {label} is {values.dtype} of shape {list(values.shape)}, and its picture is {width} by {height}. "
            f"Give that picture's own, as numbers of shape [{height}, {width}, {' or '.join(map(str, channels))}]."
        )
    return shaped
