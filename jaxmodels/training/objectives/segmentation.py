"""Sapiens2's objective: cross-entropy on each labelled pixel's class, and on request the rest of Meta's recipe."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.pictures import PictureBatch, PictureExample, ShuffledPictures
from jaxmodels.data.examples.augmentation import Augmenter
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError, first_few
from jaxmodels.heads.segmentation import per_picture_loss, per_pixel_loss
from jaxmodels.inputs.pictures.image import load_image
from jaxmodels.inputs.pictures.masks import BLACK_AND_WHITE, UNLABELLED, class_number, is_black_and_white, load_mask
from jaxmodels.models.sapiens2.config import Sapiens2Config
from jaxmodels.models.sapiens2.model import Sapiens2
from jaxmodels.models.sapiens2.processor import Sapiens2Processor
from jaxmodels.progress import log
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.objectives.base import Loss, LossContext, Objective
from jaxmodels.training.objectives.segmentation_options import SegmentationOptions


class SegmentationObjective(Objective[PictureBatch]):
    def __init__(self, checkpoint: Checkpoint, config: TrainingConfig, reads_weights: bool = True) -> None:
        super().__init__(checkpoint, config, reads_weights)
        model_config = checkpoint.full_config
        processor = checkpoint.processor(checkpoint.parts)
        assert isinstance(model_config, Sapiens2Config) and model_config.head
        assert isinstance(processor, Sapiens2Processor)
        self._processor = processor
        self._classes = model_config.head.classes
        self.options = SegmentationOptions.read(config.segmentation, self._classes)
        self._padding = PictureBatch.padding_row(processor, labels=processor.labels(np.array([[UNLABELLED]]))[None])
        self._augmenter = Augmenter(self.options.augment, processor.natural_size(), self._classes)
        # Meta's loss is a mean over pictures, and within each over all pixels. The plain one is over labelled pixels.
        self._per_picture = bool(self.options.class_weights or self.options.dice)

    def recorded_settings(self) -> dict[str, Any]:
        """The record has a palette's content and not its path, so the file may move but not change on a resume."""
        return self.options._asdict()

    def example_maker(self) -> Callable[[Row], PictureExample]:
        return self._example

    def batch_source(self, dataset: IndexedDataset, seed: int) -> ShuffledPictures:
        absent = self._absent_classes(dataset)
        twins = self._augmenter.twins
        if unseen := [self._classes[number] for number in absent if twins.get(number, number) in absent]:
            log.warning(
                "The training masks have no pixel of %s, which the model will learn never to predict. Check the masks "
                "and --palette, or name only your own classes in --classes.",
                first_few(unseen, 32),
            )
        if "mirror" in self.options.augment:
            pairs = [f"{self._classes[one]} with {self._classes[other]}" for one, other in twins.items() if one < other]
            log.info("The mirror swaps %s.", first_few(pairs) or "no classes, since no name has a left or a right")
        return ShuffledPictures(dataset, self._padding, seed, self._example if self.options.augment else None)

    def validation_source(self, dataset: IndexedDataset) -> ShuffledPictures:
        if absent := [self._classes[number] for number in self._absent_classes(dataset)]:
            log.warning(
                "The validation masks have no pixel of %s, so their loss cannot show how well that is found.",
                first_few(absent, 32),
            )
        return ShuffledPictures(dataset, self._padding, 0)

    def largest_row(self, media: Mapping[str, int], scored: float) -> tuple[PictureBatch, str]:
        return self._padding.as_real(), "one picture"

    def target_count(self, batch: PictureBatch) -> Array:
        return batch.size if self._per_picture else (batch.labels != UNLABELLED).sum()

    def loss(self, module: Sapiens2, batch: PictureBatch, context: LossContext) -> Loss:
        logits = module(batch.pixels)
        if not self._per_picture:
            return Loss(per_pixel_loss(logits, batch.labels), {})
        background = class_number("background", self._classes)
        return Loss(*per_picture_loss(logits, batch.labels, self.options.class_weights, self.options.dice, background))

    def _absent_classes(self, dataset: IndexedDataset) -> list[int]:
        """Refuses masks that have nothing to tell apart."""
        if not dataset.lengths.any():
            raise InputError(f"Every pixel of the masks of {dataset.source} is {UNLABELLED}. Give class numbers.")
        if dataset.index.findings.notes[BLACK_AND_WHITE] == len(dataset.index.entries):
            raise InputError(f"{dataset.source} has only one class to learn. {BLACK_AND_WHITE}")
        return dataset.absent_classes(len(self._classes))

    def _example(self, row: Row, rng: np.random.Generator | None = None) -> PictureExample:
        """With `rng`, the example is augmented."""
        image = row.medium("image")
        source = row.medium("mask")
        row.finish()
        with row.blamed():
            picture = load_image(image)
            mask = load_mask(source, picture.size, len(self._classes), self.options.palette)
            if not self.options.palette and is_black_and_white(mask):
                row.notes.add(BLACK_AND_WHITE)
            if rng:
                picture, mask = self._augmenter(picture, mask, rng)
            return PictureExample((self._processor.image(picture),), labels=self._processor.labels(mask))
