"""Opens a run's training and validation data, with the indexes that the run's folder keeps of them."""

from dataclasses import dataclass, replace

from jaxmodels.data.index import Index, IndexedDataset
from jaxmodels.data.loading import BatchSource
from jaxmodels.data.sources import Data, Rows, open_rows
from jaxmodels.data.tables import TRAINING_TEXT_BLOCK, VALIDATION_SPLITS, DataOptions
from jaxmodels.errors import InputError
from jaxmodels.parallel import hosts
from jaxmodels.progress import log
from jaxmodels.training import version1
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.run_folder.folder import RunFolder


@dataclass(frozen=True)
class DataRequest:
    data: Data
    options: DataOptions
    validation_data: Data = None
    validation_split: str | None = None
    """The name of the split that holds the validation rows. A share to hold out is part of the recipe."""


class RunData:
    def __init__(self, objective: Objective, request: DataRequest, folder: RunFolder) -> None:
        self._objective, self._folder, recipe = objective, folder, objective.recipe
        self.new_indexes: dict[str, bytes] = {}
        """The files to add to the run's folder."""
        self.validation: BatchSource | None = None
        options = replace(request.options, text_block=TRAINING_TEXT_BLOCK)
        if folder.version == 1:
            self.batches = version1.batch_source(objective, request.data, options, recipe.seed)
            if request.validation_data is not None:
                self.validation = version1.batch_source(objective, request.validation_data, options, 0)
            elif request.validation_split:
                raise InputError("This run began without --validation-split. Leave it out to resume.")
            return
        dataset, held_out = self._indexed(open_rows(request.data, options), "data"), None
        if recipe.validation_split:
            dataset, held_out = dataset.split(recipe.validation_split, recipe.seed)
        elif request.validation_data is not None or request.validation_split:
            data = request.data if request.validation_data is None else request.validation_data
            subset = options.subset if options.subset and request.data in (data, (data,)) else None
            options = replace(options, split=request.validation_split, subset=subset, default_splits=VALIDATION_SPLITS)
            held_out = self._indexed(open_rows(data, options), "validation")
        if first := objective.preview(dataset):
            log.info("%s", first)
        self.batches = objective.batch_source(dataset, recipe.seed)
        self.validation = objective.validation_source(held_out) if held_out else None

    def _indexed(self, rows: Rows, name: str) -> IndexedDataset:
        file = f"{name}.index.npz"
        with hosts.failing_together():
            index = Index.from_bytes(self._folder.read(file))
            change = index.change_in(rows) if index else "it has no index"
            if index and change and name == "data":  # Other validation data does no harm to the run.
                raise InputError(
                    f"{self._folder.name} holds a run on other data: {change}. Restore the data to resume it, or "
                    "give another --out to start a new one."
                )
        if not any(hosts.gather(change)):
            return IndexedDataset.checked(rows, self._objective.example_maker(), index)
        dataset = IndexedDataset.checked(rows, self._objective.example_maker())
        self.new_indexes[file] = dataset.index.to_bytes()
        return dataset
