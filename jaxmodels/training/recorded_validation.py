"""Finds a run's validation rows again, from its folder alone."""

from dataclasses import replace
from typing import NoReturn

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.index import Index, IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources.opening import Rows, open_rows, separate_sources
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.sources.splits import VALIDATION_SPLITS
from jaxmodels.errors import InputError
from jaxmodels.training.config.training import DataConfig, TrainingConfig
from jaxmodels.training.run_data import named_sources, reading_options
from jaxmodels.training.streaming import STREAM_FILE

_KEYWORDS = ("data", "split", "subset", "columns", "skip_bad_rows", "mix", "validation_data", "validation_split")
_NOT_IN_FILES = "They came from a Python program, and not from files."


def validation_rows(run: Checkpoint) -> list[Rows]:
    """Returns each source's rows, or none for a model that was not validated."""
    command = run.run.section("command").values
    if not command.keys() & {"validation_data", "validation_split"}:
        return []
    if command.get("validation_data", command.get("data")) is None:
        raise InputError(_NOT_IN_FILES)
    keywords = {keyword: command[keyword] for keyword in _KEYWORDS if command.get(keyword) is not None}
    data = TrainingConfig.of(steps=1, **keywords).data
    options = replace(reading_options(data), quiet=True)
    if data.held_out_share:
        return [_held_out(run, data, data.held_out_share, options)]
    if data.validation_data is None and not data.validation_split_name:
        return []
    options = replace(options, split=data.validation_split_name, default_splits=VALIDATION_SPLITS)
    if data.validation_data is None:
        return [open_rows(data.sources, options)]
    trained_on = separate_sources(data.sources)
    return [
        open_rows(source, options if source in trained_on else replace(options, subset=None))
        for source in named_sources(data.validation_data).values()
    ]


def _held_out(run: Checkpoint, data: DataConfig, share: float, options: DataOptions) -> Rows:
    folder = run.sidecars.folder
    index_file = folder / "data.index.npz"
    index = Index.from_bytes(index_file.read_bytes()) if index_file.is_file() else None
    if index is None:
        cause = "They were drawn from a stream" if (folder / STREAM_FILE).exists() else f"{index_file} is not there"
        raise InputError(f"{cause}.")
    rows = open_rows(data.sources, options)
    if rows.are_text_files and index.change_in(rows):  # The run has held out the end of each.
        start = open_rows(data.sources, replace(options, text_part=(0, 1 - share)))
        if not index.change_in(start):
            return open_rows(data.sources, replace(options, text_part=(1 - share, 1)))
    if change := index.change_in(rows):
        raise InputError(f"Since the run, {change}.")
    seed = run.run.section("settings").integer("seed", least=0)
    _, held_out = IndexedDataset(rows, _no_example, index).split(share, seed, by_origin=bool(data.mix))
    return held_out.as_rows()


def _no_example(row: Row) -> NoReturn:
    raise AssertionError("Splitting reads no row.")
