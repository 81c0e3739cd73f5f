"""Opens a run's training and validation data, with the indexes that the run's folder keeps of them."""

import itertools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from jaxmodels.data.batches.base import BatchSource
from jaxmodels.data.batches.stream import StreamedBatches
from jaxmodels.data.index import Index, IndexedDataset
from jaxmodels.data.sources.opening import Data, Rows, is_from_datasets, open_rows, separate_sources
from jaxmodels.data.sources.options import TRAINING_TEXT_BLOCK, DataOptions
from jaxmodels.data.sources.splits import VALIDATION_SPLITS
from jaxmodels.errors import InputError
from jaxmodels.parallel import hosts
from jaxmodels.progress import elapsed_time, log
from jaxmodels.training import continuation, streaming, version1
from jaxmodels.training.config.training import DataConfig
from jaxmodels.training.long_rows import check_lengths
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.parts import PROJECTOR, parts_without_input
from jaxmodels.training.run_folder.folder import RunFolder

_ONLY_NAME = "held_out"


def reading_options(config: DataConfig) -> DataOptions:
    options = DataOptions.of(
        split=config.split,
        subset=config.subset,
        columns=config.columns,
        skip_bad_rows=config.skip_bad_rows,
        workers=config.workers,
    )
    return replace(options, text_block=TRAINING_TEXT_BLOCK)


def named_sources(data: Data) -> dict[str, Data]:
    """Gives each source of validation data a short name of its own."""
    if isinstance(data, Mapping) and not is_from_datasets(data):
        if not data or not all(name and isinstance(name, str) for name in data):
            raise InputError("`validation_data` is a dict, so give it a name for each source, as in {'maths': PATH}.")
        return dict(data)
    sources = separate_sources(data)
    if len(sources) == 1:
        return {_ONLY_NAME: sources[0]}
    named: dict[str, Data] = {}
    for source in sources:
        stem = _stem(source) if isinstance(source, str | os.PathLike) else "rows"
        candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        named[next(name for name in candidates if name not in named)] = source
    return named


def _stem(source: str | os.PathLike[str]) -> str:
    """A glob such as `maths/*.jsonl` is named after its folder."""
    path = PurePath(source)
    names = (re.sub(r"[^\w.-]+", "_", part).strip("_.-") for part in (path.stem, *reversed(path.parent.parts)))
    return next(filter(None, names), "rows")


def _is_among(source: Data, training_data: Data) -> bool:
    return all(given in separate_sources(training_data) for given in separate_sources(source))


def _check_mix(config: DataConfig) -> None:
    count = len(separate_sources(config.sources))
    if config.mix and len(config.mix) != count:
        raise InputError(
            f"The weights of --mix number {len(config.mix)}, and the sources of --data {count}. Give one weight for "
            "each --data, in the same order. A folder or a glob is one source."
        )
    if not all(map(math.isfinite, config.mix)):
        raise InputError("A weight of --mix is infinite. Give numbers such as 3,1.")


