"""Opens a run's training and validation data, with the indexes that the run's folder keeps of them."""

from dataclasses import replace
from typing import Any

from jaxmodels.data.batches.base import BatchSource
from jaxmodels.data.index import Index, IndexedDataset
from jaxmodels.data.sources.opening import Rows, open_rows
from jaxmodels.data.sources.options import TRAINING_TEXT_BLOCK, DataOptions
from jaxmodels.data.sources.splits import VALIDATION_SPLITS
from jaxmodels.errors import InputError
from jaxmodels.parallel import hosts
from jaxmodels.progress import log
from jaxmodels.training import continuation, version1
from jaxmodels.training.config.training import DataConfig
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.run_folder.folder import RunFolder

_MOST_LEFT_OUT = 0.03


def reading_options(config: DataConfig) -> DataOptions:
    options = DataOptions.of(
        split=config.split,
        subset=config.subset,
        columns=config.columns,
        skip_bad_rows=config.skip_bad_rows,
        workers=config.workers,
    )
    return replace(options, text_block=TRAINING_TEXT_BLOCK)


class RunData:
    def __init__(self, objective: Objective, folder: RunFolder) -> None:
        self._objective = objective
        self._config = objective.config
        self._folder = folder
        self.new_files: dict[str, bytes] = {}
        """The files to add to the run's folder."""
        self.skipped_rows = 0
        """How many rows of the training and validation data are left out as bad ones."""
        self.long_rows = 0
        """How many are left out for their length."""
        self.validation: dict[str, BatchSource] = {}
        """Each source of held-out rows, under a short name for the log."""
        options = replace(reading_options(self._config.data), as_version2=folder.version < 3)
        if folder.version == 1:
            self._open_as_version1(options)
        else:
            self._open(options)
        self._check_parts_have_data()

    def position_after(self, step: int) -> dict[str, Any]:
        """Returns what a checkpoint of this step must hold for `resume_from`. Indexed rows need nothing."""
        return {}

    def resume_from(self, step: int, position: dict[str, Any]) -> None:
        """Prepares to give the batches after this step, which is 0 for a new run."""

    def _open(self, options: DataOptions) -> None:
        dataset, held_out = self._datasets(options)
        self._recall_seen(dataset)
        if first_row := self._objective.preview(dataset):
            log.info("%s", first_row)
        self.batches: BatchSource = self._objective.batch_source(dataset, self._config.seed)
        if held_out:
            self.validation = {"held_out": self._objective.validation_source(held_out)}

    def _open_as_version1(self, options: DataOptions) -> None:
        data = self._config.data
        pack = self._config.batch.pack
        self.batches = version1.batch_source(self._objective, data.sources, options, self._config.seed, pack)
        if data.validation_data is not None:
            self.validation = {
                "held_out": version1.batch_source(self._objective, data.validation_data, options, 0, pack)
            }
        elif data.validation_split_name:
            raise InputError("This run began without --validation-split. Leave it out to resume.")

    def _check_parts_have_data(self) -> None:
        parts = self._config.weights.parts
        idle = [part for part in parts if part in self.batches.idle_parts]
        source = self.batches.dataset.source
        names = " or ".join(idle)
        if len(idle) == len(parts):
            raise InputError(f"{source} has no input for the {names} tower. Add some, or train the decoder.")
        if idle:
            log.warning("%s has no input for the %s tower, which will learn nothing.", source, names)

    def _datasets(self, options: DataOptions) -> tuple[IndexedDataset, IndexedDataset | None]:
        """Returns the rows to train on, and any to validate on."""
        data = self._config.data
        rows = open_rows(data.sources, options)
        share = data.held_out_share
        # There are too few files to hold out whole ones, so each gives its end.
        if share and rows.are_text_files and share * len(rows.sources) < 1 and not options.as_version2:
            start = open_rows(data.sources, replace(options, text_part=(0, 1 - share)))
            end = open_rows(data.sources, replace(options, text_part=(1 - share, 1)))
            return self._indexed(start, "data"), self._indexed(end, "validation")
        dataset = self._indexed(rows, "data")
        if share:
            return dataset.split(share, self._config.seed)
        if data.validation_data is None and not data.validation_split_name:
            return dataset, None
        sources = data.sources if data.validation_data is None else data.validation_data
        # --subset belongs to --data, and so applies only where the validation rows come from the same data set.
        subset = options.subset if options.subset and data.sources in (sources, (sources,)) else None
        options = replace(options, split=data.validation_split_name, subset=subset, default_splits=VALIDATION_SPLITS)
        return dataset, self._indexed(open_rows(sources, options), "validation")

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
        is_unchanged = not any(hosts.gather(change))
        dataset = IndexedDataset.checked(rows, self._objective.example_maker(), index if is_unchanged else None)
        if not is_unchanged:
            self.new_files[file] = dataset.index.to_bytes()
        self.skipped_rows += len(dataset.index.findings.errors)
        self._check_lengths(dataset)
        return dataset

    def _check_lengths(self, dataset: IndexedDataset) -> None:
        too_long = self._objective.too_long(dataset)
        self.long_rows += len(too_long)
        if not len(too_long):
            return
        longest = int(too_long[dataset.lengths[too_long].argmax()])
        found = (
            f"{len(too_long)} of {len(dataset)} rows of {dataset.source} are longer than the sequence length, "
            f"{self._objective.longest_allowed} tokens. The longest is {dataset.row(longest).place}, with "
            f"{dataset.lengths[longest]}."
        )
        options = dataset.rows.options
        if len(too_long) > _MOST_LEFT_OUT * len(dataset) and not (options.skip_bad_rows or options.as_version2):
            or_skip = ", or add --skip-bad-rows to go on without them" if len(too_long) < len(dataset) else ""
            raise InputError(f"{found} Raise --sequence-length, or shorten them{or_skip}.")
        log.warning("%s They are left out.", found)

    def _recall_seen(self, dataset: IndexedDataset) -> None:
        """A new run asks the run that its model comes from, and keeps the answer for its own resumes."""
        with hosts.failing_together():
            if content := self._folder.read(continuation.SEEN_FILE):
                dataset.seen = continuation.keys_from(content)
            elif not self._folder.has_begun:
                seen = continuation.seen_by_earlier_run(self._objective, dataset)
                if seen is not None and len(seen):
                    dataset.seen = seen
                    self.new_files[continuation.SEEN_FILE] = continuation.bytes_of(seen)
                    log.info("The rows that %s has not yet seen come first.", self._objective.checkpoint.name)
