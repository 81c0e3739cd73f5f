"""The user's options for reading data, and how they pick a split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from jaxmodels.data.rows.columns import ColumnMapping, Columns
from jaxmodels.data.sources.splits import TRAIN, VALIDATION_SPLITS
from jaxmodels.data.workers import DEFAULT_WORKERS
from jaxmodels.errors import InputError
from jaxmodels.progress import log

TRAINING_TEXT_BLOCK = 1 << 16
"""A text file is trained on in rows of this many characters, so that memory never holds all its tokens."""


@dataclass(frozen=True)
class DataOptions:
    """How to read the sources that `--data` names."""

    split: str | None = None
    subset: str | None = None
    columns: Columns = field(default_factory=Columns)
    skip_bad_rows: bool = False
    workers: int = DEFAULT_WORKERS
    default_splits: tuple[str, ...] = (TRAIN,)
    """The splits to take if the user names none, in order of preference."""
    quiet: bool = False
    """Whether to keep notices back, as for the bundled data."""
    text_block: int | None = None
    """How many characters of a text file make a row. By default the whole file does."""
    text_part: tuple[float, float] = (0, 1)
    """Where to start and to stop reading a text file, as shares of its length."""
    as_version2: bool = False
    """Whether to read as a run folder of version 1 or 2 did, which must resume with the rows that it began with."""

    @classmethod
    def of(
        cls,
        *,
        split: str | None = None,
        subset: str | None = None,
        columns: ColumnMapping = None,
        skip_bad_rows: bool | None = None,
        workers: int | None = None,
    ) -> Self:
        """Takes the flags of every command that reads data. None stands for the default."""
        workers = DEFAULT_WORKERS if workers is None else workers
        return cls(split, subset, Columns.parse(columns), bool(skip_bad_rows), workers)

    def for_scoring(self) -> Self:
        """Prefers a held-out split, where the user names none."""
        return replace(self, default_splits=("test", *VALIDATION_SPLITS))

    @property
    def given_flags(self) -> list[str]:
        flags = {
            "split": self.split,
            "subset": self.subset,
            "columns": self.columns.pairs,
            "skip-bad-rows": self.skip_bad_rows,
        }
        return [f"--{name}" for name, value in flags.items() if value]

    def refuse_without_data(self, *other_flags: str) -> None:
        if idle := [*self.given_flags, *other_flags]:
            raise InputError(f"{idle[0]} goes with --data. Give that too, or leave it out.")

    def choose_split(self, splits: Sequence[str], name: str) -> str:
        sole_split = splits[0] if len(splits) == 1 else ""
        split = self.split or next((default for default in self.default_splits if default in splits), sole_split)
        if not self.split and split in VALIDATION_SPLITS and self.default_splits == (TRAIN,) and not self.as_version2:
            raise InputError(f"{name} has only a {split} split. To use it all the same, give --split {split}.")
        if split.partition("[")[0] not in splits:
            raise InputError(f"{name} has the splits {', '.join(splits)}. Choose one with --split.")
        if not self.split:
            log.info("Reading the %s split of %s.", split, name)
        return split

    def refuse_split(self, name: str) -> None:
        if self.subset or self.split not in (None, TRAIN):
            raise InputError(f"{name} has no splits or subsets. Leave out --split and --subset.")
