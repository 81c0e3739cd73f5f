"""Writes a model's variables as a checkpoint, by running a weight table backwards."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels.errors import InputError, first_few
from jaxmodels.files import written_whole
from jaxmodels.formats import RUN_FILE, safetensors
from jaxmodels.formats.tensor import LazyTensor, is_float
from jaxmodels.models.extras import with_extras
from jaxmodels.models.table import Link
from jaxmodels.progress import log, progress
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.quantized import check_ranges
from jaxmodels.weights.sidecars import FORMAT_FILE, FORMAT_VERSION, SIDECAR_FILES, TOKENIZER_FILES
from jaxmodels.weights.variables import Source

_SCHEME_OF = {"orbax": "orbax", "safetensors": "transformers"}


def require_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists, and nothing is ever overwritten. Give --out a new folder.")


def convert(checkpoint: Checkpoint, to: str, out: Path, dtype: np.dtype | None = None) -> dict[str, LazyTensor]:
    """Keeps every tensor's dtype unless `dtype` is given, and the dead tensors for which the target has a name."""
    if checkpoint.is_int8 and to != "orbax":
        raise InputError(f"{checkpoint.name} is int8, which only Orbax holds. Convert the model that it came from.")
    if checkpoint.has_adapters:
        raise InputError(f"{checkpoint.name} has LoRA adapters. Use `jaxmodels export`, which can merge them.")
    carried = checkpoint.dead_variables()
    tensors = save(checkpoint, checkpoint.variables(checkpoint.parts) | carried, to, out, dtype)
    named = {link.variable for link in checkpoint.family.schemes[_SCHEME_OF[to]].table(checkpoint.whole_config)}
    kept = {link.name for name in carried.keys() & named for link in carried[name].links}
    if left := sorted(checkpoint.tensors.keys() - kept - {link.name for link in checkpoint.present if not link.dead}):
        log.warning("Left out, since nothing reads them and %s has no place for them: %s.", to, first_few(left))
    return tensors


def save(
    origin: Checkpoint,
    sources: Mapping[str, Source],
    to: str,
    out: Path,
    dtype: np.dtype | None = None,
    extra_files: Mapping[str, Any] | None = None,
) -> dict[str, LazyTensor]:
    """Writes the variables, with the config, tokenizer and processor files of the checkpoint that they came from."""
    require_new_folder(out)
    check_ranges(sources, origin.name)
    table = origin.family.schemes[_SCHEME_OF[to]].table(origin.whole_config)
    links = with_extras(table, {name: source.shape for name, source in sources.items()})
    links = [link for link in links if link.variable in sources]
    with progress("Writing", 0, "B") as bar, written_whole(out) as scratch:
        tensors = {link.name: _stored(link, sources[link.variable], dtype, bar.update) for link in links}
        bar.total = sum(tensor.nbytes for tensor in tensors.values())
        if to == "orbax":
            from jaxmodels.formats.orbax_writer import write_tree

            write_tree(scratch, tensors)
        else:
            safetensors.write_shards(scratch, tensors)
        write_sidecars(origin, scratch, max(tensors.values(), key=lambda tensor: tensor.size).dtype, extra_files)
    return tensors


def _stored(link: Link, source: Source, dtype: np.dtype | None, advance: Callable[[int], Any]) -> LazyTensor:
    if dtype is None or not is_float(source.dtype) or ".clip_" in link.variable:
        dtype = source.dtype
    order, piece, shape = link.layout.order, link.piece_shape, link.stored_shape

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
    origin: Checkpoint, folder: Path, dtype: np.dtype | None = None, extra_files: Mapping[str, Any] | None = None
) -> None:
    config = dict(origin.settings.values)
    if dtype is not None and is_float(dtype):
        config.pop("torch_dtype", None)
        config["dtype"] = dtype.name
    generation = dict(origin.sidecars.generation_settings().values)
    if stop_ids := sorted(origin.stop_ids if origin.tokenizer_file else origin.sidecars.stop_ids(origin.settings)):
        generation["eos_token_id"] = stop_ids
    written = {
        "config.json": config,
        "generation_config.json": generation,
        FORMAT_FILE: {"format_version": FORMAT_VERSION},
    }
    copied = set(SIDECAR_FILES) - {*TOKENIZER_FILES, RUN_FILE}
    files = {name: file.read_bytes() for name in copied if (file := origin.sidecars.find(name))}
    files |= {
        name: f"{json.dumps(values, indent=2)}\n".encode()
        for name, values in {**written, **(extra_files or {})}.items()
    }
    if origin.tokenizer_file:
        tokenizer = origin.tokenizer
        files[TOKENIZER_FILES[tokenizer.is_sentencepiece]] = tokenizer.file.read_bytes()
        if tokenizer.template:
            files["chat_template.jinja"] = tokenizer.template.text.encode()
    elif "decoder" in origin.parts:
        log.warning("%s has no tokenizer, so the new checkpoint has none. --tokenizer adds one.", origin.name)
    for name, content in files.items():
        with written_whole(folder / name) as scratch:
            scratch.write_bytes(content)
