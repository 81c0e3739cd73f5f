"""Examples and batches for the models that take pictures alone, with their masks, captions or other targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxmodels.data.batches.base import EpochOrder, local_numbers
from jaxmodels.data.batches.mixture import MixedOrder
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.inputs.media import Media, Processor
from jaxmodels.inputs.pictures.masks import UNLABELLED


@dataclass(frozen=True)
class PictureExample:
    media: tuple[Media]
    labels: np.ndarray | None = None
    caption: np.ndarray | None = None
    targets: np.ndarray | None = None
    weights: np.ndarray | None = None

    @property
    def length(self) -> int:
        """The count of its targets."""
        if self.weights is not None:
            return int(np.count_nonzero(self.weights))
        return 1 if self.labels is None else int((self.labels != UNLABELLED).sum())

    @property
    def has_text(self) -> bool:
        return self.caption is not None

    @property
    def classes(self) -> list[int]:
        """Those that some pixel has."""
        if self.labels is None:
            return []
        pixel_counts = np.bincount(self.labels.ravel())[:UNLABELLED]
        return np.flatnonzero(pixel_counts).tolist()


class PictureBatch(NamedTuple):
    pixels: Any  # [B, H, W, 3]
    real: Any  # [B], false for a row of padding
    labels: Any = None  # [B, H, W], for segmentation
    captions: Any = None  # [B, T], all zeros in a row that has none
    targets: Any = None  # [B, H, W, C], the floats that a head should give
    weights: Any = None  # Broadcasts against them: 1 where they are known, and 0 elsewhere

    @classmethod
    def padding_row(cls, processor: Processor, **targets: np.ndarray | None) -> Self:
        pixels = np.zeros_like(processor.largest("image").arrays[0], np.float32)
        return cls(pixels, real=np.zeros(1, bool), **targets)

    def as_real(self) -> Self:
        return self._replace(real=np.ones_like(self.real))

    @property
    def size(self) -> Any:
        """The count of real pictures."""
        return self.real.sum()


class ShuffledPictures:
    """The `BatchSource` for pictures. `padding` is a batch of one row, which gives every array's shape.

    `augmented` makes a row's example in place of the data set, with random numbers that follow from the seed and the
    example's number in the series. They are thus new in each epoch, and the same on any host and after any resume.
    """

    unit = "pictures"

    def __init__(
        self,
        dataset: IndexedDataset,
        padding: PictureBatch,
        seed: int,
        augmented: Callable[[Row, np.random.Generator], PictureExample] | None = None,
    ) -> None:
        self.dataset = dataset
        self._padding = padding
        self.per_epoch = len(dataset)
        self.idle_parts = ("text",) if padding.captions is None else ()
        self._seed = seed
        self._augmented = augmented
        self._keys = dataset.keys(np.arange(len(dataset)))
        self._order: EpochOrder | MixedOrder = EpochOrder(np.isin(self._keys, dataset.seen), seed)
        if dataset.mix:
            self._order = MixedOrder(dataset, np.arange(len(dataset)), seed)

    def seen_after(self, count: int) -> np.ndarray:
        return self._keys[self._order.seen_after(count)] if isinstance(self._order, EpochOrder) else self._keys[:0]

    def __str__(self) -> str:
        captioned = self.dataset.has_text.sum()
        return f"{self.per_epoch} pictures" + (f", {captioned} with captions" if captioned else "")

    def batch(self, numbers: Sequence[int | None], local: Sequence[int] | None = None) -> PictureBatch:
        numbers = local_numbers(numbers, local)
        batch = jax.tree.map(lambda array: array.repeat(len(numbers), axis=0), self._padding)
        rows = {row: number for row, number in enumerate(numbers) if number is not None}
        for row, example in zip(rows, self.dataset.in_workers(self._example, rows.values()), strict=True):
            batch.pixels[row] = example.media[0].arrays[0][0]
            batch.real[row] = True
            if example.labels is not None:
                batch.labels[row] = example.labels
            if example.caption is not None:
                batch.captions[row] = example.caption
            if example.targets is not None:
                batch.targets[row] = example.targets
            if example.weights is not None:
                batch.weights[row] = example.weights
        return batch

    def _example(self, number: int) -> PictureExample:
        if not self._augmented:
            return self.dataset.example(self._order[number])
        # The trailing 1 keeps this stream apart from those of the epochs' orders, whose seed is [seed, epoch].
        rng = np.random.default_rng([self._seed, number, 1])
        return self._augmented(self.dataset.row(self._order[number]), rng)
