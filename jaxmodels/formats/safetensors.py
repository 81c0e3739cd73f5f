"""Safetensors: one file, or shards named by an index."""

import json
import math
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxmodels import limits
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats.tensor import BFLOAT16, LazyTensor, TensorSet, mapped_rows
from jaxmodels.settings import Settings

INDEX = "model.safetensors.index.json"
# No model loads from these, but a quantised export that holds them can be inspected and grafted onto.
_EIGHT_BIT_FLOATS = {
    f"F8_{code}": np.dtype(f"float8_{name}")
    for code, name in {"E4M3": "e4m3fn", "E5M2": "e5m2", "E8M0": "e8m0fnu"}.items()
}

_DTYPES = (
    {"BF16": BFLOAT16, "BOOL": np.dtype(bool)}
    | _EIGHT_BIT_FLOATS
    | {
        f"{kind.upper()}{bits}": np.dtype(f"<{kind}{bits // 8}")
        for kind, widths in {"f": (16, 32, 64), "i": (8, 16, 32, 64), "u": (8, 16, 32, 64)}.items()
        for bits in widths
    }
)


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
    offset, tensors = path.stat().st_size, {}
    for name, (shape, code) in reversed(headers.items()):
        limits.require_within(limits.AXES, len(shape), "axes in a tensor", path)
        dtype = numpy_dtype(code, name, str(path))
        offset -= math.prod(shape) * dtype.itemsize
        tensors[name] = LazyTensor(shape, dtype, str(path), mapped_rows(path, offset, math.prod(shape[1:]), dtype))
    return TensorSet("safetensors", tensors)


def _check_header_size(path: Path) -> None:
    """Counts the tensors without parsing them, which would take ten times the header's size in memory."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size <= path.stat().st_size:  # Else it is damaged, which the library reports.
            limits.require_within(limits.HEADER_BYTES, size, "bytes of header", path)
            limits.require_within(limits.TENSORS, file.read(size).count(b'"data_offsets"'), "tensors", path)


def shard_names(index: Path, only: str = "") -> list[str]:
    """Those that hold a tensor whose name matches `only`, or all if none does."""
    settings = Settings.read(index)
    shards = settings.section("weight_map")
    names = sorted({shards.text(tensor) for tensor in shards.values})
    if not names or not all(re.fullmatch(r"(?!\.*$)[^/\\:\0]+", name) for name in names):
        settings.refuse("weight_map", "a map from tensors to files in the same folder")
    return sorted({shards.text(tensor) for tensor in shards.values if re.search(only, tensor)}) or names


def whole_series(paths: list[Path]) -> list[Path]:
    """The paths, and those that their numbering implies, as in model-00001-of-00003.safetensors."""
    series = set(paths)
    for path in paths:
        if numbered := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", path.name):
            numbers = range(1, int(numbered[4]) + 1)
            series.update(path.with_name(f"{numbered[1]}{number:05}{numbered[3]}") for number in numbers)
    return sorted(series)


def read_shards(paths: list[Path]) -> TensorSet:
    if absent := [path.name for path in paths if not path.is_file()]:
        raise InputError(f"{paths[0].parent} lacks the shard {first_few(absent)}. Download or copy it there.")
    tensors: dict[str, LazyTensor] = {}
    for path in paths:
        shard = read_file(path).tensors
        if twice := sorted(shard.keys() & tensors.keys()):
            raise InputError(
                f"Tensor {twice[0]} is in both {tensors[twice[0]].file} and {path}. "
                "Remove the file that does not belong, or give one file as the checkpoint."
            )
        tensors |= shard
    return TensorSet("safetensors", tensors)


def write_file(path: Path, arrays: dict[str, np.ndarray], writer: str = "pt") -> None:
    try:
        save_file(arrays, path, {"format": writer})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library leaves it readable by its owner alone.


def copy_renamed(source: Path, target: Path, rename: Callable[[str], str]) -> None:
    """Rewrites the header alone. The tensors' bytes, whatever their dtypes, stay as they are."""
    with source.open("rb") as old, target.open("wb") as new:
        entries = json.loads(old.read(int.from_bytes(old.read(8), "little")))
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
        file = shard_name(number, len(shards)) if len(shards) > 1 else "model.safetensors"
        write_file(folder / file, {name: tensors[name].read() for name in names}, writer)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
