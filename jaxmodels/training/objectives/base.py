"""What the training step and loop need from an objective."""

import abc
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.base import BatchSource
from jaxmodels.data.index import Example, IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.config.objectives import ObjectiveConfig
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.reference import ReferenceModel

BatchT = TypeVar("BatchT")
"""A named tuple of arrays with a row axis first. Its `size` property counts the real tokens or pictures."""
ConfigT = TypeVar("ConfigT", bound=ObjectiveConfig)


class Loss(NamedTuple):
    """Sums over a batch's targets. The step divides them by the count, however the batch was split."""

    total: Array
    metrics: dict[str, Array]
    """Anything else to log beside the loss, by name."""


class LossContext(NamedTuple):
    axis: str | None = None
    """The name of pmap's axis, for a loss that compares rows across devices."""
    reference: Any = None
    """The module of `Objective.reference` or `Objective.loss_network`, which is never trained."""


class RolloutSource(Protocol):
    """Completes batches with the model's own replies, for an objective that trains on those."""

    def batch(self, module: Any, source: Any, prompts: Any, step: int) -> tuple[Any, dict[str, Any]]:
        """Turns a batch of the objective's `batch_source` into the one for its `loss`, with metrics to log."""

    def validate(self, module: Any, source: Any, step: int) -> dict[str, float]:
        """Scores the held-out prompts, in place of the loss. The lowest `loss` that it returns is the best."""


@dataclass(eq=False)
class Objective(abc.ABC, Generic[BatchT]):
    """Turns rows of data into batches on the host, and a batch into a loss under jit."""

    checkpoint: Checkpoint
    config: TrainingConfig
    reads_weights: bool = True
    """False for `plan`, which opens any further model by its headers alone."""

    def own_config(self, kind: type[ConfigT]) -> ConfigT:
        """Returns the settings that only this objective has, under their type."""
        assert isinstance(self.config.objective, kind)
        return self.config.objective

    def recorded_settings(self) -> dict[str, Any]:
        """Returns what `run.json` holds in place of each setting that is a function, a file or a model."""
        return {}

    def code_fingerprints(self) -> dict[str, str]:
        """Returns a digest of each setting that is the user's own code, of which the record has only the name."""
        return {}

    @property
    def longest_allowed(self) -> int:
        """The most tokens in a sequence. Pictures have no such limit."""
        return sys.maxsize

    @property
    def reference(self) -> Checkpoint | None:
        """A frozen model that the loss needs. `self.checkpoint` stands for the weights that the run began with."""
        return None

    @property
    def learns_from_itself(self) -> bool:
        """Whether the loss is lowest at the first weights, so that all there is to learn is what `--ship` loses."""
        return False

    def loss_network(self) -> ReferenceModel | None:
        """Returns a frozen module that the loss needs and that is no checkpoint's, in place of a `reference`."""
        return None

    def announce(self) -> None:
        """Logs what the user should know of the loss, as a job begins."""

    def rollout_source(self, devices: Devices) -> RolloutSource | None:
        return None

    @abc.abstractmethod
    def example_maker(self) -> Callable[[Row], Example]:
        """Returns a function that reads a row's fields and calls its `finish`. Worker threads run it at once."""

    @abc.abstractmethod
    def batch_source(self, dataset: IndexedDataset, seed: int) -> BatchSource:
        """Returns the series of batches of the checked rows."""

    def validation_source(self, dataset: IndexedDataset) -> BatchSource:
        """Returns the batches of held-out rows, which are the same in every validation."""
        return self.batch_source(dataset, 0)

    def too_long(self, dataset: IndexedDataset) -> np.ndarray:
        """Returns the numbers of the rows that fit into no sequence, and so are left out."""
        return np.zeros(0, int)

    def preview(self, dataset: IndexedDataset) -> str | None:
        """Shows the first row as the model reads it, if there is anything to show."""
        return None

    @abc.abstractmethod
    def largest_row(self, media: Mapping[str, int], scored: float) -> tuple[BatchT, str]:
        """Returns a batch of one row for `plan` to compile, and its description.

        A sequence holds this many `media` of each kind, and the share `scored` of its tokens are targets.
        """

    @abc.abstractmethod
    def target_count(self, batch: BatchT) -> Array:
        """Counts what the loss is a mean over. The step needs the whole batch's count before any gradient."""

    @abc.abstractmethod
    def loss(self, module: Any, batch: BatchT, context: LossContext) -> Loss:
        """Runs the module on a micro-batch."""
