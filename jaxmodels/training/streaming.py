"""Decides whether a run streams its data, and opens and checks the streams for its objective."""

import json
from dataclasses import replace

import numpy as np

from jaxmodels.data.batches.packing import PackedSequences
from jaxmodels.data.batches.stream import CheckedWindow, StreamedBatches
from jaxmodels.data.checking import Findings
from jaxmodels.data.index import Index, IndexedDataset, held_out_rows
from jaxmodels.data.sources.check_time import seconds_to_check
from jaxmodels.data.sources.opening import Data, is_from_datasets, require_named_columns, separate_sources
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.sources.streams import open_streams
from jaxmodels.data.sources.windows import RowStream, WindowRows, take_window, to_the_end_of_its_epoch
from jaxmodels.errors import InputError, first_few
from jaxmodels.progress import log
from jaxmodels.training.long_rows import check_lengths
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.tokens import TokenObjective
from jaxmodels.training.run_folder.folder import RunFolder

STREAM_FILE = "data.stream.json"
"""A run's folder has this file if the run streams, and never an index of its training data."""
STREAM_NOTE = json.dumps({"stream": True}).encode()

# A stream is shuffled only within its windows, so a few minutes of checking are worth a whole shuffle.
_LONGEST_CHECK_SECONDS = 300


def is_streamed(objective: Objective, folder: RunFolder, options: DataOptions) -> bool:
    """A run that has begun keeps its choice, since the other would give it other rows."""
    config = objective.config
    wanted = config.data.stream
    has_streamed = bool(folder.read(STREAM_FILE))
    if has_streamed or folder.has_begun or folder.version < 3 or folder.read("data.index.npz"):
        if wanted not in (None, has_streamed):
            log.warning(
                "%s began %s streaming, and goes on that way.", folder.name, "with" if has_streamed else "without"
            )
        streams = has_streamed
    elif wanted is not None:
        streams = wanted
    elif any(map(_is_iterable_dataset, separate_sources(config.data.sources))):
        streams = True
    else:
        can_stream = isinstance(objective, TokenObjective) and not config.epochs
        streams = can_stream and seconds_to_check(config.data.sources, options) > _LONGEST_CHECK_SECONDS
        if streams:
            log.info("The data would take minutes to check, so it is streamed. --no-stream shuffles all of it.")
    if streams and config.epochs:
        raise InputError("The rows of a stream are not counted, so its --epochs have no known length. Give --steps.")
    if streams and not isinstance(objective, TokenObjective):
        raise InputError("Only a language model's data can be streamed. Give files or a Dataset, and no --stream.")
    return streams


def _is_iterable_dataset(data: Data) -> bool:
    if not is_from_datasets(data):
        return False
    from jaxmodels.data.sources import arrow  # Slow to import.

    return arrow.is_iterable(data)


def open_streamed(objective: Objective, options: DataOptions) -> tuple[StreamedBatches, WindowRows | None]:
    """Returns the batches, and any rows that --validation-split holds out of them."""
    config = objective.config
    data = config.data
    origins = separate_sources(data.sources) if data.mix else [data.sources]
    streams = [RowStream(open_streams(origin, options), config.seed) for origin in origins]
    held_out = _hold_out(streams, data.held_out_share, config.seed, options) if data.held_out_share else None
    check = _WindowCheck(objective)
    return StreamedBatches(streams, data.mix, options, config.seed, config.batch.size, check), held_out


def _hold_out(streams: list[RowStream], share: float, seed: int, options: DataOptions) -> WindowRows:
    """Takes a share of each stream's first window, since that of a whole corpus would have no bound."""
    rng = np.random.default_rng(seed)
    held_out = []
    for stream in streams:
        rows = take_window(to_the_end_of_its_epoch(stream))
        chosen = [rows[number] for number in np.flatnonzero(held_out_rows(stream.name, len(rows), share, rng))]
        stream.restart_without(chosen)
        held_out += chosen
    return WindowRows(held_out, first_few((stream.name for stream in streams), 2), options)


class _WindowCheck:
    """Holds the first window to the rules of any data. A later one may have no usable row, or many long ones."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._make_example = objective.example_maker()
        self._shown_notes: set[str] = set()

    def __call__(self, rows: WindowRows, seed: int, is_first: bool) -> CheckedWindow:
        if is_first:
            require_named_columns(rows)
        index = Index.build_alone(rows, self._make_example, hidden=not is_first)
        self._report(index.findings, rows, is_first)
        dataset = IndexedDataset(rows, self._make_example, index)
        dataset.mix = self._objective.config.data.mix
        dataset.is_window = True
        skipped_rows = len(index.findings.errors)
        long_rows = check_lengths(self._objective, dataset, may_refuse=is_first)
        if not is_first and np.count_nonzero(dataset.lengths > 1) == long_rows:
            return CheckedWindow(None, skipped_rows, long_rows)
        sequences = self._objective.batch_source(dataset, seed)
        assert isinstance(sequences, PackedSequences)
        return CheckedWindow(sequences, skipped_rows, long_rows)

    def _report(self, findings: Findings, rows: WindowRows, is_first: bool) -> None:
        new_notes = findings.notes.copy()
        for note in self._shown_notes:
            del new_notes[note]
        self._shown_notes |= set(new_notes)
        replace(findings, notes=new_notes).report(rows, has_other_rows=not is_first)
