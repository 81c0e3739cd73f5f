"""The shapes of the towers' arguments, to which a batch's media are padded."""

import math
from collections.abc import Sequence

from jaxmodels.inputs.media import Media

MediaShapes = dict[str, list[tuple[tuple[int, ...], str]]]
"""For each kind of medium, the shape and dtype of each of its arrays. The first axis counts frames."""


def widen(shapes: MediaShapes, others: MediaShapes) -> None:
    """Grows `shapes` until the `others` fit into them."""
    for kind, arrays in others.items():
        pairs = zip(shapes.get(kind, arrays), arrays, strict=True)
        shapes[kind] = [(tuple(map(max, first, second)), dtype) for (first, _), (second, dtype) in pairs]


def media_shapes(media: Sequence[Media]) -> MediaShapes:
    """Returns the shapes of one example's media. The first axis counts all the frames of a kind."""
    shapes: MediaShapes = {}
    for item in media:
        frames = sum(len(other.arrays[0]) for other in media if other.kind == item.kind)
        widen(shapes, {item.kind: [((frames, *each.shape[1:]), each.dtype.name) for each in item.arrays]})
    return shapes


def frame_count(shapes: MediaShapes, kind: str) -> int:
    return shapes[kind][0][0][0] if kind in shapes else 0


def value_count(shapes: MediaShapes, kind: str) -> int:
    return math.prod(shapes[kind][0][0]) if kind in shapes else 0
