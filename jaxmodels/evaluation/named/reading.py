"""Opens a benchmark's rows, from the hub or from the user's copy."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxmodels.data.rows.columns import Columns
from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources.base import DataSource
from jaxmodels.data.sources.folders import has_card
from jaxmodels.data.sources.opening import Rows, is_hub_dataset, open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.evaluation.named import Benchmark
from jaxmodels.files import without_file_scheme
from jaxmodels.progress import log
from jaxmodels.settings import split_names


class _InTurn(Rows):
    """Takes a row from each data source in turn, so that the first few rows cover all subjects."""

    def __init__(self, sources: Sequence[DataSource], options: DataOptions) -> None:
        super().__init__(sources, options)
        self._order = np.argsort(np.concatenate([np.arange(len(source)) for source in sources]), kind="stable")

    def __getitem__(self, number: int) -> Row:
        return super().__getitem__(int(self._order[number]))


def open_benchmark(benchmark: Benchmark, data: Sequence[str], options: DataOptions) -> dict[str | None, Rows]:
    """Returns the rows of each score, under the name of their subset if they are one."""
    data = data or [benchmark.hub_id]
    folder = Path(without_file_scheme(data[0])).expanduser()
    is_like_hub = len(data) == 1 and (has_card(folder) if folder.exists() else is_hub_dataset(data[0]))
    if is_like_hub and benchmark.subsets and not options.split:  # Said once, and not for each subset.
        options = replace(options, split=benchmark.split)
        log.info("Reading the %s split of %s.", options.split, data[0])
    options = replace(options, default_splits=(benchmark.split, *options.default_splits))

    def open_subset(subset: str | None) -> Sequence[DataSource]:
        sources = open_rows(data, replace(options, subset=subset)).sources
        if subset:
            for source in sources:
                if source.name in data:  # Messages would otherwise give every subset the same name.
                    source.name = f"{source.name} ({subset})"
        return sources

    subsets: Sequence[str | None]
    if options.subset:
        subsets = split_names(options.subset)
    elif benchmark.pooled:
        subsets = benchmark.subsets if is_like_hub else [None]
        pool = [source for subset in subsets for source in open_subset(subset)]
        rows = _InTurn(pool, _with_columns(benchmark, pool, options))
        rows.name = ", ".join(data)
        return {None: rows}
    else:
        subsets = [subset for subset in benchmark.subsets if is_like_hub or (folder / subset).is_dir()] or [None]
    sources_by_subset = {subset: open_subset(subset) for subset in subsets}
    return {
        subset: Rows(sources, _with_columns(benchmark, sources, replace(options, subset=subset)))
        for subset, sources in sources_by_subset.items()
    }


def _with_columns(benchmark: Benchmark, sources: Sequence[DataSource], options: DataOptions) -> DataOptions:
    """Adds the benchmark's own columns to the user's, where the data has them and the user has named no others."""
    user_columns = options.columns
    first_row = Rows(sources, options).as_written(0)
    benchmark_pairs = Columns.parse(benchmark.columns).pairs
    usual = [
        (field, column) for field, column in benchmark_pairs if column in first_row and not user_columns.names(field)
    ]
    unread = Columns.parse({"ignore": split_names(benchmark.unread)}).pairs
    return replace(options, columns=Columns((*user_columns.pairs, *usual, *unread)))
