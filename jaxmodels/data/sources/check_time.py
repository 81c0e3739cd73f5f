"""Estimates how long it would take to check some data, from the sizes and the first lines of its files."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from jaxmodels.data.sources.opening import Data, find_sources
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.progress import log

# As docs/performance.md measures them. They are fixed, so that every machine makes the same choice.
_SECONDS_PER_TEXT = 1.5e-4
_SECONDS_PER_CONVERSATION = 1.4e-3
_SECONDS_PER_BYTE = 4e-7
_SAMPLE_BYTES = 1 << 20
_ONE_ROW_TO_A_LINE = (".jsonl", ".ndjson", ".csv", ".tsv")


class _Estimator:
    """Only files that can be read a little at a time count."""

    def file(self, path: Path, name: str, folder: str, options: DataOptions) -> float:
        suffix = path.suffix.lower()
        if suffix not in (*_ONE_ROW_TO_A_LINE, ".txt", ".parquet", ".arrow") or not path.is_file():
            return 0
        try:
            size = path.stat().st_size
            with path.open("rb") as file:
                sample = file.read(_SAMPLE_BYTES)
        except OSError:  # Reading the rows reports it.
            return 0
        if suffix not in _ONE_ROW_TO_A_LINE or not sample:
            return size * _SECONDS_PER_BYTE
        rows = sample.count(b"\n") * size / len(sample)
        first_line, _, _ = sample.partition(b"\n")
        is_plain = b'"text":' in first_line and b'"content":' not in first_line
        return size * _SECONDS_PER_BYTE + rows * (_SECONDS_PER_TEXT if is_plain else _SECONDS_PER_CONVERSATION)

    def pictures(self, folder: Path, only: Collection[Path] | None, name: str) -> float:
        return 0

    def stored_dataset(self, source: Path | str, name: str, folder: str, options: DataOptions) -> float:
        return 0

    def dataset(self, data: Any, options: DataOptions) -> float:
        return 0

    def listed(self, rows: Sequence[Any]) -> float:
        return 0


def seconds_to_check(data: Data, options: DataOptions) -> float:
    def hold_back(record: logging.LogRecord) -> bool:
        """The same notices come again when the files are opened."""
        return False

    log.addFilter(hold_back)
    try:
        return sum(find_sources(data, options, _Estimator()))
    finally:
        log.removeFilter(hold_back)
