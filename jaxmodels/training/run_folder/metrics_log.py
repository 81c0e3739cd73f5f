"""A run's metrics, as JSON Lines and for TensorBoard."""

import contextlib
import json
import os
import time
from numbers import Real
from pathlib import Path
from typing import Any

from jaxmodels.files import atomic_write
from jaxmodels.formats import METRICS_FILE
from jaxmodels.progress import log

_FLUSH_SECONDS = 10


class MetricsLog:
    """Writes metrics in the caller's thread. TensorBoard's own writer blocks for good once its thread has died."""

    def __init__(self, folder: Path, step: int) -> None:
        """Drops what was logged after `step`, since those steps run again."""
        # Imported only here, since that sets an environment variable.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog  # type: ignore[attr-defined]

        self._file = folder / METRICS_FILE
        lines = _lines_up_to(self._file, step)
        with atomic_write(self._file) as scratch:
            scratch.write_bytes(b"".join(line + b"\n" for line in lines))
        (folder / "tensorboard").mkdir(exist_ok=True)
        self._events = EventsWriter(str(folder / "tensorboard/events"), f".{os.getpid()}")
        self._flushed = 0.0
        self._events.write_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def write(self, step: int, values: dict[str, Any]) -> None:
        """A value that is no number, such as GRPO's samples, goes to TensorBoard as text."""
        from tensorboardX.proto.event_pb2 import Event  # type: ignore[attr-defined]
        from tensorboardX.summary import scalar, text

        with self._file.open("a") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            summary = scalar(name, value) if isinstance(value, Real) else text(name, json.dumps(value, indent=2))
            self._events.write_event(Event(wall_time=time.time(), step=step, summary=summary))
        if time.monotonic() > self._flushed + _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._events.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # The run's last flush has reported it.
            self._events.close()


def logged_steps(folder: Path) -> list[dict[str, Any]]:
    """Returns the log's lines, without any that a user has added."""
    steps = []
    for line in (folder / METRICS_FILE).read_bytes().splitlines():
        with contextlib.suppress(ValueError, TypeError):
            values = json.loads(line)
            if {"step", "loss"} <= set(values):
                steps.append(values)
    return steps


def _lines_up_to(file: Path, step: int) -> list[bytes]:
    """Returns the log up to a step. A foreign line is kept: a damaged log is no reason to stop a run from resuming."""
    lines = file.read_bytes().split(b"\n") if file.exists() else []
    kept = []
    for number, line in enumerate(lines, 1):
        try:
            if json.loads(line)["step"] <= step:
                kept.append(line)
        except (ValueError, LookupError, TypeError):
            if line.strip() and number < len(lines):  # A crash may have cut the last one short.
                log.warning("%s, line %d: this is not a step's metrics. It is left as it is.", file, number)
                kept.append(line)
    return kept
