"""The one archive that each host gets: the code as it is on disk, the user's files and the hub token."""

import io
import shlex
import tarfile
from collections.abc import Iterable
from pathlib import Path

from jaxmodels.errors import InputError
from tpu.launcher.paths import files_under, is_too_large, place_on_host

CHECKOUT = Path(__file__).parents[2]
_CODE = ("LICENSE", "README.md", "checkpoints", "eval.py", "jaxmodels", "pyproject.toml", "tpu")


def write(archive: Path, copies: list[Path], token: str | None) -> None:
    code = [file for name in _CODE for file in files_under(CHECKOUT / name) if "__pycache__" not in file.parts]
    if is_too_large(code):
        largest = max(code, key=lambda file: file.stat().st_size)
        raise InputError(f"The code to send is over 1 GiB, because of files like {largest}. Move them elsewhere.")
    sent = {file.relative_to(CHECKOUT).as_posix(): file for file in code}
    inputs = {place_on_host(file): file for each in copies for file in files_under(each)}
    archive.touch(0o600)  # scp keeps the mode, so other users of a host cannot read the token.
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name, file in (sent | inputs).items():
            tar.add(file, f"jaxmodels/{name}")
        _add(tar, "sent", _listing(sent))
        _add(tar, "replaced", _listing(map(place_on_host, copies)))
        if token:
            _add(tar, "token", token)


def install_command(archive: str, python: str | None) -> str:
    """The lock makes a repeated command wait for the first, which may have lost only its connection."""
    setting = f"PYTHON={shlex.quote(python)} " if python else ""
    return (
        "exec 8>.jaxmodels-install.lock && flock 8 && bundle=$(mktemp -d ~/.jaxmodels-XXXXXX) && "
        f'trap \'rm -rf "$bundle"\' EXIT && tar xzmf {archive} -C "$bundle" && '
        f'{setting}"$bundle"/jaxmodels/tpu/host.sh install "$bundle"'
    )


def _listing(names: Iterable[str]) -> str:
    return "".join(f"{name}\0" for name in names)


def _add(tar: tarfile.TarFile, name: str, text: str) -> None:
    entry = tarfile.TarInfo(name)
    content = text.encode(errors="surrogateescape")
    entry.size = len(content)
    entry.mode = 0o600
    tar.addfile(entry, io.BytesIO(content))
