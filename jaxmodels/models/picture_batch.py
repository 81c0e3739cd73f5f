"""What the families that take pictures alone are trained on."""

from typing import Any, NamedTuple

from jaxmodels.inputs.masks import UNLABELLED


class PictureBatch(NamedTuple):
    pixels: Any  # [B, H, W, 3]
    real: Any  # [B], false for a row of padding
    labels: Any = None  # [B, H, W], for segmentation
    captions: Any = None  # [B, T], all zeros in a row that has none

    @property
    def size(self) -> Any:
        return self.real.sum()

    @property
    def target_count(self) -> Any:
        return self.size if self.labels is None else (self.labels != UNLABELLED).sum()
