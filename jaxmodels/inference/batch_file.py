"""Answers the rows of a data set into a JSON Lines file, a line as each reply ends, and resumes such a file."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.checking import Findings, check_rows
from jaxmodels.data.examples.marked_chat import render_row
from jaxmodels.data.rows.forms import is_plain_text, plain_text, question_and_answers, template_variables
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.data.sources.base import digest_of
from jaxmodels.data.sources.opening import Rows
from jaxmodels.data.workers import prefetched
from jaxmodels.errors import InputError
from jaxmodels.files import atomic_write
from jaxmodels.inference.generation import Generation
from jaxmodels.inference.requests import Request
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.prompt import PromptBuilder
from jaxmodels.progress import log, progress

FORMAT_VERSION = 2
_LINE_START = b'{"index": '


def version_of(file: Path) -> int:
    """Returns the version in which a file was begun, and in which it goes on."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), file.open("rb") as lines:
        return min(json.loads(lines.readline())["format_version"], FORMAT_VERSION)
    return FORMAT_VERSION


class _Question(NamedTuple):
    row: Row
    conversation: str | list[Turn]
    """A text is continued as it is."""


class BatchFile:
    def __init__(self, rows: Rows, limit: int | None, out: Path, options: Request, *, raw: bool) -> None:
        """Checks the rows at once, so that a bad one is reported before the model loads."""
        self._rows = rows
        self._out = out
        self._options = options
        self._raw = raw
        self._version = version_of(out)
        self._skipped: set[int] = set()
        self._cut: set[int] = set()
        self._numbers = self._checked(range(len(rows))[:limit], lambda number: self._question(number).row)

    def fill(self, checkpoint: Checkpoint, how: list[Any], load: Callable[[], Runner], slots: int) -> dict[str, int]:
        """Answers the rows that the file lacks. `how` has the settings with which `load` loads the checkpoint."""
        asked = [[checkpoint.fingerprints, *how], self._options, self._raw, self._rows.options.columns.pairs]
        command = digest_of(asked if self._version == 1 else [*asked, _small_files(checkpoint)]).hex()
        with self._locked() as file:
            places = self._places_of_lines(file, command)
            if due := [number for number in self._numbers if number not in places]:
                if places:
                    log.info("Resuming: %s has %d replies, and %d are to come.", self._out, len(places), len(due))
                runner = load()
                due = self._checked(due, lambda number: self._job(runner, number)[0])
                for job in self._finished(runner, due, slots):
                    places[job.number] = file.tell()
                    file.write(self._line(job, command))
                    file.flush()
            self._sort(file, places)
        if self._cut:
            cut = len(self._cut)
            log.warning("%d of %d replies were cut at --max-new-tokens or at the context's end.", cut, len(places))
        return {"rows": len(places), "new": len(due), "skipped_rows": len(self._skipped), "cut_replies": len(self._cut)}

    def _question(self, number: int) -> _Question:
        row = self._rows[number]
        conversation: str | list[Turn]
        with row.blamed():
            if is_plain_text(row):
                row.notes.add("The `text` is continued as it is. To ask it, give --columns prompt=text.")
                conversation = plain_text(row)
            else:
                conversation, answers = question_and_answers(row)
                if answers:
                    row.notes.add("The row's own reply is not shown to the model.")
            row.finish()
        return _Question(row, conversation)

    def _job(self, runner: Runner, number: int) -> tuple[Row, Generation]:
        row, conversation = self._question(number)
        row.notes.clear()  # They have been shown.
        with row.blamed():
            raw = self._raw or isinstance(conversation, str)
            variables = template_variables(row)
            if not (raw or isinstance(conversation, str)):  # This refuses a part that the template would drop.
                conversation = render_row(PromptBuilder(runner.tokenizer, runner.processor), row, conversation).messages
            options = self._options | Request(tools=variables["tools"]) if "tools" in variables else self._options
            return row, runner.job(runner.prompt(conversation, raw, options, variables=variables), options, number)

    def _checked(self, numbers: Sequence[int], read: Callable[[int], Row]) -> list[int]:
        findings = Findings()
        checked = check_rows(numbers, lambda number: (read(number), None), findings, self._rows.options.workers)
        good = [number for number, _, _ in checked]
        findings.report(self._rows)
        self._skipped |= {*numbers} - {*good}
        return good

    def _finished(self, runner: Runner, numbers: Sequence[int], slots: int) -> Iterator[Generation]:
        jobs = prefetched(lambda number: self._job(runner, number)[1], numbers)
        with progress("Generating", len(numbers), "row") as bar:
            for job in runner.engine(min(slots, len(numbers))).finish(jobs):
                if job.reply.finish_reason != "stop":
                    self._cut.add(job.number)
                yield job
                bar.update()

    def _digest(self, number: int, command: str) -> str:
        asked = [command, self._rows[number].written]
        if self._version > 1:
            row = self._question(number).row
            asked.append([_checksum(row.fetch(row.folder, name)) for name in row.files])
        return digest_of(asked).hex()[:16]

    def _line(self, job: Generation, command: str) -> bytes:
        row = self._rows[job.number]
        line = {
            "index": job.number,
            "row": row.place,
            **dataclasses.asdict(job.reply),
            "input": {column: value for column, value in row.written.items() if _is_json(value)},
            "digest": self._digest(job.number, command),
            "format_version": self._version,
        }
        return f"{json.dumps(line)}\n".encode()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[IO[bytes]]:
        try:
            self._out.parent.mkdir(parents=True, exist_ok=True)
            file = self._out.open("a+b")
        except OSError as error:
            raise InputError(f"Cannot write {self._out}: {error.strerror}. Choose another place.") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another command is writing {self._out}. Wait, or give another --out.") from None
            except OSError:
                log.warning("%s cannot be locked, so do not let two commands write it at once.", self._out)
            yield file

    def _places_of_lines(self, file: IO[bytes], command: str) -> dict[int, int]:
        """Returns where the line of each answered row starts, and leaves the file at its end."""
        places = {}
        place = file.seek(0)
        for count, line in enumerate(file, 1):
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                if _parses(line):
                    self._row_number(line, command, f"{self._out}, line {count}")  # It refuses another's JSON.
                file.truncate(place)  # The command was killed while it wrote this line.
                break
            if line.strip():
                places[self._row_number(line, command, f"{self._out}, line {count}")] = place
            place += len(line)
        file.seek(place)
        return places

    def _row_number(self, line: bytes, command: str, where: str) -> int:
        with contextlib.suppress(ValueError, KeyError, IndexError, TypeError):
            found = json.loads(line)
            if found["format_version"] == self._version and found["digest"] == self._digest(found["index"], command):
                if found["finish_reason"] != "stop":
                    self._cut.add(found["index"])
                return found["index"]
        raise InputError(
            f"{where} is no reply of this model, with these options, to these rows and their media. "
            "To resume, give the command that wrote it. Otherwise give another --out."
        )

    def _sort(self, file: IO[bytes], places: dict[int, int]) -> None:
        """Puts the lines into the order of the rows."""
        if [*places] != sorted(places):
            with atomic_write(self._out) as scratch, scratch.open("wb") as ordered:
                for number in sorted(places):
                    file.seek(places[number])
                    ordered.write(file.readline())


def _small_files(checkpoint: Checkpoint) -> list[Any]:
    """Describes all that decides a reply, other than the weights."""
    tokenizer = checkpoint.tokenizer
    settings = (
        checkpoint.settings,
        checkpoint.sidecars.generation_settings(),
        checkpoint.sidecars.processor_settings(),
    )
    template = tokenizer.template and tokenizer.template.text
    in_order = json.dumps([each.values for each in settings], sort_keys=True, default=str)
    return [in_order, template, _checksum(tokenizer.file), sorted(checkpoint.stop_ids), checkpoint.default_thinking]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parses(line: bytes) -> bool:
    with contextlib.suppress(ValueError):
        return json.loads(line) is not None
    return False


def _is_json(value: Any) -> bool:
    """Tells an ordinary cell from embedded media."""
    with contextlib.suppress(TypeError, ValueError):
        return '"data:' not in json.dumps(value, allow_nan=False)
    return False
