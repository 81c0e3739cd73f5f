"""Tasks for Sapiens2 and UniTok."""

from typing import Any, NamedTuple

import numpy as np

from jaxmodels.data.examples.palette import Palette
from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources.opening import Rows
from jaxmodels.drawing import as_bytes
from jaxmodels.errors import InputError
from jaxmodels.evaluation.task import EvalOptions, Result, Task, batches
from jaxmodels.heads.segmentation import class_names, count_pixels, segmentation_metrics
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.unitok import ZeroShotClassifier, embed_codes
from jaxmodels.inputs.pictures.image import ImageSource, load_image
from jaxmodels.inputs.pictures.masks import (
    BLACK_AND_WHITE,
    Colours,
    is_black_and_white,
    load_mask,
    mask_from_logits,
)
from jaxmodels.metrics import Metric, psnr, ratio, ssim
from jaxmodels.progress import log

# As in UniTok's training logs: a code is in use if it gets over a hundredth of an even share.
_LEAST_SHARE = 0.01


class PictureRow(NamedTuple):
    row: Row
    image: ImageSource
    answer: Any
    """What the task compares with: a mask's source, a head's label sources, or a label."""


class PictureTask(Task):
    """A task whose `parse` returns a picture's source and its answer."""

    def readable(self, runner: Runner) -> list[PictureRow]:
        """Checks every row before the long work starts."""

        def check(row: Row, example: tuple[ImageSource, Any]) -> None:
            image, answer = example
            with row.blamed():
                self.check(runner, row, answer, load_image(image).size)

        self.check_with_model(check)
        return [PictureRow(row, image, answer) for row, (image, answer) in zip(self.rows, self.examples, strict=True)]

    def check(self, runner: Runner, row: Row, answer: Any, size: tuple[int, int]) -> None:
        """Refuses an answer that does not suit the model or the picture."""


class Segmentation(PictureTask):
    uses = ("segment",)

    def __init__(self, rows: Rows, options: EvalOptions, limit: int | None = None) -> None:
        self._palette = None if options.palette is None else Palette.read(options.palette)
        self._colours: Colours = ()
        super().__init__(rows, options, limit)

    def parse(self, row: Row) -> tuple[ImageSource, Any]:
        return row.medium("image"), row.medium("mask")

    def check(self, runner: Runner, row: Row, answer: Any, size: tuple[int, int]) -> None:
        mask = load_mask(answer, size, len(class_names(runner)), self._colours)
        if is_black_and_white(mask) and not self._colours:
            row.notes.add(BLACK_AND_WHITE)

    def run(self, runner: Runner) -> Result:
        classes = class_names(runner)
        batch_size = runner.batch_size(self.options.batch_size)
        counts = []
        samples = []
        self._colours = self._palette.numbered(classes) if self._palette else ()
        readable = self.readable(runner)
        if all(BLACK_AND_WHITE in row.notes for row in self.rows):
            raise InputError(f"{self._source.name} has only one class to score. {BLACK_AND_WHITE}")
        for batch in batches(readable, batch_size, "Segmenting", "picture"):
            pictures = [load_image(example.image) for example in batch]
            media = [runner.prepare_media("image", picture) for picture in pictures]
            batch_logits = runner.segmentation_logits(media, batch_size)
            for example, picture, logits in zip(batch, pictures, batch_logits, strict=True):
                true_mask = load_mask(example.answer, picture.size, len(classes), self._colours)
                pixels = count_pixels(true_mask, mask_from_logits(logits, picture.size), len(classes))
                counts.append(pixels)
                samples.append(
                    {"row": example.row.place, "pixels": int(pixels.actual.sum()), "correct": int(pixels.correct.sum())}
                )
        return Result(segmentation_metrics(counts, classes), samples)


class Reconstruction(PictureTask):
    """Scores how well codes rebuild their pictures, and zero-shot classification if the rows have labels."""

    def __init__(self, rows: Rows, options: EvalOptions, limit: int | None = None) -> None:
        super().__init__(rows, options, limit)
        present = sorted({label for _, label in self.examples if label})
        self._labels = list(options.labels or present) if present else []
        if len(self._labels) < 2 and (present or options.labels):
            log.warning(
                "Zero-shot accuracy needs pictures in folders named after two or more labels, so it is left out."
            )
            self._labels = []
        self.uses = ("encode", "decode", "classify") if self._labels else ("encode", "decode")

    def parse(self, row: Row) -> tuple[ImageSource, str]:
        label = row.text("label", "")
        if label and self.options.labels and label not in self.options.labels:
            row.refuse("label", "one of --labels")
        return row.medium("image"), label

    def run(self, runner: Runner) -> Result:
        quantizer = runner.module.config.quantizer
        batch_size = runner.batch_size(self.options.batch_size)
        classifier = ZeroShotClassifier(runner, self._labels, self.options.template) if self._labels else None
        code_counts = np.zeros((quantizer.codebooks, quantizer.codebook_size), int)
        samples = []
        for batch in batches(self.readable(runner), batch_size, "Rebuilding", "picture"):
            media = [runner.prepare_media("image", example.image) for example in batch]
            codes = runner.encode(media, batch_size)
            np.add.at(code_counts, (np.arange(quantizer.codebooks)[:, None], np.hstack(codes)), 1)
            embeddings = embed_codes(runner, codes, batch_size) if classifier else []
            reconstructions = runner.reconstruct(codes, batch_size)
            for index, (row, _, label) in enumerate(batch):
                original = as_bytes(media[index].arrays[0][0])
                rebuilt = as_bytes(reconstructions[index])
                sample: dict[str, Any] = {
                    "row": row.place,
                    "psnr": psnr(original, rebuilt),
                    "ssim": ssim(original, rebuilt),
                }
                if label and classifier:
                    likeliest_label = next(iter(classifier.probabilities(embeddings[index])))
                    sample |= {"label": label, "guess": likeliest_label}
                samples.append(sample)
        metrics = {name: ratio([sample[name] for sample in samples]) for name in ("psnr", "ssim")}
        used = code_counts > _LEAST_SHARE * code_counts.mean()
        metrics["codebook_usage"] = Metric(float(used.mean()), None, len(samples))
        if correct := [sample["guess"] == sample["label"] for sample in samples if "guess" in sample]:
            metrics["zero_shot_accuracy"] = ratio(correct)
        return Result(metrics, samples)
