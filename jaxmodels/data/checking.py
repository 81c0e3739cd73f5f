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

Result = TypeVar("Result")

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
        """Takes in another host's or a stored index's findings, as `vars` gives them."""
        self.checked += checked
        self.errors += [(number, message) for number, message in errors]
        self.notes.update(notes)

    def report(self, rows: Rows, *, has_other_rows: bool = False) -> None:
        """Refuses bad rows, unless the user has asked to skip them and others are left, here or in their stream."""
        bad = len(self.errors)
        good = self.checked - len(self.errors)
        shown = "".join(f"\n  {message}" for _, message in sorted(self.errors)[:_ERRORS_SHOWN])
        if bad and not (rows.options.skip_bad_rows and (good or has_other_rows)):
            others = "others" if has_other_rows else f"other {good}"
            cure = f"\nMend them, or add --skip-bad-rows to go on with the {others}." if good or has_other_rows else ""
            how_many = "1 row" if bad == 1 else f"{bad} rows"
            raise InputError(f"{how_many} of {rows.name} cannot be used. The first:{shown}{cure}")
        if bad:
            log.warning("Skipped %d of %d rows of %s. The first:%s", bad, self.checked, rows.name, shown)
        if not rows.options.quiet:
            self._log_notes(rows.name, good)

    def _log_notes(self, source: str, good: int) -> None:
        notes = sorted(self.notes)
        unused = [note for note in notes if note.startswith("The column `")]
        if len(unused) > _UNUSED_COLUMNS_SHOWN:
            log.warning("%s: %d columns are not used, among them the following.", source, len(unused))
            notes = unused[:_UNUSED_COLUMNS_SHOWN] + sorted(set(notes) - set(unused))
        for note in notes:
            count = self.notes[note]
            log.warning("%s%s: %s", source, "" if count == good else f", {count} of {good} rows", note)


def check_rows(
    numbers: Sequence[int],
    read: Callable[[int], tuple[Row, Result]],
    findings: Findings,
    workers: int,
    *,
    hidden: bool = False,
) -> Iterator[tuple[int, Row, Result]]:
    """Yields what `read` makes of each good row, in order. The errors and notes go into `findings`."""

    def checked(number: int) -> tuple[Row, Result] | str:
        try:
            return read(number)
        except InputError as error:
            return str(error)

    # Tasks are small enough to keep every worker busy to the end, and for Ctrl-C to act soon.
    size = min(len(numbers) // (16 * workers) + 1, _MAX_ROWS_PER_TASK)

    def check_task(start: int) -> list[tuple[Row, Result] | str]:
        return [checked(number) for number in numbers[start : start + size]]

    tasks = prefetched(check_task, range(0, len(numbers), size), workers)
    with progress("Checking data", len(numbers), "row", hidden=hidden) as bar:
        for number, outcome in zip(numbers, itertools.chain.from_iterable(tasks), strict=True):
            findings.checked += 1
            bar.update()
            if isinstance(outcome, str):
                findings.errors.append((number, outcome))
            else:
                row, result = outcome
                findings.notes.update(row.notes)
                yield number, row, result


def read_checked(rows: Rows, read: Callable[[Row], Result], limit: int | None = None) -> list[tuple[Row, Result]]:
    """Checks the first rows, or all, and returns the good ones with what `read` makes of each."""

    def read_row(number: int) -> tuple[Row, Result]:
        row = rows[number]
        return row, read(row)

    return _good_rows(rows, range(len(rows))[:limit], read_row)


def check_again(
    rows: Rows, pairs: Sequence[tuple[Row, Result]], check: Callable[[Row, Result], object]
) -> list[tuple[Row, Result]]:
    """Narrows what `read_checked` has returned by a check that needs the model, such as decoding the media."""

    def checked(number: int) -> tuple[Row, Result]:
        row, result = pairs[number]
        row.notes.clear()  # They have been shown.
        check(row, result)
        return row, result

    return _good_rows(rows, range(len(pairs)), checked)


def _good_rows(
    rows: Rows, numbers: Sequence[int], read: Callable[[int], tuple[Row, Result]]
) -> list[tuple[Row, Result]]:
    findings = Findings()
    good = [(row, result) for _, row, result in check_rows(numbers, read, findings, rows.options.workers)]
    findings.report(rows)
    return good
