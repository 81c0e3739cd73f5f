"""Writes a model's variables as a checkpoint, by running a weight table backwards."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_base
from jaxmodels.checkpoint.read.quantized import check_ranges, stored_type
from jaxmodels.checkpoint.read.variables import ArraySource, VariableSource
from jaxmodels.checkpoint.write.sidecars import write_sidecars
from jaxmodels.errors import InputError
from jaxmodels.files import atomic_write, remove_abandoned
from jaxmodels.formats import mlx, safetensors
from jaxmodels.formats.mlx import Quantization
from jaxmodels.formats.tensor import BFLOAT16, LazyTensor, is_float
from jaxmodels.layers.projection.weight_types import Int4Weight
from jaxmodels.models import supported_formats
from jaxmodels.models.tables.extras import with_extras
from jaxmodels.models.tables.links import Link, WeightTable
from jaxmodels.progress import log, progress


def require_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        kind = "folder" if out.is_dir() else "name"
        raise InputError(f"{out} already exists, and nothing is ever overwritten. Give a new {kind}.")
    remove_abandoned(out)


def save(
    checkpoint: Checkpoint,
    sources: Mapping[str, VariableSource],
    to: str,
    out: Path,
    dtype: np.dtype | None = None,
    extra_files: Mapping[str, Any] | None = None,
    quantization: Quantization | None = None,
) -> dict[str, LazyTensor]:
    """Writes the variables, with the config, tokenizer and processor files of the checkpoint that they came from."""
    require_new_folder(out)
    check_ranges(sources, checkpoint.name)
    links = with_extras(table_for(checkpoint, to), {name: source.shape for name, source in sources.items()})
    links = [link for link in links if link.variable in sources]
    with progress("Writing", 0, "B") as bar, atomic_write(out) as scratch:
        tensors = stored_tensors(links, sources, dtype, bar.update)
        bar.total = sum(tensor.nbytes for tensor in tensors.values())
        main_dtype = max(tensors.values(), key=lambda tensor: tensor.size).dtype
        if quantization:
            for name in dict.fromkeys(link.name for link in links if link.stacks and link.variable.endswith(".w")):
                tensors |= mlx.packed(name, tensors.pop(name), *quantization)
        carried = _unread_tensors(checkpoint, dtype) if to == "safetensors" else {}
        tensors |= carried
        if not carried:
            checkpoint = replace(checkpoint, settings=checkpoint.family.without_unread(checkpoint.settings))
        if to == "orbax":
            from jaxmodels.formats.orbax_writer import write_tree  # Orbax is slow to import.

            write_tree(scratch, tensors)
        else:
            safetensors.write_shards(scratch, tensors, writer="mlx" if to == "mlx" else "pt")
        has_int4 = any(stored_type(name, sources) is Int4Weight for name in sources)
        format_version = 2 if has_int4 else 1
        write_sidecars(checkpoint, scratch, main_dtype, extra_files, quantization, format_version)
    return tensors


def _unread_tensors(checkpoint: Checkpoint, dtype: np.dtype | None) -> dict[str, LazyTensor]:
    """Returns what other libraries read of the original safetensors and no module here does, such as a draft head."""
    if checkpoint.family.without_unread(checkpoint.settings) == checkpoint.settings:
        return {}
    if checkpoint.unadapted:
        return _unread_tensors(checkpoint.unadapted, dtype)
    if "base" in checkpoint.run:
        try:
            return _unread_tensors(open_base(checkpoint.run, checkpoint.settings, weights=True), dtype)
        except InputError:  # A run that has trained every weight outlives its base.
            return {}
    if checkpoint.stored.format != "safetensors" or not checkpoint.ignored:
        return {}
    unread = {name: tensor for name, tensor in checkpoint.tensors.items() if re.match(checkpoint.ignored, name)}
    return {name: tensor.mapped(lambda rows: rows, dtype) if dtype else tensor for name, tensor in unread.items()}


def table_for(checkpoint: Checkpoint, to: str) -> WeightTable:
    family = checkpoint.family
    if to not in family.formats:
        raise InputError(f"A {family.name} model cannot be written as {to}. {supported_formats()}")
    if family.gguf and to == "gguf":
        return family.gguf.table(checkpoint.full_config)
    return family.schemes[to].table(checkpoint.full_config)


def stored_tensors(
    links: WeightTable, sources: Mapping[str, VariableSource], dtype: np.dtype | None, advance: Callable[[int], Any]
) -> dict[str, LazyTensor]:
    pieces = defaultdict(list)
    for link in links:
        pieces[link.name].append(_stored(link, sources[link.variable], dtype, advance))
    return {link.name: _joined(link, pieces[link.name]) if link.within else pieces[link.name][0] for link in links}


def _joined(link: Link, pieces: list[LazyTensor]) -> LazyTensor:
    def read_rows(start: int, stop: int) -> np.ndarray:
        return np.concatenate([piece.read().ravel() for piece in pieces]).reshape(link.within)[start:stop]

    return LazyTensor(link.within, pieces[0].dtype, link.name, read_rows)


def _stored(link: Link, source: VariableSource, dtype: np.dtype | None, advance: Callable[[int], Any]) -> LazyTensor:
    if dtype is None or not is_float(source.dtype) or link.keep_dtype:
        dtype = source.dtype
    order = link.layout.order
    piece = link.piece_shape
    shape = link.stored_piece_shape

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


def sources_to_write(
    checkpoint: Checkpoint, sources: Mapping[str, VariableSource], to: str, table: WeightTable
) -> dict[str, VariableSource]:
    """Returns these variables and the unused ones, as far as the format's table has a place for them."""
    in_table = {link.variable for link in table}
    if to in ("gguf", "mlx") and sources.keys() - in_table:
        log.warning("%s has no place for this model's clip ranges, so they are left out.", to.upper())
        sources = {name: source for name, source in sources.items() if name in in_table}
    carried = {name: source for name, source in checkpoint.unused_variables().items() if name in in_table}
    zeros = _unread_zeros(checkpoint, table, carried) if to == "gguf" else {}
    return {**sources, **carried, **zeros}


def _unread_zeros(checkpoint: Checkpoint, table: WeightTable, carried: Collection[str]) -> dict[str, VariableSource]:
    """Returns zero weights for layers that share keys and values. llama.cpp wants them; transformers omits them."""
    unread = (link for link in table if link.unused and ".attn." in link.variable)
    absent = [link for link in unread if link.variable not in carried and link.part in checkpoint.parts]
    return {link.variable: ArraySource(np.zeros(link.shape, BFLOAT16)) for link in absent}
