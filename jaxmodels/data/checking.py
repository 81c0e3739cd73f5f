"""Checks rows in parallel, and tells the user once what is wrong with them or is not used."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources.opening import Rows
from jaxmodels.data.workers import prefetched
from jaxmodels.errors import InputError
from jaxmodels.progress import log, progress

Found = TypeVar("Found")

_ERRORS_SHOWN = 10
_UNUSED_COLUMNS_SHOWN = 20
_MAX_ROWS_PER_TASK = 32


@dataclass
class Findings:
    checked: int = 0
    errors: list[tuple[int, str]] = field(default_factory=list)
    """The number of each bad row, and what is wrong with it."""
    notes: collections.Counter[str] = field(default_factory=collections.Counter)
    """How many rows each notice holds for."""

    def add(self, checked: int, errors: Iterable[Sequence[Any]], notes: Mapping[str, int]) -> None:
        """Takes in other findings, as `vars` gives them."""
        self.checked += checked
        self.errors += [(number, message) for number, message in errors]
        self.notes.update(notes)

    def report(self, rows: Rows) -> None:
        """Refuses bad rows, unless the user has asked to skip them and some others are left."""
        bad = len(self.errors)
        good = self.checked - len(self.errors)
        shown = "".join(f"\n  {message}" for _, message in sorted(self.errors)[:_ERRORS_SHOWN])
        if bad and not (rows.options.skip_bad_rows and good):
            cure = f"\nMend them, or add --skip-bad-rows to go on with the other {good}." if good else ""
            how_many = "1 row" if bad == 1 else f"{bad} rows"
            raise InputError(f"{how_many} of {rows.name} cannot be used. The first:{shown}{cure}")
        if bad:
            log.warning("Skipped %d of %d rows of %s. The first:%s", bad, self.checked, rows.name, shown)
        notes = [] if rows.options.quiet else sorted(self.notes.items())
        unused = [note for note in notes if note[0].startswith("The column `")]
        if len(unused) > _UNUSED_COLUMNS_SHOWN:
            log.warning("%s: %d columns are not used, among them the following.", rows.name, len(unused))
            notes = [*unused[:_UNUSED_COLUMNS_SHOWN], *sorted({*notes} - {*unused})]
        for note, count in notes:
            log.warning("%s%s: %s", rows.name, "" if count == good else f", {count} of {good} rows", note)


def check_rows(
    numbers: Sequence[int], read: Callable[[int], tuple[Row, Found]], findings: Findings, workers: int
) -> Iterator[tuple[int, Row, Found]]:
    """Yields what `read` makes of each good row, in order. The errors and notes go into `findings`."""

    def checked(number: int) -> tuple[Row, Found] | str:
        try:
            return read(number)
        except InputError as error:
            return str(error)

    # Tasks are small enough to keep every worker busy to the end, and for Ctrl-C to act soon.
    size = min(len(numbers) // (16 * workers) + 1, _MAX_ROWS_PER_TASK)
    tasks = prefetched(
        lambda start: [*map(checked, numbers[start : start + size])], range(0, len(numbers), size), workers
    )
    with progress("Checking data", len(numbers), "row") as bar:
        for number, result in zip(numbers, itertools.chain.from_iterable(tasks), strict=True):
            findings.checked += 1
            bar.update()
            if isinstance(result, str):
                findings.errors.append((number, result))
            else:
                findings.notes.update(result[0].notes)
                yield number, *result


def read_checked(rows: Rows, read: Callable[[Row], Found], limit: int | None = None) -> list[tuple[Row, Found]]:
    """Checks the first rows, or all, and returns the good ones with what `read` makes of each."""
    findings = Findings()
    checked = check_rows(
        range(len(rows))[:limit], lambda number: ((row := rows[number]), read(row)), findings, rows.options.workers
    )
    good = [(row, found) for _, row, found in checked]
    findings.report(rows)
    return good


def check_again(
    rows: Rows, pairs: Sequence[tuple[Row, Found]], check: Callable[[Row, Found], object]
) -> list[tuple[Row, Found]]:
    """Narrows what `read_checked` has returned by a check that needs the model, such as decoding the media."""

    def checked(number: int) -> tuple[Row, Found]:
        pairs[number][0].notes.clear()  # They have been shown.
        check(*pairs[number])
        return pairs[number]

    findings = Findings()
    good = [(row, found) for _, row, found in check_rows(range(len(pairs)), checked, findings, rows.options.workers)]
    findings.report(rows)
    return good
