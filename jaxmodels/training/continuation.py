"""What a run has seen of its data, for a new run that trains on from it with the same rows."""

import copy
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmodels.checkpoint.sources.locate import locate
from jaxmodels.data.index import Index, IndexedDataset
from jaxmodels.training.config.objectives import GRPOConfig
from jaxmodels.training.config.training import BatchConfig, TrainingConfig
from jaxmodels.training.objectives.base import Objective

SEEN_FILE = "data.seen.npy"


def seen_by_earlier_run(objective: Objective, dataset: IndexedDataset) -> np.ndarray | None:
    """Returns the keys of the pieces that the model's own run has had in its last, unfinished pass over these rows."""
    model = objective.checkpoint
    settings = model.run.section("settings").values
    if not model.stored.step or settings.get("objective", "sft") != objective.config.objective.name:
        return None
    if dataset.mix or settings.get("mix"):  # The sources of a mixture have no pass in common.
        return None
    location = locate(model.origin, weights=False)
    files = {
        name: location.fetch(name).read_bytes() for name in ("data.index.npz", SEEN_FILE) if name in location.names
    }
    index = Index.from_bytes(files.get("data.index.npz", b""))
    if not index or index.digest != dataset.index.digest:
        return None

    earlier = copy.copy(objective)
    earlier.config = config = _with_ordering_of(settings, objective.config)
    rows = IndexedDataset(dataset.rows, objective.example_maker(), index)
    # Where the end of a text was held out, the index has only the rest.
    if config.data.held_out_share and dataset.rows.options.text_part == (0, 1):
        rows, _ = rows.split(config.data.held_out_share, config.seed)
    if SEEN_FILE in files:
        rows.seen = keys_from(files[SEEN_FILE])
    source = earlier.batch_source(rows, config.seed)
    taken = min(model.stored.step * config.batch.size, config.total_sequences(source.per_epoch))
    return source.seen_after(taken)


def _with_ordering_of(recorded: Mapping[str, Any], config: TrainingConfig) -> TrainingConfig:
    """Takes from a run's record the settings that decide which rows are in which step."""
    objective = config.objective
    if isinstance(objective, GRPOConfig):
        objective = objective.replace(num_generations=recorded["num_generations"])
    return config.replace(
        steps=recorded["steps"],
        epochs=recorded.get("epochs"),
        seed=recorded["seed"],
        batch=BatchConfig.from_keywords(recorded).replace(max_image_tokens=config.batch.max_image_tokens),
        data=config.data.replace(validation_split=recorded.get("validation_split")),
        objective=objective,
    )


def keys_from(content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content))


def bytes_of(keys: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, keys)
    return file.getvalue()
