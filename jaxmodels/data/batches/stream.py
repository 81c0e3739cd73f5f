"""The batches of a corpus that is read, checked, shuffled and packed one window at a time."""

import copy
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.data.batches.layouts import Contents, Room
from jaxmodels.data.batches.media_groups import holds_outliers
from jaxmodels.data.batches.mixture import turns
from jaxmodels.data.batches.packing import PackedSequences
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.data.examples.shapes import MediaShapes, widen
from jaxmodels.data.examples.tokens import TokenExample
from jaxmodels.data.sources import windows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.sources.windows import Cursor, RowStream, StreamedRow, WindowRows
from jaxmodels.errors import InputError, first_few

# Batches are made a few steps ahead of the one that is saved, so a window outlives its last batch by this many.
_BATCHES_KEPT = 16
_STREAM_ID = 4


class CheckedWindow(NamedTuple):
    sequences: PackedSequences | None
    """None if no row can be used."""
    skipped_rows: int
    long_rows: int


@dataclass(frozen=True)
class _Place:
    """Where a window starts. With the seed, it decides that window and all the later ones."""

    cursors: list[Cursor]
    rows: int = 0
    sequences: int = 0
    media: MediaShapes = field(default_factory=dict)
    """The largest so far. Shapes never shrink, since each change costs a compilation."""
    targets: int = 0
    skipped_rows: int = 0
    long_rows: int = 0


class _Window(NamedTuple):
    start: _Place
    end: _Place
    rows: WindowRows
    sequences: PackedSequences


