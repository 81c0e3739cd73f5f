"""Reading text as people save it, and writing so that a partial file never looks whole."""

import contextlib
import errno
import glob
import io
import json
import os
import re
import shutil
import signal
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from jaxmodels import limits
from jaxmodels.errors import InputError

PARTIAL_PREFIX = ".partial-"
FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def read_lines(path: Path) -> Iterator[str]:
    """Yields the file's lines, without a byte order mark and with `\\n` ends."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4))  # UTF-8, 16 or 32, as `json.loads` tells them apart.
            # Bad bytes are let through as lone surrogates, so that their line is known.
            for number, line in enumerate(io.TextIOWrapper(file, encoding, "surrogateescape"), 1):
                if "\0" in line:
                    raise InputError(f"{path} holds NUL bytes, so it is not text. Save it as UTF-8.")
                if not line.isascii() and _ESCAPED_BYTE.search(line):
                    raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
                yield line
    except UnicodeError as error:
        raise InputError(f"{path} is damaged UTF-16 or UTF-32 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def parse_json(text: str, path: Path | str, first_line: int = 1) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{place}: invalid JSON ({error.msg}). Mend it, or fetch the file again.") from error
    except ValueError as error:
        raise InputError(f"{path}, line {first_line}: invalid JSON ({str(error)[:60]}). Mend it.") from error
    except RecursionError as error:
        raise _too_deep(path, first_line) from error
    level = [value]
    for _ in range(limits.NESTING + 1):
        level = _children(level)
        if not level:
            return value
    raise _too_deep(path, first_line)


def _children(values: list[Any]) -> list[Any]:
    children: list[Any] = []
    for value in values:
        if isinstance(value, dict):
            children += value.values()
        elif isinstance(value, list):
            children += value
    return children


def _too_deep(path: Path | str, line: int) -> InputError:
    return InputError(f"{path}, line {line}: the JSON is nested over {limits.NESTING} levels deep. Check the file.")


def read_json_object(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError):  # Reading reports it.
        limits.require_within(limits.HEADER_BYTES, path.stat().st_size, "bytes", path)
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise InputError(f"{path} holds a JSON {type(value).__name__}. It must hold one object, in braces.")
    return value


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a scratch path for a file or folder, and renames it to `path` when the block succeeds."""
    path = path.resolve()
    scratch = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{threading.get_native_id()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _removed_on_signal(scratch):
            yield scratch
        scratch.replace(path)
    except BaseException as error:
        _remove(scratch)
        if not (failure := _as_os_error(error)):
            raise
        cure = "Free some space, or choose another place" if failure.errno in FULL_DISK else "Choose another place"
        raise InputError(f"Cannot write {path}: {failure.strerror or failure}. {cure}.") from error


def _as_os_error(error: BaseException) -> OSError | None:
    """TensorStore reports a failure of the disk as a ValueError, with the code in its text."""
    code = re.search(r"os_error_code='(\w+)'", str(error)) if type(error) is ValueError else None
    if code:
        number = int(code[1]) if code[1].isdigit() else getattr(errno, code[1], errno.EIO)
        return OSError(number, os.strerror(number))
    return error if isinstance(error, OSError) else None


def remove_abandoned(path: Path) -> None:
    """Removes what a process that was killed outright had written of `path`."""
    path = path.resolve()
    for scratch in path.parent.glob(f"{PARTIAL_PREFIX}*"):
        owner = re.fullmatch(rf"{PARTIAL_PREFIX}(\d+)-\d+-{re.escape(path.name)}(\.orbax-.*)?", scratch.name)
        if owner and not _is_running(int(owner[1])):
            _remove(scratch)


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


@contextlib.contextmanager
def _removed_on_signal(scratch: Path) -> Iterator[None]:
    """By default these signals end the process with no clean-up. Where the program has its own handler, that stays."""

    def clean_up(number: int, _: object) -> None:
        _remove(scratch)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    handled = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in handled:
        signal.signal(number, clean_up)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _remove(scratch: Path) -> None:
    # Orbax adds a suffix of its own while it writes.
    for leftover in (scratch, *scratch.parent.glob(f"{glob.escape(scratch.name)}.orbax-*")):
        shutil.rmtree(leftover, ignore_errors=True)
    with contextlib.suppress(OSError):
        scratch.unlink()


def files_in(folder: Path, suffixes: Collection[str], what: str) -> list[Path]:
    matching = (file for file in folder.rglob("*") if file.suffix.lower() in suffixes and not file.is_dir())
    files = sorted(file for file in matching if not any(part[0] == "." for part in file.relative_to(folder).parts))
    if not files:
        raise InputError(f"{folder} holds no {what}. Check the path.")
    return files


def local_path(name: str | os.PathLike[str]) -> Path:
    """Refuses a bucket's URL, which would otherwise name a local folder such as `gs:`."""
    text = without_file_scheme(os.fspath(name))
    if re.match(r"\w+://", text):
        raise InputError(f"{text} is a URL. Give a local path, and copy the files yourself.")
    return Path(text).expanduser()


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def cache_folder() -> Path:
    """Returns the folder where compiled programs and copies of remote files are kept between runs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxmodels"
    return Path(os.environ.get("JAXMODELS_CACHE") or default)


def without_file_scheme(name: str) -> str:
    """Returns the path of a file:// URL, and any other name as it is."""
    return unquote(name.removeprefix("file://")) if name.startswith("file://") else name
