"""Works out how each path among the flags gets to the hosts: as a copy, from a bucket, or by being there already."""

import glob
import os
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxmodels.checkpoint.sidecars import SIDECAR_FILES
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.checkpoint.sources.locate import STEP_OF_A_RUN
from jaxmodels.data.rows.columns import MAP_FOLDERS, Columns
from jaxmodels.data.rows.forms import conversation, has_plain_text
from jaxmodels.data.sources.opening import is_hub_dataset, mixes_splits, open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError
from jaxmodels.files import folder_of, local_path, without_file_scheme
from jaxmodels.formats import RUN_FILE
from tpu.launcher.flags import Flags, check_against_model

# Every launch uploads its files once for each host.
_LARGEST_COPY = 1 << 30
_DATA = ("data", "validation_data")
_MODEL = ("ckpt", "config", "tokenizer")
_LOCAL_FILES = ("--palette", "--lpips")
_USE_A_BUCKET = "Copy it to a bucket with `gcloud storage cp -r`, and give its gs:// URL."
_SHARED_DISKS = "nfs|fuse|lustre|smb|cifs|ceph|gpfs"


@dataclass(frozen=True)
class HostCheck:
    command: str
    """Succeeds on a host where all is well."""
    problem: str


@dataclass
class Paths:
    on_hosts: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """For each flag and value whose files are copied, the paths of the copies."""
    copies: list[Path] = field(default_factory=list)
    urls: list[tuple[str, str]] = field(default_factory=list)
    """Each is a flag and its URL."""
    host_checks: list[HostCheck] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def renamed(self, arguments: list[str]) -> list[str]:
        """Returns the command line with each copied path replaced by its place on the hosts."""
        renamed: list[str] = []
        for word in arguments:
            renamed += word.split("=", 1) if "=" in word and self._copies_of(*word.split("=", 1)) else [word]
            if len(renamed) > 1 and (copies := self._copies_of(*renamed[-2:])):
                renamed[-2:] = [each for copy in copies for each in (renamed[-2], copy)]
        return renamed

    def _copies_of(self, option: str, value: str) -> list[str] | None:
        return self.on_hosts.get((option, str(local_path(value)) if option in _LOCAL_FILES else value))


def place_on_host(path: Path) -> str:
    """Returns a copy's place in the checkout. The whole path is kept, so that a row's ../a.png finds its file."""
    return f".inputs{path}"


def files_under(path: Path) -> list[Path]:
    walked = (Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names)
    return [file for file in (walked if path.is_dir() else [path]) if file.is_file()]


def is_too_large(paths: list[Path]) -> bool:
    return sum(file.stat().st_size for path in paths for file in files_under(path)) > _LARGEST_COPY


def find_inputs(flags: Flags, *, can_ask_hosts: bool) -> Paths:
    paths = Paths()
    reading = DataOptions(columns=Columns.parse(flags["columns"]), skip_bad_rows=flags["skip_bad_rows"])
    for name in _DATA:
        for source in filter(None, flags[name]):
            _add_input(paths, name, source, can_ask_hosts, reading)
    if flags["mix"]:
        _refuse_weighted_globs(paths)
    for option, files in zip(_LOCAL_FILES, ([flags["palette"]], flags["lpips"]), strict=True):
        for file in filter(None, files):
            _add_local_file(paths, option, file)
    is_here = [_add_input(paths, name, flags[name], can_ask_hosts, reading) for name in _MODEL if flags[name]]
    if all(is_here):
        check_against_model(flags)
    else:
        paths.notices.append("The model is not read from this machine, so the hosts will check the flags against it.")
    return paths


def _refuse_weighted_globs(paths: Paths) -> None:
    """The hosts get a --data for each match of a glob, which would no longer be one for each weight."""
    for (option, value), copies in paths.on_hosts.items():
        if option == "--data" and len(copies) > 1:
            raise InputError(
                f"--data {value} matches several files, and --mix has one weight for it. Give their folder."
            )


def _add_local_file(paths: Paths, option: str, file: Path) -> None:
    """For a flag that takes no URL."""
    if not file.is_file() or is_too_large([file]):
        raise InputError(f"{option} {file} cannot be copied to the hosts. Give a file on this machine, of up to 1 GiB.")
    paths.copies.append(local := Path(os.path.abspath(file)))  # noqa: PTH100
    paths.on_hosts[option, str(file)] = [place_on_host(local)]


