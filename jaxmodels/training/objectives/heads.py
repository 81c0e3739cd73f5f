"""The objective of Sapiens2's pose, normal, pointmap and matting heads. `heads/` has each one's labels and loss."""

import functools
import operator
from collections.abc import Callable, Mapping

import numpy as np
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.pictures import PictureBatch, PictureExample, ShuffledPictures
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError
from jaxmodels.heads import HEADS
from jaxmodels.inputs.pictures.image import load_image
from jaxmodels.models.sapiens2.model import Sapiens2
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.objectives.base import Loss, LossContext, Objective


class HeadObjective(Objective[PictureBatch]):
    def __init__(self, checkpoint: Checkpoint, config: TrainingConfig, reads_weights: bool = True) -> None:
        super().__init__(checkpoint, config, reads_weights)
        self._task = HEADS[str(checkpoint.task)](checkpoint)
        targets, weights = (np.zeros((1, *shape), np.float32) for shape in self._task.target_shapes())
        self._padding = PictureBatch.padding_row(self._task.processor, targets=targets, weights=weights)

    def example_maker(self) -> Callable[[Row], PictureExample]:
        return self._example

    def batch_source(self, dataset: IndexedDataset, seed: int) -> ShuffledPictures:
        if not dataset.lengths.any():
            raise InputError(f"No label of {dataset.source} lies in what the model sees. Check the boxes or the masks.")
        return ShuffledPictures(dataset, self._padding, seed)

    def largest_row(self, media: Mapping[str, int], scored: float) -> tuple[PictureBatch, str]:
        return self._padding.as_real(), "one picture"

    def target_count(self, batch: PictureBatch) -> Array:
        return (batch.weights > 0).sum()

    def loss(self, module: Sapiens2, batch: PictureBatch, context: LossContext) -> Loss:
        terms = self._task.losses(module(batch.pixels), batch.targets, batch.weights)
        total = functools.reduce(operator.add, terms.values())
        return Loss(total, terms if len(terms) > 1 else {})

    def _example(self, row: Row) -> PictureExample:
        image = row.medium("image")
        sources = self._task.label_sources(row)
        row.finish()
        with row.blamed():
            picture = load_image(image)
            return self._task.example(picture, self._task.labels(row, sources, picture.size))
