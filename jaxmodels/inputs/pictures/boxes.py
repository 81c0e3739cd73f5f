"""People's boxes, each as x, y, width and height in pixels."""

from typing import Any

import numpy as np

from jaxmodels.errors import InputError


def numbers_in(values: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must hold only numbers, in lists of equal length, and is {values!r:.60}.") from error


def checked_boxes(values: Any, size: tuple[int, int]) -> np.ndarray:
    """Returns [people, 4] for one box or several. A box may reach past the picture's edge, as a detector's do."""
    boxes = numbers_in(values, "A box")
    if boxes.size and (boxes.ndim not in (1, 2) or boxes.shape[-1] != 4):
        raise InputError(f"The boxes have the shape {list(boxes.shape)}. Give x, y, width and height for each person.")
    boxes = boxes.reshape(-1, 4)
    for box in boxes:
        shown = ",".join(f"{number:g}" for number in box)
        if not np.isfinite(box).all():
            raise InputError(f"The box {shown} lacks a number. Give x, y, width and height in pixels.")
        if (box[2:] <= 1).any():
            raise InputError(f"The box {shown} is a pixel or less across. Give x, y, width and height in pixels.")
        if (box[:2] >= size).any() or (box[:2] + box[2:] <= 0).any():
            raise InputError(
                f"The box {shown} lies outside the picture, which is {size[0]} by {size[1]}. Give x, y, width and "
                "height in its own pixels."
            )
    return boxes


def require_labelled_size(stated: Any, size: tuple[int, int]) -> None:
    """Refuses a picture that has been resized or turned since its people were labelled."""
    if stated is None:
        return
    labelled = numbers_in(stated, "A picture's size").ravel().tolist()
    if labelled != list(size):
        raise InputError(
            f"The picture is {size[0]} by {size[1]} when upright, and its labels are for one of "
            f"{' by '.join(f'{side:g}' for side in labelled)}. Give the picture that was labelled."
        )
