"""What `predict` returns, with the pictures and files that can be made of it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from jaxmodels import drawing
from jaxmodels.errors import InputError
from jaxmodels.models.sapiens2.keypoints import bones

_PLY_FIELDS = {"x": "float", "y": "float", "z": "float", "red": "uchar", "green": "uchar", "blue": "uchar"}
_PLY_VERTEX = np.dtype([("point", "<f4", 3), ("colour", "u1", 3)])


@dataclass(frozen=True, repr=False, eq=False)
class Prediction:
    """The results of one head on one picture. Those of the other heads are None, and maps have the picture's size."""

    task: str
    picture: Image.Image
    raw: np.ndarray
    """The head's own output [height, width, channels], at its resolution. Pose has an axis of people in front."""
    keypoints: np.ndarray | None = None
    """[people, keypoints, 3]: x and y in the picture's pixels, and the heatmap's peak as a score."""
    boxes: np.ndarray | None = None
    """[people, 4]: x, y, width and height."""
    names: tuple[str, ...] = field(default=())
    """The keypoints' names."""
    normals: np.ndarray | None = None
    """[height, width, 3], of unit length, in the camera's frame."""
    points: np.ndarray | None = None
    """[height, width, 3] in metres: x to the right, y down, and z the depth."""
    scale: float | None = None
    """What the raw points have been divided by."""
    alpha: np.ndarray | None = None
    """[height, width], from 0 to 1."""
    foreground: np.ndarray | None = None
    """[height, width, 3], from 0 to 1, and already multiplied by `alpha`."""
    mask: np.ndarray | None = None
    """Where the person is, if that was given. Normals and points are NaN elsewhere."""

    def __repr__(self) -> str:
        return f"Prediction({self.task}, for a picture of {self.picture.width} by {self.picture.height})"

    def draw(self) -> Image.Image:
        """Returns skeletons on the picture, a normal map, a depth picture, or a cut-out with alpha."""
        if self.keypoints is not None and self.boxes is not None:
            return drawing.skeletons(self.picture, self.keypoints, self.boxes, self.names, bones(self.names))
        if self.normals is not None:
            return drawing.side_by_side(np.nan_to_num(self.normals, nan=-1))
        if self.points is not None:
            return drawing.depth(self.points[..., 2])
        assert self.alpha is not None and self.foreground is not None
        return drawing.cut_out(self.picture, self.foreground, self.alpha)

    def coco(self, image_id: int | str = 0) -> list[dict[str, Any]]:
        """Returns each person as an entry of a COCO results file."""
        if self.keypoints is None or self.boxes is None:
            raise InputError(f"A {self.task} model gives no keypoints. Use a pose model.")
        return [
            {
                "image_id": image_id,
                "category_id": 1,
                "keypoints": person.ravel().tolist(),
                "score": float(person[:, 2].mean()),
                "bbox": box.tolist(),
            }
            for person, box in zip(self.keypoints, self.boxes, strict=True)
        ]

    def ply(self) -> bytes:
        """Returns the coloured points as a binary PLY file."""
        if self.points is None:
            raise InputError(f"A {self.task} model gives no points. Use a pointmap model.")
        known = np.isfinite(self.points).all(axis=-1)
        vertices = np.empty(known.sum(), _PLY_VERTEX)
        vertices["point"] = self.points[known]
        vertices["colour"] = np.asarray(self.picture)[known]
        lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
        lines += [f"property {kind} {name}" for name, kind in _PLY_FIELDS.items()]
        lines += ["end_header", ""]
        return "\n".join(lines).encode() + vertices.tobytes()
