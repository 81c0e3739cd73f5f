"""Safetensors: one file, or shards named by an index."""

import functools
import json
import math
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxmodels import limits
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import parse_json
from jaxmodels.formats.tensor import BFLOAT16, FlatTensor, LazyTensor, TensorSet, mapped_rows
from jaxmodels.progress import log
from jaxmodels.settings import Settings

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "F8_E4M3": np.dtype("float8_e4m3fn"),
    "F8_E5M2": np.dtype("float8_e5m2"),
    "F8_E8M0": np.dtype("float8_e8m0fnu"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
    "I8": np.dtype("<i1"),
    "I16": np.dtype("<i2"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
    "U8": np.dtype("<u1"),
    "U16": np.dtype("<u2"),
    "U32": np.dtype("<u4"),
    "U64": np.dtype("<u8"),
}


def recognises(head: bytes) -> bool:
    return head[8:9] == b"{"


def numpy_dtype(code: str, name: str, file: str) -> np.dtype:
    if code not in _DTYPES:
        raise InputError(f"{file}: tensor {name} is {code}, which is not supported. Use a bfloat16 or float32 export.")
    return _DTYPES[code]


def read_file(path: Path) -> TensorSet:
    _check_header_size(path)
    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            headers = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error
    # The library has checked that the tensors fill the rest of the file without gaps, which fixes their offsets.
    offset = path.stat().st_size
    tensors = {}
    for name, (shape, code) in reversed(headers.items()):
        limits.require_within(limits.AXES, len(shape), "axes in a tensor", path)
        dtype = numpy_dtype(code, name, str(path))
        offset -= math.prod(shape) * dtype.itemsize
        tensors[name] = LazyTensor(shape, dtype, str(path), mapped_rows(path, offset, math.prod(shape[1:]), dtype))
    return TensorSet("safetensors", tensors)


def read_ranges(name: str, size: int, read: Callable[[int, int], bytes]) -> TensorSet:
    """Opens a remote file, which the safetensors library cannot. `read` fetches a range of its bytes."""
    damaged = InputError(f"{name} is truncated or damaged. Upload it again.")
    if size < 8:
        raise damaged
    data_start = 8 + int.from_bytes(read(0, 8), "little")
    if data_start > size:
        raise damaged
    limits.require_within(limits.HEADER_BYTES, data_start, "bytes of header", name)
    entries = parse_json(read(8, data_start).decode(errors="replace"), name)
    if not isinstance(entries, dict):
        raise damaged
    limits.require_within(limits.TENSORS, len(entries), "tensors", name)

    def lazy(key: str, entry: Settings) -> LazyTensor:
        shape = entry.list_of("shape", int)
        dtype = numpy_dtype(entry.text("dtype"), key, name)
        limits.require_within(limits.AXES, len(shape), "axes in a tensor", name)
        first, last = (data_start + offset for offset in entry.list_of("data_offsets", int, count=2))
        if first < data_start or last > size or last - first != math.prod(shape) * dtype.itemsize:
            raise damaged

        def read_values(begin: int, end: int) -> np.ndarray:
            return np.frombuffer(read(first + begin * dtype.itemsize, first + end * dtype.itemsize), dtype)

        return FlatTensor.of(shape, dtype, name, read_values)

    header = Settings(entries, name)
    return TensorSet("safetensors", {key: lazy(key, header.section(key)) for key in entries if key != "__metadata__"})


def _check_header_size(path: Path) -> None:
    """Counts the tensors without parsing them, which would take ten times the header's size in memory."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size <= path.stat().st_size:  # Else it is damaged, which the library reports.
            limits.require_within(limits.HEADER_BYTES, size, "bytes of header", path)
            limits.require_within(limits.TENSORS, file.read(size).count(b'"data_offsets"'), "tensors", path)


def shard_names(index: Path, only: str = "") -> list[str]:
    """Returns the shards that hold a tensor whose name matches `only`, or all if none does."""
    settings = Settings.read(index)
    shards = settings.section("weight_map")
    names = sorted({shards.text(tensor) for tensor in shards.values})
    if not names or not all(re.fullmatch(r"(?!\.*$)[^/\\:\0]+", name) for name in names):
        settings.refuse("weight_map", "a map from tensors to files in the same folder")
    return sorted({shards.text(tensor) for tensor in shards.values if re.search(only, tensor)}) or names


def shards_to_read(index: Path, present: Collection[str], only: str = "") -> list[str]:
    """As `shard_names`, but it ignores a stale index. Until late 2025 mlx-vlm kept the original model's index."""
    model_files = [Path(name) for name in present if re.fullmatch(r"model(-\d{5}-of-\d{5})?\.safetensors", name)]
    if model_files and not any(name in present for name in shard_names(index)):
        _announce_stale(index)
        return [path.name for path in whole_series(model_files)]
    return shard_names(index, only)


@functools.cache  # A remote folder is looked at again once it has been downloaded.
def _announce_stale(index: Path) -> None:
    log.warning("%s names none of the files beside it, so they are read without it.", index)


def whole_series(paths: list[Path]) -> list[Path]:
    """Adds to the paths those that their numbering implies, as in model-00001-of-00003.safetensors."""
    series = set(paths)
    for path in paths:
        if numbered := re.fullmatch(r"(?P<stem>.*-)\d{5}(?P<end>-of-(?P<count>\d{5})\.safetensors)", path.name):
            numbers = range(1, int(numbered["count"]) + 1)
            series.update(path.with_name(f"{numbered['stem']}{number:05}{numbered['end']}") for number in numbers)
    return sorted(series)


def require_shards(folder: object, names: Iterable[str], present: Collection[str]) -> None:
    if absent := [name for name in names if name not in present]:
        raise InputError(f"{folder} lacks the shard {first_few(absent)}. Download or copy it there.")


def read_shards(paths: list[Path]) -> TensorSet:
    require_shards(paths[0].parent, [path.name for path in paths], {path.name for path in paths if path.is_file()})
    return joined([read_file(path) for path in paths])


def joined(shards: Sequence[TensorSet]) -> TensorSet:
    """Joins the shards' tensors. If the files hold the model twice, model.safetensors is the one that is read."""
    tensors: dict[str, LazyTensor] = {}
    for shard in shards:
        if twice := sorted(shard.tensors.keys() & tensors.keys()):
            shard_of_file = {tensor.file: owner for owner in shards for tensor in owner.tensors.values()}
            if single := next((file for file in shard_of_file if Path(file).name == SINGLE_FILE), None):
                others = first_few(Path(file).name for file in shard_of_file if file != single)
                log.info("Reading %s, and not %s, which holds some of the same tensors.", single, others)
                return shard_of_file[single]
            raise InputError(
                f"Tensor {twice[0]} is in both {tensors[twice[0]].file} and {shard.tensors[twice[0]].file}. "
                "Remove the file that does not belong, or give one file as the checkpoint."
            )
        tensors |= shard.tensors
    return TensorSet("safetensors", tensors)


def write_file(path: Path, arrays: dict[str, np.ndarray], writer: str = "pt") -> None:
    try:
        save_file(arrays, path, {"format": writer})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library leaves it readable by its owner alone.


def copy_renamed(source: Path, target: Path, rename: Callable[[str], str]) -> None:
    """Copies a file with its tensors renamed. Their bytes, whatever their dtypes, stay as they are."""
    with source.open("rb") as old, target.open("wb") as new:
        header_size = int.from_bytes(old.read(8), "little")
        entries = json.loads(old.read(header_size))
        header = json.dumps({rename(name): entry for name, entry in entries.items()}).encode()
        header += b" " * (-len(header) % 8)
        new.write(len(header).to_bytes(8, "little") + header)
        shutil.copyfileobj(old, new, 1 << 24)


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def write_shards(
    folder: Path, tensors: Mapping[str, LazyTensor], shard_bytes: int = 2_000_000_000, writer: str = "pt"
) -> None:
    """Writes as transformers does, holding one shard in memory at a time."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, tensor in tensors.items():
        if shards[-1] and filled + tensor.nbytes > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += tensor.nbytes
    folder.mkdir()
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = shard_name(number, len(shards)) if len(shards) > 1 else SINGLE_FILE
        write_file(folder / file, {name: tensors[name].read() for name in names}, writer)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
