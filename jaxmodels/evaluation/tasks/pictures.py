"""Tasks for Sapiens2 and UniTok."""

from typing import Any

import numpy as np

from jaxmodels.data.examples.palette import Palette
from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources.opening import Rows
from jaxmodels.drawing import as_bytes
from jaxmodels.errors import InputError, first_few
from jaxmodels.evaluation.task import EvalOptions, Result, Task, batches
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.pictures.image import ImageSource, load_image
from jaxmodels.inputs.pictures.masks import (
    BLACK_AND_WHITE,
    UNLABELLED,
    Colours,
    is_black_and_white,
    load_mask,
    mask_from_logits,
)
from jaxmodels.metrics import Metric, mean_iou, psnr, ratio, ssim
from jaxmodels.progress import log

# As in UniTok's training logs: a code is in use if it gets over a hundredth of an even share.
_LEAST_SHARE = 0.01


class PictureTask(Task):
    def readable(self, runner: Runner) -> list[tuple[Row, ImageSource, Any]]:
        """Checks every row before the long work starts."""

        def check(row: Row, example: tuple[ImageSource, Any]) -> None:
            with row.blamed():
                self.check(runner, row, example[1], load_image(example[0]).size)

        self.check_with_model(check)
        found: list[Any] = [(row, *example) for row, example in zip(self.rows, self.examples, strict=True)]
        return found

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
        if is_black_and_white(load_mask(answer, size, len(runner.classes), self._colours)) and not self._colours:
            row.notes.add(BLACK_AND_WHITE)

    def run(self, runner: Runner) -> Result:
        classes = runner.classes
        size = runner.batch_size(self.options.batch_size)
        counts = []
        samples = []
        self._colours = self._palette.numbered(classes) if self._palette else ()
        readable = self.readable(runner)
        if all(BLACK_AND_WHITE in row.notes for row in self.rows):
            raise InputError(f"{self._source.name} has only one class to score. {BLACK_AND_WHITE}")
        for batch in batches(readable, size, "Segmenting", "picture"):
            pictures = [load_image(file) for _, file, _ in batch]
            all_logits = runner.segmentation_logits(
                [runner.prepare_media("image", picture) for picture in pictures], size
            )
            for (row, _, answer), picture, logits in zip(batch, pictures, all_logits, strict=True):
                truth = load_mask(answer, picture.size, len(classes), self._colours)
                guess = mask_from_logits(logits, picture.size)
                is_labelled = truth != UNLABELLED
                truth = truth[is_labelled]
                guess = guess[is_labelled]
                counts.append(
                    [np.bincount(each, minlength=len(classes)) for each in (truth[truth == guess], truth, guess)]
                )
                samples.append({"row": row.place, "pixels": truth.size, "correct": int(counts[-1][0].sum())})
        hits, actual, guessed = np.array(counts).swapaxes(0, 1)
        if not actual.any():
            raise InputError(f"Every pixel of the masks is {UNLABELLED}, which means unlabelled. Give class numbers.")
        if absent := [classes[number] for number in np.flatnonzero(~actual.any(axis=0))]:
            log.warning(
                "The masks have no pixel of %s. Such a class has an IoU of 0 if the model predicts it anywhere, and is "
                "otherwise left out of the mean.",
                first_few(absent, 32),
            )
        unions = actual + guessed - hits
        metrics = {"mean_iou": mean_iou(hits, unions), "pixel_accuracy": ratio(hits.sum(axis=1), actual.sum(axis=1))}
        for number in np.flatnonzero(unions.any(axis=0)):
            metrics[f"iou_{classes[number]}"] = ratio(hits[:, number], unions[:, number])
        return Result(metrics, samples)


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
        books = runner.module.config.quantizer
        size = runner.batch_size(self.options.batch_size)
        samples = []
        texts = runner.embed_labels(self._labels, self.options.template) if self._labels else None
        counts = np.zeros((books.codebooks, books.codebook_size), int)
        for batch in batches(self.readable(runner), size, "Rebuilding", "picture"):
            media = [runner.prepare_media("image", file) for _, file, _ in batch]
            codes = runner.encode(media, size)
            np.add.at(counts, (np.arange(books.codebooks)[:, None], np.hstack(codes)), 1)
            embeddings = codes if texts is None else runner.embed_codes(codes, size)
            for (row, _, label), seen, rebuilt, embedding in zip(
                batch, media, runner.reconstruct(codes, size), embeddings, strict=True
            ):
                pair = as_bytes(seen.arrays[0][0]), as_bytes(rebuilt)
                sample: dict[str, Any] = {"row": row.place, "psnr": psnr(*pair), "ssim": ssim(*pair)}
                if label and texts is not None:
                    sample |= {"label": label, "guess": next(iter(runner.rank_labels(embedding, self._labels, texts)))}
                samples.append(sample)
        metrics = {name: ratio([sample[name] for sample in samples]) for name in ("psnr", "ssim")}
        used = counts > _LEAST_SHARE * counts.mean()
        metrics["codebook_usage"] = Metric(float(used.mean()), None, len(samples))
        if correct := [sample["guess"] == sample["label"] for sample in samples if "guess" in sample]:
            metrics["zero_shot_accuracy"] = ratio(correct)
        return Result(metrics, samples)
