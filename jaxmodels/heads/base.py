"""What the heads' tasks have in common."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.pictures import PictureExample
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError
from jaxmodels.heads.prediction import Prediction
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.pictures.maps import load_region
from jaxmodels.inputs.pictures.resampling import centres, resized
from jaxmodels.metrics import Metric, ratio
from jaxmodels.models.sapiens2.config import Sapiens2Config
from jaxmodels.models.sapiens2.processor import Sapiens2Processor

Scores = dict[str, Any]
"""What one sample adds to the metrics. Its plain numbers are also shown as the sample's own."""


class Subject(NamedTuple):
    """A picture, with what the user knows of where the people are."""

    picture: Image.Image
    boxes: np.ndarray | None = None
    mask: np.ndarray | None = None


class HeadTask(abc.ABC):
    name: ClassVar[str]

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.full_config
        processor = checkpoint.processor(checkpoint.parts_for("predict"))
        assert isinstance(config, Sapiens2Config) and config.head and isinstance(processor, Sapiens2Processor)
        if config.task != self.name:
            raise InputError(f"{checkpoint.name} is a {config.task} model. For {self.name}, give one with that head.")
        self.config = config.head
        self.processor = processor

    # Predicting

    def subject(self, picture: Image.Image, boxes: Any = None, mask: Any = None) -> Subject:
        """Checks what the user has given with a picture."""
        if boxes is not None:
            raise InputError(f"Boxes are for a pose model, and this is a {self.name} model. Leave them out.")
        if mask is not None:
            raise InputError(
                f"A mask is for a normal or a pointmap model, and this is a {self.name} model. Leave it out."
            )
        return Subject(picture)

    def predict(self, runner: Runner, subjects: Sequence[Subject], batch_size: int = 0) -> list[Prediction]:
        inputs_by_subject = [self.inputs(subject) for subject in subjects]
        runner.require("predict")
        all_inputs = [medium for inputs in inputs_by_subject for medium in inputs]
        outputs = iter(runner.run_method("__call__", all_inputs, batch_size))
        return [
            self.finish(subject, list(itertools.islice(outputs, len(inputs))))
            for subject, inputs in zip(subjects, inputs_by_subject, strict=True)
        ]

    def inputs(self, subject: Subject) -> list[Media]:
        return [self.processor.image(subject.picture)]

    @abc.abstractmethod
    def finish(self, subject: Subject, outputs: list[np.ndarray]) -> Prediction:
        """Takes the head's output for each of the subject's `inputs` back to the picture."""

    # Labels

    @classmethod
    @abc.abstractmethod
    def label_sources(cls, row: Row) -> Any:
        """Takes the labels' fields from a row, and opens no file."""

    @abc.abstractmethod
    def labels(self, row: Row, sources: Any, size: tuple[int, int]) -> Any:
        """Loads the labels, and checks them against the model and the size of their picture."""

    # Training

    @abc.abstractmethod
    def example(self, picture: Image.Image, labels: Any) -> PictureExample: ...

    @abc.abstractmethod
    def target_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shapes of an example's targets and weights."""

    @abc.abstractmethod
    def losses(self, outputs: Array, targets: Array, weights: Array) -> dict[str, Array]:
        """Returns each term of the loss, summed over a batch. The sum of the weights divides them."""

    # Scoring

    def labelled_subject(self, picture: Image.Image, labels: Any) -> Subject:
        return Subject(picture)

    @abc.abstractmethod
    def score(self, prediction: Prediction, labels: Any) -> Scores: ...

    @abc.abstractmethod
    def metrics(self, scores: Sequence[Scores]) -> dict[str, Metric]: ...


class MapTask(HeadTask):
    """A head that gives values for each pixel. Its labels are a map of the picture's size, with NaN for the unknown."""

    def target_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        width, height = self.processor.output_size
        channels = len(self.config.classes) + (1 if self.config.scale else 0)
        return (height, width, channels), (height, width, 1)

    def restored(self, subject: Subject, maps: np.ndarray) -> np.ndarray:
        """Cuts off any padding, resizes to the picture, and blanks what is outside the subject's mask."""
        maps = resized(maps[self.processor.content(subject.picture.size)], subject.picture.size)
        return maps if subject.mask is None else np.where(subject.mask[..., None], maps, np.float32(np.nan))

    def placed(self, labels: np.ndarray) -> np.ndarray:
        """Lays labels over the head's maps. Each pixel takes the nearest, since a mix across an edge is no surface."""
        width, height = self.processor.output_size
        maps = np.full((height, width, labels.shape[-1]), np.nan, np.float32)
        content = maps[self.processor.content((labels.shape[1], len(labels)))]
        rows = centres(labels.shape[0], content.shape[0]).round().astype(int)
        columns = centres(labels.shape[1], content.shape[1]).round().astype(int)
        content[...] = labels[rows[:, None], columns]
        return maps

    def example_of(self, picture: Image.Image, targets: np.ndarray) -> PictureExample:
        known = np.isfinite(targets).all(axis=-1, keepdims=True)
        return PictureExample((self.processor.image(picture),), targets=np.nan_to_num(targets), weights=known)


class SurfaceTask(MapTask):
    """A head whose background was never trained, and so is masked."""

    def subject(self, picture: Image.Image, boxes: Any = None, mask: Any = None) -> Subject:
        subject = super().subject(picture, boxes)
        return subject if mask is None else subject._replace(mask=load_region(mask, picture.size))

    @classmethod
    def label_sources(cls, row: Row) -> tuple[Any, Any]:
        """Returns the source of the map, and that of its mask or None."""
        source = row.medium(cls.name)
        mask = row.medium("mask") if "mask" in row else None
        return source, mask

    def masked(self, values: np.ndarray, known: np.ndarray, mask: Any) -> np.ndarray:
        if mask is not None:
            known = known & load_region(mask, (known.shape[1], len(known)))
        if not known.any():
            raise InputError(
                f"No pixel of the {self.name} labels is known and inside the mask. Mend it, or leave it out."
            )
        return np.where(known[..., None], values, np.float32(np.nan))


def step_errors(errors: Array, weights: Array) -> list[Array]:
    """Returns how the errors change between known neighbours, downwards and across."""
    return [
        jnp.diff(errors, axis=1) * weights[:, 1:] * weights[:, :-1],
        jnp.diff(errors, axis=2) * weights[:, :, 1:] * weights[:, :, :-1],
    ]


def pixel_means(scores: Sequence[Scores], *names: str) -> dict[str, Metric]:
    """Returns means over all the pixels, from each sample's own mean. One named "rms..." is a root mean square."""
    pixels = np.array([sample["pixels"] for sample in scores])
    metrics = {}
    for name in names:
        values = np.array([sample[name] for sample in scores])
        if name.startswith("rms"):
            metrics[name] = _root(ratio(values**2 * pixels, pixels))
        else:
            metrics[name] = ratio(values * pixels, pixels)
    return metrics


def _root(square: Metric) -> Metric:
    assert square.shares is not None
    slope = 0.5 / max(square.value, 1e-30) ** 0.5
    stderr = None if square.stderr is None else square.stderr * slope
    return Metric(square.value**0.5, stderr, square.samples, square.shares * slope)
