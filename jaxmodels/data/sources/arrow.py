"""Reads what Hugging Face `datasets` reads: the hub's data sets, Parquet, Arrow and `save_to_disk` folders."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from jaxmodels.data.rows.cells import ClassName
from jaxmodels.data.sources.base import digest_of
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
        row = {column: _plain(value, self._features[column]) for column, value in values.items()}
        if self.is_from_csv:  # An empty cell holds nothing.
            row = {column: None if value == "" else value for column, value in row.items()}
        return f"{self.name}, row {number + 1}", row

    @property
    def digest(self) -> bytes:
        return digest_of(batch.to_pydict() for batch in self._dataset.iter(_HASHED_AT_ONCE))


def _plain(value: Any, feature: Any) -> Any:
    """Names class labels, parses JSON, and drops the nulls with which Arrow gives all objects the same keys."""
    if isinstance(feature, datasets.ClassLabel) and value is not None:
        if value < 0:  # A test split's hidden label.
            return None
        name = ClassName(feature.int2str(value))
        name.number = value
        return name
    if isinstance(feature, datasets.Json) and value is not None:
        return feature.decode_example(value)
    if isinstance(value, dict):
        inner = feature if isinstance(feature, dict) else {}
        return {key: _plain(item, inner.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item, getattr(feature, "feature", None)) for item in value]
    return value


@only_the_hub()
def open_dataset(source: Path | str, name: str, options: DataOptions) -> datasets.Dataset:
    """Opens a Parquet or Arrow file, a local folder or a hub id."""
    try:
        if isinstance(source, Path) and source.is_file():
            return datasets.load_dataset(source.suffix[1:].lower(), data_files=glob.escape(str(source)), split="train")
        if isinstance(source, Path) and {"state.json", "dataset_dict.json"} & {file.name for file in source.iterdir()}:
            return chosen_split(datasets.load_from_disk(str(source)), name, options)
        return _load_split(source, name, options)
    except InputError:
        raise
    except Exception as error:  # datasets, Arrow and the hub's client share no base class.
        cure = (
            "Check that the files are whole."
            if isinstance(source, Path)
            else "Check the path, or for a hub data set its name, its --subset and your access to it (`hf auth login`)."
        )
        raise InputError(f"Cannot read {name} ({error.__cause__ or error!s:.400}). {cure}") from error


def _load_split(source: Path | str, name: str, options: DataOptions) -> datasets.Dataset:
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
    }
    # pandas would read "007" as 7 and "NA" as nothing. A card that declares the columns' types has its way.
    if builder.name == "csv" and builder.info.features is None and not options.as_version2:
        arguments |= {"converters": dict.fromkeys(range(_MOST_CSV_COLUMNS), str), "na_filter": False}
    return datasets.load_dataset(repository, options.subset, split=split, **arguments)


def chosen_split(data: object, name: str, options: DataOptions) -> datasets.Dataset:
    if isinstance(data, datasets.DatasetDict):
        if options.subset:
            raise InputError(f"{name} has splits, but no subsets. Leave out --subset.")
        split = options.choose_split(list(data), name)
        if split not in data:
            raise InputError(f"--split {split} takes part of a split, which {name} does not allow. Give a whole one.")
        return data[split]
    if not isinstance(data, datasets.Dataset):
        raise InputError(f"{name} is a {type(data).__name__}, which cannot be shuffled. Load it without streaming.")
    options.refuse_split(name)
    return data
