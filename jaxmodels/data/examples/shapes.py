"""The shapes of the towers' arguments, to which a batch's media are padded."""

import math
from collections.abc import Sequence

from jaxmodels.inputs.media import Media

MediaShapes = dict[str, list[tuple[tuple[int, ...], str]]]
"""For each kind of medium, the shape and dtype of each of its arrays. The first axis counts frames."""


def widen(shapes: MediaShapes, required: MediaShapes) -> None:
    """Grows `shapes` until the `required` ones fit into them."""
    for kind, arrays in required.items():
        pairs = zip(shapes.get(kind, arrays), arrays, strict=True)
        shapes[kind] = [(tuple(map(max, first, second)), dtype) for (first, _), (second, dtype) in pairs]


def media_shapes(media: Sequence[Media]) -> MediaShapes:
    """Returns the shapes of one example's media. The first axis counts all the frames of a kind."""
    shapes: MediaShapes = {}
    for item in media:
        frames = sum(len(medium.arrays[0]) for medium in media if medium.kind == item.kind)
        arrays = [((frames, *array.shape[1:]), array.dtype.name) for array in item.arrays]
        widen(shapes, {item.kind: arrays})
    return shapes


def frame_count(shapes: MediaShapes, kind: str) -> int:
    return _first_shape(shapes, kind)[0]


def value_count(shapes: MediaShapes, kind: str) -> int:
    return math.prod(_first_shape(shapes, kind))


def _first_shape(shapes: MediaShapes, kind: str) -> tuple[int, ...]:
    """Returns the shape of a kind's first array, which holds its pixels or samples. An absent kind has no frames."""
    if kind not in shapes:
        return (0,)
    shape, _ = shapes[kind][0]
    return shape
