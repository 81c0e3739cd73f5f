"""Random changes to a picture and its mask, in the order and with the odds and ranges of Meta's recipe for Sapiens2."""

from collections.abc import Collection, Sequence

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from jaxmodels.errors import InputError
from jaxmodels.inputs.pictures.masks import UNLABELLED, class_number, words_of

AUGMENTATIONS = ("crop", "blur", "noise", "rotate", "mirror", "colour")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_CROP_TRIES = 10
_LARGEST_SHARE = 0.75
_LEVELS = np.arange(256)


class Augmenter:
    """`size` is the model's input, to which the results are still to be stretched."""

    def __init__(self, kinds: Collection[str], size: tuple[int, int], classes: Sequence[str]) -> None:
        self._kinds = kinds
        self._size = size
        self.twins = _twins(classes) if "mirror" in kinds else {}
        """The class that each one becomes in a mirror, where that is another."""
        background = class_number("background", classes)
        self._corners = UNLABELLED if background is None else background
        """The class of the corners that a rotation leaves empty."""

    def __call__(
        self, picture: Image.Image, labels: np.ndarray, rng: np.random.Generator
    ) -> tuple[Image.Image, np.ndarray]:
        def happens(kind: str, odds: float) -> bool:
            return kind in self._kinds and rng.random() < odds

        ratios = np.divide(self._size, picture.size)
        # Without crops, a large photo only loses the detail that the model would not see.
        scale = ratios.min() * rng.uniform(0.4, 2) if "crop" in self._kinds else min(ratios.max(), 1)
        width, height = (max(round(side * scale), 1) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BOX if scale < 1 else Image.Resampling.BICUBIC)
        mask = Image.fromarray(labels.astype(np.uint8)).resize(picture.size, Image.Resampling.NEAREST)
        if happens("crop", 0.3):
            picture, mask = self._cropped(picture, mask, rng)
        if happens("blur", 0.3):
            taps = np.exp(-0.5 * np.square(np.arange(-1, 2) / rng.uniform(0.1, 2)))
            picture = picture.filter(ImageFilter.Kernel((3, 3), np.outer(taps, taps).ravel().tolist()))
        if happens("noise", 0.3):
            noise = rng.uniform(5, 20) ** 0.5 * rng.standard_normal((picture.height, picture.width, 3), np.float32)
            picture = Image.fromarray(_as_bytes(np.asarray(picture) + noise))
        if happens("rotate", 0.5):
            degrees = rng.uniform(-60, 60)
            picture = picture.rotate(degrees, Image.Resampling.BILINEAR)
            mask = mask.rotate(degrees, Image.Resampling.NEAREST, fillcolor=self._corners)
        if happens("mirror", 0.5):
            picture = ImageOps.mirror(picture)
            mask = ImageOps.mirror(mask).point([self.twins.get(number, number) for number in range(256)])
        if "colour" in self._kinds:
            picture = _recoloured(picture, rng)
        return picture, np.asarray(mask)

    def _cropped(
        self, picture: Image.Image, mask: Image.Image, rng: np.random.Generator
    ) -> tuple[Image.Image, Image.Image]:
        """Cuts out the input's size, padded if need be, and where it can find one a part that no class dominates."""
        width, height = self._size
        mask = ImageOps.expand(mask, (0, 0, max(width - mask.width, 0), max(height - mask.height, 0)), UNLABELLED)
        corners = rng.integers((mask.width - width + 1, mask.height - height + 1), size=(_CROP_TRIES, 2))
        for left, top in corners.tolist():
            box = (left, top, left + width, top + height)
            counts = mask.crop(box).histogram()[:UNLABELLED]
            if max(counts) < _LARGEST_SHARE * sum(counts):
                break
        return picture.crop(box), mask.crop(box)


def _twins(classes: Sequence[str]) -> dict[int, int]:
    """Pairs the classes whose names differ only in their side, such as `Left_Hand` and `Right_Hand`, or `l_eye`."""
    numbers = {words_of(name): number for number, name in enumerate(classes)}
    twins = {}
    for words, number in numbers.items():
        twin = numbers.get(tuple(_OTHER_SIDE.get(word, word) for word in words))
        if twin is None and {"left", "right"} & set(words):
            without_mirror = ",".join(kind for kind in AUGMENTATIONS if kind != "mirror")
            raise InputError(
                f"A mirror would put {classes[number]} on the other side, for which there is no class. Add one with "
                f"--classes, or leave the mirror out, as in --augment {without_mirror}."
            )
        if twin is not None and twin != number:
            twins[number] = twin
    return twins


def _recoloured(picture: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Changes the brightness, contrast, saturation and hue, each half of the time."""
    # A hue is one of 256 steps here, so 36 degrees are 25.6.
    drawn = rng.uniform((-32, 0.5, 0.5, -25.6), (32, 1.5, 1.5, 25.6))
    brightness, contrast, saturation, hue = np.where(rng.random(4) < 0.5, drawn, (0, 1, 1, 0))
    # The contrast changes either before the saturation and the hue, or after them.
    contrast_before, contrast_after = rng.permutation([contrast, 1])
    levels = (_LEVELS + brightness).clip(0, 255) * contrast_before
    picture = _mapped(picture, levels, levels, levels)
    if saturation != 1 or hue:
        picture = _mapped(picture.convert("HSV"), (_LEVELS + round(hue)) % 256, _LEVELS * saturation, _LEVELS)
    levels = _LEVELS * contrast_after
    return _mapped(picture.convert("RGB"), levels, levels, levels)


def _mapped(picture: Image.Image, *channels: np.ndarray) -> Image.Image:
    return picture.point(_as_bytes(np.concatenate(channels)).tolist())


def _as_bytes(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(0, 255).astype(np.uint8)
