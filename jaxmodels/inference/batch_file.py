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
from jaxmodels.inference.conversation import with_renderable_system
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

    def fill(
        self, checkpoint: Checkpoint, load_settings: list[Any], load: Callable[[], Runner], slots: int
    ) -> dict[str, int]:
        """Answers the rows that the file lacks. `load` loads the checkpoint, with `load_settings`."""
        command_digest = self._command_digest(checkpoint, load_settings)
        with self._locked() as file:
            offsets = self._line_offsets(file, command_digest)
            unanswered = [number for number in self._numbers if number not in offsets]
            if unanswered:
                if offsets:
                    log.info(
                        "Resuming: %s has %d replies, and %d are to come.", self._out, len(offsets), len(unanswered)
                    )
                runner = load()
                unanswered = self._checked(unanswered, lambda number: self._generation(runner, number)[0])
                for generation in self._finished(runner, unanswered, slots):
                    offsets[generation.number] = file.tell()
                    file.write(self._line(generation, command_digest))
                    file.flush()
            self._sort(file, offsets)
        if self._cut:
            cut = len(self._cut)
            log.warning("%d of %d replies were cut at --max-new-tokens or at the context's end.", cut, len(offsets))
        return {
            "rows": len(offsets),
            "new": len(unanswered),
            "skipped_rows": len(self._skipped),
            "cut_replies": len(self._cut),
        }

    def _command_digest(self, checkpoint: Checkpoint, load_settings: list[Any]) -> str:
        """Hashes all that decides the replies, other than the rows."""
        model = [checkpoint.fingerprints, *load_settings]
        hashed = [model, self._options, self._raw, self._rows.options.columns.pairs]
        if self._version != 1:
            hashed.append(_small_files(checkpoint))
        return digest_of(hashed).hex()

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

    def _generation(self, runner: Runner, number: int) -> tuple[Row, Generation]:
        row, conversation = self._question(number)
        row.notes.clear()  # They have been shown.
        with row.blamed():
            raw = self._raw or isinstance(conversation, str)
            variables = template_variables(row)
            if not (raw or isinstance(conversation, str)):  # This refuses a part that the template would drop.
                builder = PromptBuilder(runner.tokenizer, runner.processor)
                turns = [dict(turn) for turn in with_renderable_system(conversation, builder.template)]
                conversation = render_row(builder, row, turns).messages
            options = self._options
            if "tools" in variables:
                options = options | Request(tools=variables["tools"])
            prompt = runner.prompt(conversation, raw, options, variables=variables)
            return row, runner.generation(prompt, options, number)

    def _checked(self, numbers: Sequence[int], read: Callable[[int], Row]) -> list[int]:
        findings = Findings()
        checked = check_rows(numbers, lambda number: (read(number), None), findings, self._rows.options.workers)
        usable = [number for number, _, _ in checked]
        findings.report(self._rows)
        self._skipped |= set(numbers) - set(usable)
        return usable

    def _finished(self, runner: Runner, numbers: Sequence[int], slots: int) -> Iterator[Generation]:
        generations = prefetched(lambda number: self._generation(runner, number)[1], numbers)
        with progress("Generating", len(numbers), "row") as bar:
            for generation in runner.engine(min(slots, len(numbers))).finish(generations):
                if generation.reply.finish_reason != "stop":
                    self._cut.add(generation.number)
                yield generation
                bar.update()

    def _digest(self, number: int, command_digest: str) -> str:
        hashed = [command_digest, self._rows[number].written]
        if self._version > 1:
            row = self._question(number).row
            hashed.append([_checksum(row.fetch(row.folder, name)) for name in row.files])
        return digest_of(hashed).hex()[:16]

    def _line(self, generation: Generation, command_digest: str) -> bytes:
        row = self._rows[generation.number]
        line = {
            "index": generation.number,
            "row": row.place,
            **dataclasses.asdict(generation.reply),
            "input": {column: value for column, value in row.written.items() if _is_json(value)},
            "digest": self._digest(generation.number, command_digest),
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

    def _line_offsets(self, file: IO[bytes], command_digest: str) -> dict[int, int]:
        """Returns where the line of each answered row starts, and leaves the file at its end."""
        offsets = {}
        offset = file.seek(0)
        for line_number, line in enumerate(file, 1):
            where = f"{self._out}, line {line_number}"
            is_cut_short = not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])
            if is_cut_short:
                if _parses(line):
                    self._row_number(line, command_digest, where)  # This refuses JSON that another program wrote.
                file.truncate(offset)  # The command was killed while it wrote this line.
                break
            if line.strip():
                offsets[self._row_number(line, command_digest, where)] = offset
            offset += len(line)
        file.seek(offset)
        return offsets

    def _row_number(self, line: bytes, command_digest: str, where: str) -> int:
        with contextlib.suppress(ValueError, KeyError, IndexError, TypeError):
            record = json.loads(line)
            if record["format_version"] == self._version and record["digest"] == self._digest(
                record["index"], command_digest
            ):
                if record["finish_reason"] != "stop":
                    self._cut.add(record["index"])
                return record["index"]
        raise InputError(
            f"{where} is no reply of this model, with these options, to these rows and their media. "
            "To resume, give the command that wrote it. Otherwise give another --out."
        )

    def _sort(self, file: IO[bytes], offsets: dict[int, int]) -> None:
        """Puts the lines into the order of the rows."""
        if list(offsets) != sorted(offsets):
            with atomic_write(self._out) as scratch, scratch.open("wb") as ordered:
                for number in sorted(offsets):
                    file.seek(offsets[number])
                    ordered.write(file.readline())


def _small_files(checkpoint: Checkpoint) -> list[Any]:
    """Describes all that decides a reply, other than the weights."""
    tokenizer = checkpoint.tokenizer
    settings = (
        checkpoint.settings,
        checkpoint.sidecars.generation_settings(),
        checkpoint.sidecars.processor_settings(),
    )
    template = tokenizer.template.text if tokenizer.template else None
    settings_json = json.dumps([file.values for file in settings], sort_keys=True, default=str)
    return [
        settings_json,
        template,
        _checksum(tokenizer.file),
        sorted(checkpoint.stop_ids),
        checkpoint.default_thinking,
    ]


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