def _add_input(paths: Paths, name: str, value: str, can_ask_hosts: bool, reading: DataOptions) -> bool:
    """Returns whether this machine can read it."""
    option = f"--{name.replace('_', '-')}"
    if value.startswith("gs://"):
        paths.urls.append((option, value))
        return False
    # Not resolved: the files in the hub's cache are links to blobs with no useful name.
    local = Path(os.path.abspath(Path(without_file_scheme(value)).expanduser()))  # noqa: PTH100
    pattern = str(local) if name in _DATA and not local.exists() else glob.escape(str(local))
    if matches := [*map(Path, sorted(glob.glob(pattern, recursive=True)))]:  # noqa: PTH207
        if mixes_splits([*map(str, matches)], value):  # The hosts get each match by name, and would read them all.
            raise InputError(f"{option} {value} matches files of several splits. Give their folder, or one split's.")
        companions = (each for match in matches for each in _companions(name, match, reading))
        if not is_too_large(matches) and not is_too_large(needed := [*matches, *companions]):
            if name == "validation_data" and len(matches) > 1:
                paths.notices.append(f"Each file of {option} {value} gets a loss of its own. Their folder gets one.")
            paths.copies += needed
            paths.on_hosts[option, value] = [*map(place_on_host, matches)]
            return True
        problem = f"{option} {value} is too large to copy to each host, at over 1 GiB. {_USE_A_BUCKET}"
    elif name in _DATA and is_hub_dataset(value):
        paths.notices.append(f"{option} {value} is not on this machine, so the hosts will look for it on the hub.")
        return False
    elif name != "ckpt":
        problem = f"{option} {value} is not on this machine. Give a local path, a gs:// URL or a path on every host."
    elif value in releases() or not (problem := _why_not_on_hub(value)):
        return True
    if not can_ask_hosts and _is_relative(value):
        raise InputError(problem)
    if not can_ask_hosts:
        paths.notices.append(f"{option} {value} is not copied, so it must be on every host. A dry run cannot look.")
    paths.host_checks.append(HostCheck(f"test -e {_on_host(value)}", problem))
    return False


def add_output(paths: Paths, out: str, hosts: int) -> None:
    if out.startswith("gs://"):
        paths.urls.append(("--out", out))
        return
    nearest_folder = f'p={_on_host(out)}; until [ -e "$p" ]; do p=$(dirname "$p"); done'
    unwritable = f"--out {out} is a path on the hosts, and they cannot write there. Give a gs:// URL."
    paths.host_checks.append(HostCheck(f'{nearest_folder}; test -w "$p"', unwritable))
    if hosts == 1:
        paths.notices.append(f"--out {out} is on the TPU's host, and may be lost with it. A gs:// URL is safe.")
        return
    unshared = f"--out {out} is on each host's own disk, but all {hosts} must write to one folder. Give a gs:// URL."
    if _is_relative(out):
        raise InputError(unshared)
    paths.host_checks.append(
        HostCheck(f"{nearest_folder}; stat -f -c %T \"$p\" | grep -qE '{_SHARED_DISKS}'", unshared)
    )


def _is_relative(value: str) -> bool:
    return not value.startswith(("/", "~/", "file://"))


def _on_host(value: str) -> str:
    """Returns a shell word for the path at which the job, which runs in the checkout, will look."""
    path = without_file_scheme(value)
    if path.startswith("~/"):
        return f'"$HOME"/{shlex.quote(path[2:])}'
    return shlex.quote(path) if path.startswith("/") else f'"$HOME"/jaxmodels/{shlex.quote(path)}'


def _why_not_on_hub(name: str) -> str:
    from jaxmodels.checkpoint.sources.locate import locate

    try:
        locate(name, weights=False)
    except InputError as error:
        return str(error)
    return ""


def _companions(name: str, path: Path, reading: DataOptions) -> list[Path]:
    """Returns the other files that jaxmodels reads when it is given this one."""
    if name in _DATA:
        return [] if path.is_dir() else _media(path, reading)
    folder = folder_of(path)
    step = STEP_OF_A_RUN.fullmatch(path.as_posix())
    if step and Path(step["run"], RUN_FILE).is_file():
        folder = Path(step["run"])
    return [file for each in SIDECAR_FILES if (file := folder / each).is_file()]


def _media(data: Path, reading: DataOptions) -> list[Path]:
    found: dict[Path, None] = {}

    def fetch(folder: str, name: str) -> Path:
        if "://" in name or Path(name).is_absolute():
            if not name.startswith("gs://") and Path(without_file_scheme(name)).exists():
                raise InputError(f"the hosts cannot read {name} on this machine. Name it relative to the data file.")
            return data  # The hosts fetch it. Any file that exists will do until then.
        found[file := Path(os.path.normpath(data.parent / name))] = None
        return file

    # A text names no files, and may be too large to read here.
    if data.suffix.lower() == ".txt":
        return []
    rows = open_rows(data, reading)
    for number in range(len(rows)):
        try:
            row = replace(rows[number], fetch=fetch)
            for label in MAP_FOLDERS:
                if label in row:
                    row.medium(label)
            if not has_plain_text(row):
                conversation(row)
        except InputError:
            if not reading.skip_bad_rows:
                raise
    return list(found)