class StreamedBatches:
    """The `BatchSource` of streams, and its own `Layout`. Its numbers must be asked for roughly in their order.

    Every host reads and checks every row, so all get the same batches and shapes without communicating.
    """

    def __init__(
        self,
        streams: Sequence[RowStream],
        mix: Sequence[float],
        options: DataOptions,
        seed: int,
        batch_size: int,
        check: Callable[[WindowRows, int, bool], CheckedWindow],
    ) -> None:
        """There is a stream for each weight, or else one. `check` takes rows, a seed, and whether they come first."""
        self._streams = streams
        self._mix = mix
        self._options = options
        self._seed = seed
        self._sequences_kept = _BATCHES_KEPT * batch_size
        self._check = check
        self._name = first_few((stream.name for stream in streams), 2)
        self._lock = threading.Lock()
        self._reader = ThreadPoolExecutor(1)
        self._upcoming: Future[_Window] | None = None
        first = self._read_window(_Place([stream.cursor for stream in streams]))
        self._windows = [first]
        self._source = first.sequences.following(self)
        self.dataset = first.sequences.dataset
        """The first window's rows, which stand for the corpus."""
        self.unit = first.sequences.unit

    def __str__(self) -> str:
        return (
            f"of unknown length, since {self._name} is streamed. Its first {len(self.dataset)} rows make {self._source}"
        )

    @property
    def per_epoch(self) -> int:
        """Only the first window has been counted."""
        return self._source.per_epoch

    @property
    def idle_parts(self) -> Collection[str]:
        return self._source.idle_parts

    @property
    def skipped_rows(self) -> int:
        return self._windows[-1].end.skipped_rows

    @property
    def long_rows(self) -> int:
        return self._windows[-1].end.long_rows

    def seen_after(self, count: int) -> np.ndarray:
        """A stream has no index in which to name its rows."""
        return np.zeros(0, np.int64)

    def batch(self, numbers: Sequence[int | None], local: Sequence[int] | None = None) -> Any:
        return self._source.batch(numbers, local)

    def one_to_a_row(
        self, numbers: Sequence[int | None], local: Sequence[int] | None, examples: Sequence[TokenExample | None]
    ) -> TokenBatch:
        return self._source.one_to_a_row(numbers, local, examples)

    def contents(self, number: int) -> Contents:
        window = self._window_of(number)
        return window.sequences.own_layout.contents(number - window.start.sequences)

    def room(self, numbers: Sequence[int | None]) -> Room:
        real = [number for number in numbers if number is not None]
        largest = self._window_of(max(real)).end
        in_use = {group for number in real for groups in self.contents(number).groups for group in groups.values()}
        has_outlier = any(map(holds_outliers, in_use))
        media = {group: shapes for group, shapes in largest.media.items() if has_outlier or not holds_outliers(group)}
        return Room(media, largest.targets)

    def position_after(self, sequences: int) -> dict[str, Any]:
        """Returns JSON from which `resume_from` can make the sequences after this many."""
        window = self._window_of(max(sequences - 1, 0))
        return {"start": asdict(window.start), "rows": window.sequences.dataset.fingerprint}

    def resume_from(self, position: dict[str, Any]) -> None:
        """Must come before the first batch."""
        start = _Place(**position["start"])
        media: MediaShapes = {}
        widen(media, start.media)  # JSON has made lists of its tuples.
        start = replace(start, cursors=[Cursor(*cursor) for cursor in start.cursors], media=media)
        if start.rows:
            for stream, cursor in zip(self._streams, start.cursors, strict=True):
                stream.seek(cursor)
            self._windows = [self._read_window(start)]
        if self._windows[0].sequences.dataset.fingerprint != position["rows"]:
            raise InputError(
                f"The rows of {self._name} are no longer those that the run had reached. Restore the data to resume "
                "it, or give another --out to start a new one."
            )

    def _window_of(self, number: int) -> _Window:
        with self._lock:
            while True:
                if self._upcoming is None:
                    self._upcoming = self._reader.submit(self._read_window, self._windows[-1].end)
                if number < self._windows[-1].end.sequences:
                    break
                self._windows.append(self._upcoming.result())
                self._upcoming = None
            while self._windows[0].end.sequences + self._sequences_kept < number:
                self._release(self._windows.pop(0))
            assert number >= self._windows[0].start.sequences, "A stream cannot go back."
            return next(window for window in self._windows if number < window.end.sequences)

    def _release(self, window: _Window) -> None:
        """A data set refers to itself, and the garbage collector would let many of them pile up."""
        if window.sequences.dataset is not self.dataset:
            window.rows.close()
            window.sequences.dataset.close()

    def _read_window(self, start: _Place) -> _Window:
        """Goes on from where the streams are, which is `start`, to the end of a window that has a sequence."""
        end = start
        while True:
            rng = np.random.default_rng([self._seed, end.rows, _STREAM_ID])
            rows = WindowRows(self._take_rows(end.rows, rng), self._name, self._options)
            checked = self._check(rows, int(rng.integers(1 << 32)), not end.rows)
            end = replace(
                end,
                cursors=[stream.cursor for stream in self._streams],
                rows=end.rows + len(rows),
                skipped_rows=end.skipped_rows + checked.skipped_rows,
                long_rows=end.long_rows + checked.long_rows,
            )
            if checked.sequences:
                break
        needed = checked.sequences.own_layout.largest_room
        media = copy.copy(start.media)
        widen(media, needed.media)
        sequences = start.sequences + checked.sequences.per_epoch
        end = replace(end, sequences=sequences, media=media, targets=max(start.targets, needed.targets))
        return _Window(start, end, rows, checked.sequences)

    def _take_rows(self, taken_before: int, rng: np.random.Generator) -> list[StreamedRow]:
        """A mixture's rows are shuffled here, each among the turns of its own stream. Packing shuffles any others."""
        if not self._mix:
            return windows.take_window(windows.to_the_end_of_its_epoch(self._streams[0]))
        stream_ids, _ = turns(self._mix, taken_before + np.arange(windows.WINDOW_ROWS))
        rows = windows.take_window(self._streams[stream_id] for stream_id in stream_ids)
        order = np.arange(len(rows))
        for stream_id in range(len(self._streams)):
            own_turns = np.flatnonzero(stream_ids[: len(rows)] == stream_id)
            order[own_turns] = rng.permutation(own_turns)
        return [rows[number] for number in order]