class RunData:
    def __init__(self, objective: Objective, folder: RunFolder) -> None:
        self._objective = objective
        self._config = objective.config
        self._folder = folder
        self.new_files: dict[str, bytes] = {}
        """The files to add to the run's folder."""
        self.validation: dict[str, BatchSource] = {}
        """Each source of held-out rows, under a short name for the log."""
        self.batches: BatchSource
        self._stream: StreamedBatches | None = None
        self._skipped_rows = 0
        self._long_rows = 0
        _check_mix(self._config.data)
        options = replace(reading_options(self._config.data), as_version2=folder.version < 3)
        with hosts.failing_together():
            self.is_streamed = streaming.is_streamed(objective, folder, options)
        if folder.version == 1:
            self._open_as_version1(options)
        else:
            self._open(options)
        self._check_parts_have_data()

    @property
    def skipped_rows(self) -> int:
        """How many rows of the training and validation data are left out as bad ones. A stream's count grows."""
        return self._skipped_rows + (self._stream.skipped_rows if self._stream else 0)

    @property
    def long_rows(self) -> int:
        """How many are left out for their length."""
        return self._long_rows + (self._stream.long_rows if self._stream else 0)

    def position_after(self, step: int) -> dict[str, Any]:
        """Returns what a checkpoint of this step must hold for `resume_from`. Every host must call it."""
        if not self._stream:
            return {}
        position = self._stream.position_after(step * self._config.batch.size)
        if len(set(hosts.gather(position["rows"]))) > 1:
            raise InputError(
                f"The hosts have read different rows of {self._stream.dataset.source}. Give each the same files and "
                "media, and a fixed seed to any shuffle of your own. The same command then resumes the run."
            )
        return position

    def resume_from(self, step: int, position: dict[str, Any]) -> None:
        """Prepares to give the batches after this step, which is 0 for a new run."""
        if self._stream and step:
            with hosts.failing_together(), elapsed_time("Finding the run's place in the data"):
                self._stream.resume_from(position)

    def _open(self, options: DataOptions) -> None:
        if self.is_streamed:
            with hosts.failing_together():
                self._stream, held_out_rows = streaming.open_streamed(self._objective, options)
            self.new_files[streaming.STREAM_FILE] = streaming.STREAM_NOTE
            dataset = self._stream.dataset
            held_out = self._indexed(held_out_rows, "validation") if held_out_rows else None
        else:
            dataset, held_out = self._datasets(options)
            dataset.mix = self._config.data.mix
            self._recall_seen(dataset)
        validation = {_ONLY_NAME: held_out} if held_out else self._validation_datasets(options)
        if first_row := self._objective.preview(dataset):
            log.info("%s", first_row)
        self.batches = self._stream or self._objective.batch_source(dataset, self._config.seed)
        self.validation = {name: self._objective.validation_source(rows) for name, rows in validation.items()}

    def _open_as_version1(self, options: DataOptions) -> None:
        data = self._config.data
        pack = self._config.batch.pack
        self.batches = version1.batch_source(self._objective, data.sources, options, self._config.seed, pack)
        if data.validation_data is not None:
            for name, source in named_sources(data.validation_data).items():
                self.validation[name] = version1.batch_source(self._objective, source, options, 0, pack)
        elif data.validation_split_name:
            raise InputError("This run began without --validation-split. Leave it out to resume.")

    def _check_parts_have_data(self) -> None:
        parts = self._config.weights.parts
        idle = parts_without_input(self._objective.checkpoint, parts, self.batches.idle_parts)
        source = self.batches.dataset.source
        names = " or ".join(part if part == PROJECTOR else f"{part} tower" for part in idle)
        if len(idle) == len(parts):
            raise InputError(f"{source} has no input for the {names}. Add some, or train the decoder.")
        if idle:
            log.warning("%s has no input for the %s, which will learn nothing.", source, names)

    def _datasets(self, options: DataOptions) -> tuple[IndexedDataset, IndexedDataset | None]:
        """Returns the rows to train on, and any that --validation-split holds out of them."""
        data = self._config.data
        rows = open_rows(data.sources, options)
        share = data.held_out_share
        # Where there are too few files to hold out whole ones, as in any one source of a mixture, each gives its end.
        has_few_files = share and (data.mix or share * len(rows.sources) < 1)
        if share and has_few_files and rows.are_text_files and not options.as_version2:
            start = open_rows(data.sources, replace(options, text_part=(0, 1 - share)))
            end = open_rows(data.sources, replace(options, text_part=(1 - share, 1)))
            return self._indexed(start, "data"), self._indexed(end, "validation")
        dataset = self._indexed(rows, "data")
        if share:
            return dataset.split(share, self._config.seed, by_origin=bool(data.mix))
        return dataset, None

    def _validation_datasets(self, options: DataOptions) -> dict[str, IndexedDataset]:
        data = self._config.data
        if data.validation_data is not None:
            sources = named_sources(data.validation_data)
        elif data.validation_split_name:
            sources = {_ONLY_NAME: data.sources}
        else:
            return {}
        options = replace(options, split=data.validation_split_name, default_splits=VALIDATION_SPLITS)
        datasets = {}
        for number, (name, source) in enumerate(sources.items(), 1):
            # --subset belongs to --data, and so applies only where the validation rows come from the same data set.
            takes_subset = options.subset and _is_among(source, data.sources)
            rows = open_rows(source, options if takes_subset else replace(options, subset=None))
            datasets[name] = self._indexed(rows, "validation" if len(sources) == 1 else f"validation-{number}")
        return datasets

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
        self._skipped_rows += len(dataset.index.findings.errors)
        self._long_rows += check_lengths(self._objective, dataset)
        return dataset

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
