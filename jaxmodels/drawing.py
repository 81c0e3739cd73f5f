"""Draws results for people to look at."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_GOLDEN_RATIO = 0.618034
_SIDE_COLOURS = {"left": (0, 200, 80), "right": (255, 128, 0)}
_MIDDLE_COLOUR = (50, 150, 255)
_LEAST_SCORE = 0.3


def as_bytes(picture: np.ndarray) -> np.ndarray:
    """Converts pixels from -1..1 to uint8."""
    return np.rint((picture + 1) * 127.5).astype(np.uint8)


def side_by_side(*pictures: np.ndarray) -> Image.Image:
    return Image.fromarray(as_bytes(np.concatenate(pictures, axis=1)))


def overlay(image: Image.Image, mask: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Tints each class, darkens the first, which is the background, and lists those present on the right."""
    colours = np.array([_colour(number) for number in range(len(classes))], np.uint8)
    tinted = Image.blend(image, Image.fromarray(colours[mask]), 0.55)
    present = np.unique(mask).tolist()
    line_height = max(image.height // 32, 16)
    font = ImageFont.load_default(line_height * 0.7)
    margin = line_height // 2
    names = [f"{number}  {classes[number].replace('_', ' ')}" for number in present]
    legend_width = int(max(map(font.getlength, names))) + line_height + 2 * margin
    canvas = Image.new(
        "RGB", (image.width + legend_width, max(image.height, len(names) * line_height + 2 * margin)), "white"
    )
    canvas.paste(tinted)
    pen = ImageDraw.Draw(canvas)
    left = image.width + margin
    for row, (number, name) in enumerate(zip(present, names, strict=True)):
        top = margin + row * line_height
        pen.rectangle((left, top, left + 0.75 * line_height, top + 0.75 * line_height), tuple(colours[number]))
        pen.text((left + line_height, top), name, "black", font)
    return canvas


def _colour(number: int) -> list[int]:
    """Returns a class's colour. Neighbouring numbers get distant hues."""
    if number == 0:
        return [0, 0, 0]
    hue = number * _GOLDEN_RATIO % 1
    saturation = (0.9, 0.55)[number % 2]
    brightness = (1.0, 0.9, 0.65)[number % 3]
    return [round(255 * value) for value in colorsys.hsv_to_rgb(hue, saturation, brightness)]


def skeletons(
    image: Image.Image, people: np.ndarray, boxes: np.ndarray, names: Sequence[str], bones: Sequence[tuple[int, int]]
) -> Image.Image:
    """Draws each person's box, and the keypoints [people, keypoints, 3] that the model is fairly sure of."""
    canvas = image.copy()
    pen = ImageDraw.Draw(canvas)
    joined = {end for bone in bones for end in bone}
    colours = [_SIDE_COLOURS.get(name.partition("_")[0].lower(), _MIDDLE_COLOUR) for name in names]
    for keypoints, (left, top, width, height) in zip(people, boxes, strict=True):
        line_width = max(min(width, height) / 80, 1)
        points = keypoints[:, :2].tolist()
        shown = keypoints[:, 2] >= _LEAST_SCORE
        pen.rectangle((left, top, left + width, top + height), outline="white")
        for first, second in bones:
            if not (shown[first] and shown[second]):
                continue
            colour = colours[first] if colours[first] == colours[second] else _MIDDLE_COLOUR
            pen.line([*points[first], *points[second]], colour, round(line_width))
        for number in np.flatnonzero(shown):
            # The face's 238 points would hide it at the size of the joints.
            radius = line_width * (1.6 if number in joined or len(names) < 100 else 0.5)
            pen.circle(points[number], radius, colours[number], "white" if radius > 2 else None)
    return canvas


def depth(metres: np.ndarray) -> Image.Image:
    """Shows what is near as white and what is far as dark grey. NaN is black."""
    known = metres[np.isfinite(metres)]
    near, far = np.percentile(known, [1, 99]) if known.size else (0, 1)
    shades = 255 - 205 * ((metres - near) / max(far - near, 1e-9)).clip(0, 1)
    return Image.fromarray(np.nan_to_num(shades).round().astype(np.uint8))


def cut_out(image: Image.Image, foreground: np.ndarray, alpha: np.ndarray) -> Image.Image:
    """Makes an RGBA picture of colours that have been multiplied by their alpha, which a PNG's are not."""
    colours = (foreground / np.maximum(alpha, 1 / 255)[..., None]).clip(0, 1)
    # Where no background is mixed in, the picture has the same colours, and sharper than the head's.
    colours += (10 * alpha[..., None] - 9).clip(0, 1) * (np.asarray(image) / 255 - colours)
    return Image.fromarray(np.rint(255 * np.dstack([colours, alpha])).astype(np.uint8))
