"""Progress bars and notices. Both go to stderr, which keeps stdout for results."""

import contextlib
import logging
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm.auto import tqdm

_SECONDS_BETWEEN_LINES = 30
_ESCAPE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_DRAWN_BAR = re.compile(r"\|[^|]*\||[\u2588-\u258f]+")


class _PlainLines:
    """A stream that turns the redraws of any progress bar into a plain line now and then, as suits a log file."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._last_shown: dict[tuple[str, ...], float] = {}
        self._is_at_line_start = True
        self._blank_lines = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        plain = _ESCAPE.sub("", text)
        if plain.startswith("\r"):
            self._blank_lines = ""
            self._redraw(" ".join(_DRAWN_BAR.sub(" ", plain).split()))
        elif self._is_at_line_start and not plain.strip("\n"):
            self._blank_lines += plain  # Before a redraw, they only move the cursor to a second bar.
        elif plain:
            self._stream.write(self._blank_lines + plain)
            self._blank_lines = ""
            self._is_at_line_start = plain.endswith("\n")
        return len(text)

    def _redraw(self, line: str) -> None:
        # A bar that has gained a word, such as its first loss, is shown at once.
        words = tuple(re.findall("[A-Za-z]{4,}", line))
        now = time.monotonic()
        if line and now >= self._last_shown.get(words, -_SECONDS_BETWEEN_LINES) + _SECONDS_BETWEEN_LINES:
            self._last_shown[words] = now
            self._stream.write(f"{line}\n" if self._is_at_line_start else f"\n{line}\n")
            self._is_at_line_start = True


def stream_for_bars() -> Any:
    """Returns stderr, in a form that writes plain lines unless it leads to a terminal or a notebook."""
    can_redraw = sys.stderr.isatty() or "ipykernel" in sys.modules
    return sys.stderr if can_redraw or isinstance(sys.stderr, _PlainLines) else _PlainLines(sys.stderr)


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


log = logging.getLogger("jaxmodels")
log.addHandler(_AboveTheBars())
log.setLevel(log.level or logging.INFO)
log.propagate = False


@contextlib.contextmanager
def without_notices(*modules: str) -> Iterator[None]:
    """Drops the notices of the modules with these file names, or all, for work that would only repeat them."""

    def is_shown(record: logging.LogRecord) -> bool:
        return bool(modules) and record.module not in modules

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


def progress(label: str, total: int | None, unit: str, done: int = 0, *, hidden: bool = False) -> tqdm:
    """Returns a progress bar that appears only once the work has proved slow."""
    options = {"unit": unit, "unit_scale": unit == "B", "delay": 1.0, "leave": False, "file": stream_for_bars()}
    return tqdm(desc=label, total=total, initial=done, disable=hidden, **options)


class DownloadBar(tqdm):
    """For huggingface_hub, whose own bars stay on the screen even for small files, and are absent from a log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        options |= {"delay": 1.0, "leave": False, "file": stream_for_bars()}
        super().__init__(*arguments, **options)

    def display(self, *arguments: Any, **options: Any) -> bool:
        """huggingface_hub redraws its bars by hand, which would not wait for the delay."""
        return self.format_dict["elapsed"] >= self.delay and super().display(*arguments, **options)


@contextlib.contextmanager
def elapsed_time(label: str) -> Iterator[None]:
    """Shows the time that passes during one long call."""
    done = threading.Event()
    options = {"delay": 1.0, "leave": False, "miniters": 0, "position": 0, "file": stream_for_bars()}
    with tqdm(desc=label, bar_format="{desc}: {elapsed}", **options) as bar:

        def tick() -> None:
            while not done.wait(5):
                bar.update(0)

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            done.set()
