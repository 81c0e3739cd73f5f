"""Writes a model's variables as a checkpoint, by running a weight table backwards."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.files import written_whole
from jaxmodels.formats import mlx, safetensors
from jaxmodels.formats.tensor import LazyTensor, is_float
from jaxmodels.models import supported_formats
from jaxmodels.models.extras import with_extras
from jaxmodels.models.table import Link, Table
from jaxmodels.progress import progress
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.input_files import json_files, processor_files, tokenizer_files, write_files
from jaxmodels.weights.quantized import check_ranges
from jaxmodels.weights.sidecars import FORMAT_FILE, FORMAT_VERSION
from jaxmodels.weights.variables import Source


class Packing(NamedTuple):
    """MLX's affine quantisation, of the stacked blocks' projections."""

    bits: int
    group_size: int


def require_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists, and nothing is ever overwritten. Give --out a new folder.")


def save(
    origin: Checkpoint,
    sources: Mapping[str, Source],
    to: str,
    out: Path,
    dtype: np.dtype | None = None,
    extra_files: Mapping[str, Any] | None = None,
    packing: Packing | None = None,
) -> dict[str, LazyTensor]:
    """Writes the variables, with the config, tokenizer and processor files of the checkpoint that they came from."""
    require_new_folder(out)
    check_ranges(sources, origin.name)
    links = with_extras(table_for(origin, to), {name: source.shape for name, source in sources.items()})
    links = [link for link in links if link.variable in sources]
    with progress("Writing", 0, "B") as bar, written_whole(out) as scratch:
        tensors = stored_tensors(links, sources, dtype, bar.update)
        bar.total = sum(tensor.nbytes for tensor in tensors.values())
        main_dtype = max(tensors.values(), key=lambda tensor: tensor.size).dtype
        if packing:
            for name in dict.fromkeys(link.name for link in links if link.stacks and link.variable.endswith(".w")):
                tensors |= mlx.packed(name, tensors.pop(name), *packing)
        if to == "orbax":
            from jaxmodels.formats.orbax_writer import write_tree

            write_tree(scratch, tensors)
        else:
            safetensors.write_shards(scratch, tensors, writer="mlx" if to == "mlx" else "pt")
        write_sidecars(origin, scratch, main_dtype, extra_files, packing)
    return tensors


def table_for(checkpoint: Checkpoint, to: str) -> Table:
    family = checkpoint.family
    if to not in family.formats:
        raise InputError(f"A {family.name} model cannot be written as {to}. {supported_formats()}")
    return (family.gguf if family.gguf and to == "gguf" else family.schemes[to]).table(checkpoint.whole_config)


def stored_tensors(
    links: Table, sources: Mapping[str, Source], dtype: np.dtype | None, advance: Callable[[int], Any]
) -> dict[str, LazyTensor]:
    pieces = defaultdict(list)
    for link in links:
        pieces[link.name].append(_stored(link, sources[link.variable], dtype, advance))
    return {link.name: _joined(link, pieces[link.name]) if link.within else pieces[link.name][0] for link in links}


def _joined(link: Link, pieces: list[LazyTensor]) -> LazyTensor:
    def read_rows(start: int, stop: int) -> np.ndarray:
        return np.concatenate([piece.read().ravel() for piece in pieces]).reshape(link.within)[start:stop]

    return LazyTensor(link.within, pieces[0].dtype, link.name, read_rows)


def _stored(link: Link, source: Source, dtype: np.dtype | None, advance: Callable[[int], Any]) -> LazyTensor:
    if dtype is None or not is_float(source.dtype) or link.exact:
        dtype = source.dtype
    order, piece, shape = link.layout.order, link.piece_shape, link.own_shape

    def read_rows(start: int, stop: int) -> np.ndarray:
        region = [slice(row, row + 1) for row in link.index] + [slice(None)] * len(piece)
        # A stored row is a fraction of a step along the first axis in the stored order.
        rows_per_step = shape[0] // piece[order[0]] if piece else 1
        first = start // rows_per_step
        if piece:
            region[len(link.index) + order[0]] = slice(first, math.ceil(stop / rows_per_step))
        values = source.read(dtype, tuple(region))
        rows = values.reshape(values.shape[len(link.index) :]).transpose(order).reshape(-1, *shape[1:])
        rows = rows[start - first * rows_per_step : stop - first * rows_per_step]
        advance(rows.nbytes)
        return rows

    return LazyTensor(shape, dtype, link.name, read_rows)


def write_sidecars(
    origin: Checkpoint,
    folder: Path,
    dtype: np.dtype | None = None,
    extra_files: Mapping[str, Any] | None = None,
    packing: Packing | None = None,
) -> None:
    # An MLX checkpoint's packed weights have been read as plain ones.
    config = dict(origin.settings.updated({}, without=("quantization", "quantization_config")).values)
    if packing:
        config["quantization"] = config["quantization_config"] = {**packing._asdict(), "mode": "affine"}
    if dtype is not None and is_float(dtype):
        config.pop("torch_dtype", None)
        config["dtype"] = dtype.name
    written = {"config.json": config, FORMAT_FILE: {"format_version": FORMAT_VERSION}}
    if origin.family.generates:
        written["generation_config.json"] = generation = dict(origin.sidecars.generation_settings().values)
        if stop_ids := sorted(origin.stop_ids if origin.tokenizer_file else origin.sidecars.stop_ids(origin.settings)):
            generation["eos_token_id"] = stop_ids
    files = processor_files(origin) | tokenizer_files(origin) | json_files(written | dict(extra_files or {}))
    write_files(folder, files)
