"""Examples and batches of pictures, with masks or captions. A batch follows from the seed and the step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.inputs.image import load_image
from jaxmodels.inputs.masks import UNLABELLED, load_mask
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.rows import Row
from jaxmodels.models.picture_batch import PictureBatch
from jaxmodels.training.corpus import Corpus
from jaxmodels.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class PictureExample:
    media: tuple[Media]
    labels: np.ndarray | None
    caption: np.ndarray | None

    @property
    def length(self) -> int:
        """Its count of targets."""
        return 1 if self.labels is None else int((self.labels != UNLABELLED).sum())

    @property
    def has_text(self) -> bool:
        return self.caption is not None


class PictureMaker:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._processor: Any = checkpoint.processor(checkpoint.parts)
        self._classes = len(checkpoint.whole_config.head.classes) if "segment" in checkpoint.uses else 0
        self._shape = self._processor.largest("image").arrays[0].shape[1:]

    def __call__(self, row: Row) -> PictureExample:
        file, mask = row.file("image"), row.mask() if self._classes else None
        text = "" if self._classes else row.fields.text("caption", "")
        with row.blamed():
            picture, labels, caption = load_image(file), None, None
            if mask:
                labels = self._processor.labels(load_mask(mask, picture.size, self._classes))
            if text:
                self._checkpoint.require("text")
                caption = self._processor.text(text, self._checkpoint.tokenizer).arrays[0][0]
            return PictureExample((self._processor.image(picture),), labels, caption)

    def blank(self, rows: int, *, captions: bool) -> PictureBatch:
        pixels = np.zeros((rows, *self._shape), np.float32)
        batch = PictureBatch(pixels, np.zeros(rows, bool))
        if self._classes:
            return batch._replace(labels=np.stack([self._processor.labels(np.array([[UNLABELLED]]))] * rows))
        context = self._checkpoint.whole_config.text.context
        return batch._replace(captions=np.zeros((rows, context), np.int32)) if captions else batch


class Pictures:
    """The endless series of a run's pictures, shuffled in each epoch."""

    unit = "pictures"

    def __init__(self, corpus: Corpus, maker: PictureMaker, seed: int) -> None:
        if not corpus.lengths.any():
            raise InputError(f"Every pixel of the masks of {corpus.source} is {UNLABELLED}. Give class numbers.")
        self.corpus, self._maker, self.per_epoch = corpus, maker, len(corpus.lengths)
        self._captions = bool(corpus.has_text.any())
        self.idle_parts = () if self._captions else ("text",)
        self._order = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(self.per_epoch)
        )

    def __str__(self) -> str:
        return f"{self.per_epoch} pictures" + f", {self.corpus.has_text.sum()} with captions" * self._captions

    def batch(self, numbers: Sequence[int | None]) -> PictureBatch:
        """None gives a row of padding."""
        batch = self._maker.blank(len(numbers), captions=self._captions)
        for row, number in enumerate(numbers):
            if number is not None:
                epoch, index = divmod(number, self.per_epoch)
                example = self.corpus.example(int(self._order(epoch)[index]))
                batch.pixels[row], batch.real[row] = example.media[0].arrays[0][0], True
                for target, values in ((batch.labels, example.labels), (batch.captions, example.caption)):
                    if values is not None:
                        target[row] = values
        return batch
