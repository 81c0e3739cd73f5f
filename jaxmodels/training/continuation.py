"""What a run has seen of its data, for a new run that trains on from it with the same rows."""

import copy
import io
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmodels.checkpoint.sources.locate import locate
from jaxmodels.data.index import Index, IndexedDataset
from jaxmodels.training.objectives.base import Objective

SEEN_FILE = "data.seen.npy"

# The settings that decide which rows are in which step.
_ORDERING = (
    *("seed", "validation_split", "sequence_length", "pack", "images", "clips"),
    *("batch_size", "num_generations", "steps", "epochs"),
)


def seen_by_earlier_run(objective: Objective, dataset: IndexedDataset) -> np.ndarray | None:
    """Returns the keys of the pieces that the model's own run has had in its last, unfinished pass over these rows."""
    model = objective.checkpoint
    settings = model.run.section("settings").values
    if not model.stored.step or settings.get("objective", "sft") != objective.recipe.objective:
        return None
    location = locate(model.origin, weights=False)
    files = {
        name: location.fetch(name).read_bytes() for name in ("data.index.npz", SEEN_FILE) if name in location.names
    }
    index = Index.from_bytes(files.get("data.index.npz", b""))
    if not index or index.digest != dataset.index.digest:
        return None

    earlier = copy.copy(objective)
    ordering: dict[str, Any] = {name: settings.get(name) for name in _ORDERING}
    earlier.recipe = replace(objective.recipe, warmup_steps=0, **ordering)
    rows = IndexedDataset(dataset.rows, objective.example_maker(), index)
    # Where the end of a text was held out, the index has only the rest.
    if earlier.recipe.validation_split and dataset.rows.options.text_part == (0, 1):
        rows, _ = rows.split(earlier.recipe.validation_split, earlier.recipe.seed)
    if SEEN_FILE in files:
        rows.seen = keys_from(files[SEEN_FILE])
    source = earlier.batch_source(rows, earlier.recipe.seed)
    taken = min(model.stored.step * earlier.recipe.batch_size, earlier.recipe.sequences(source.per_epoch))
    return source.seen_after(taken)


def keys_from(content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content))


def bytes_of(keys: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), keys)
    return file.getvalue()
