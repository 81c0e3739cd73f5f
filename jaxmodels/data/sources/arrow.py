"""Reads what Hugging Face `datasets` reads: the hub's data sets, Parquet, Arrow and `save_to_disk` folders."""

import contextlib
import glob
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets

from jaxmodels.data.rows.cells import ClassName
from jaxmodels.data.sources.base import digest_of, plain_row
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError

_HASHED_AT_ONCE = 256
_COUNTS_DOWNLOADS = "HF_UPDATE_DOWNLOAD_COUNTS"
_MOST_CSV_COLUMNS = 1000


@contextlib.contextmanager
def only_the_hub() -> Iterator[None]:
    """Stops `datasets` and `evaluate` from calling two more hosts than the hub, one of them even for a local file."""
    config = datasets.config
    counted_downloads = config.HF_UPDATE_DOWNLOAD_COUNTS
    used_parquet_export = config.USE_PARQUET_EXPORT
    was_set = _COUNTS_DOWNLOADS in os.environ
    config.HF_UPDATE_DOWNLOAD_COUNTS = False
    config.USE_PARQUET_EXPORT = False
    os.environ.setdefault(_COUNTS_DOWNLOADS, "0")
    try:
        yield
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS = counted_downloads
        config.USE_PARQUET_EXPORT = used_parquet_export
        if not was_set:
            del os.environ[_COUNTS_DOWNLOADS]


class ArrowSource:
    """The rows of a `datasets.Dataset`, whose media stay encoded, since `datasets` needs PyTorch to decode some."""

    def __init__(self, dataset: datasets.Dataset, name: str, folder: str) -> None:
        if dataset.format["type"] == "custom":
            raise InputError(f"{name} has a transform, which would not be applied. Apply it with `map` instead.")
        self.name = name
        self.folder = folder
        self._features = dataset.features
        self._dataset = dataset.with_format("arrow")
        self.is_from_csv = dataset.info.builder_name == "csv"

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, number: int) -> tuple[str, Any]:
        (values,) = self._dataset[number].to_pylist()
        return f"{self.name}, row {number + 1}", _plain_cells(values, self._features, self.is_from_csv)

    @property
    def digest(self) -> bytes:
        return digest_of(batch.to_pydict() for batch in self._dataset.iter(_HASHED_AT_ONCE))


class ArrowStream:
    """The rows of a `datasets.IterableDataset`, or of a `Dataset`, in their own order."""

    def __init__(self, dataset: datasets.Dataset | datasets.IterableDataset, name: str, folder: str) -> None:
        self.name = name
        self.folder = folder
        self.is_from_csv = dataset.info.builder_name == "csv"
        self._dataset = dataset

    def records(self, start: int) -> Iterator[tuple[str, Any]]:
        if isinstance(self._dataset, datasets.Dataset):
            whole = ArrowSource(self._dataset, self.name, self.folder)
            yield from map(whole.read, range(start, len(whole)))
            return
        features = self._dataset.features or {}
        dataset = self._dataset.decode(False) if features else self._dataset
        # Its own `state_dict` would lose the rows in a shuffle buffer, so the earlier rows are read again.
        rows = itertools.islice(dataset.with_format(None), start, None)
        try:
            for number, values in enumerate(rows, start + 1):
                yield f"{self.name}, row {number}", _plain_cells(plain_row(values), features, self.is_from_csv)
        except Exception as error:  # It runs the user's own code, and the hub's client.
            raise InputError(f"Cannot read {self.name} ({error.__cause__ or error!r:.400}). Mend it.") from error


def _plain_cells(values: Mapping[str, Any], features: Mapping[str, Any], is_from_csv: bool) -> dict[str, Any]:
    row = {column: _plain(value, features.get(column)) for column, value in values.items()}
    if is_from_csv:  # An empty cell holds nothing.
        return {column: None if value == "" else value for column, value in row.items()}
    return row


def _plain(value: Any, feature: Any) -> Any:
    """Names class labels, parses JSON, and drops the nulls with which Arrow gives all objects the same keys."""
    if isinstance(feature, datasets.ClassLabel) and value is not None:
        if value < 0:  # A test split's hidden label.
            return None
        name = ClassName(feature.int2str(value))
        name.number = value
        return name
    if isinstance(feature, datasets.Json) and isinstance(value, str):
        return feature.decode_example(value)
    if isinstance(value, dict):
        inner = feature if isinstance(feature, dict) else {}
        return {key: _plain(item, inner.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item, getattr(feature, "feature", None)) for item in value]
    return value


@only_the_hub()
def open_dataset(source: Path | str, name: str, options: DataOptions, *, streaming: bool = False) -> Any:
    """Opens a Parquet or Arrow file, a local folder or a hub id. `streaming` reads and fetches no rows yet."""
    try:
        if isinstance(source, Path) and source.is_file():
            file = glob.escape(str(source))
            return datasets.load_dataset(source.suffix[1:].lower(), data_files=file, split="train", streaming=streaming)
        if isinstance(source, Path) and {"state.json", "dataset_dict.json"} & {file.name for file in source.iterdir()}:
            return chosen_split(datasets.load_from_disk(str(source)), name, options)
        return _load_split(source, name, options, streaming)
    except InputError:
        raise
    except Exception as error:  # datasets, Arrow and the hub's client share no base class.
        cure = (
            "Check that the files are whole."
            if isinstance(source, Path)
            else "Check the path, or for a hub data set its name, its --subset and your access to it (`hf auth login`)."
        )
        raise InputError(f"Cannot read {name} ({error.__cause__ or error!s:.400}). {cure}") from error


def _load_split(source: Path | str, name: str, options: DataOptions, streaming: bool) -> Any:
    """Loads a split of a hub data set, or of a local copy of one."""
    repository = str(source)
    revision = ""
    if isinstance(source, str):
        repository, _, revision = source.partition("@")
    builder = datasets.load_dataset_builder(repository, options.subset, revision=revision or None)
    # Only this split's files are fetched. The others may be hundreds of gigabytes.
    files = builder.config.data_files or {}
    split = options.choose_split([str(key) for key in files], name)
    split_name = split.partition("[")[0]
    arguments: dict[str, Any] = {
        "data_files": {split_name: files[split_name]},
        "verification_mode": "no_checks",
        "revision": revision or None,
        "streaming": streaming and split == split_name,  # A stream cannot be sliced.
    }
    # pandas would read "007" as 7 and "NA" as nothing. A card that declares the columns' types has its way.
    if builder.name == "csv" and builder.info.features is None and not options.as_version2:
        arguments |= {"converters": dict.fromkeys(range(_MOST_CSV_COLUMNS), str), "na_filter": False}
    return datasets.load_dataset(repository, options.subset, split=split, **arguments)


def is_iterable(data: object) -> bool:
    return isinstance(data, datasets.IterableDataset | datasets.IterableDatasetDict)


def chosen_split(data: object, name: str, options: DataOptions, *, streaming: bool = False) -> Any:
    if is_iterable(data) and not streaming:
        raise InputError(
            f"{name} is an {type(data).__name__}, which only `finetune` reads, as streamed training data. Load it "
            "without streaming, or give some of its rows, as in list(rows.take(1000))."
        )
    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        if options.subset:
            raise InputError(f"{name} has splits, but no subsets. Leave out --subset.")
        split = options.choose_split(list(data), name)
        if split not in data:
            raise InputError(f"--split {split} takes part of a split, which {name} does not allow. Give a whole one.")
        return data[split]
    if not isinstance(data, datasets.Dataset | datasets.IterableDataset):
        raise InputError(f"{name} is a {type(data).__name__}. Give a path, a list of rows or a datasets.Dataset.")
    options.refuse_split(name)
    return data
