"""Writes a model as llama.cpp keeps it: the decoder and tokenizer in one file, and the towers in an `mmproj`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels.checkpoint.gguf_types import block_types
from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32, ArraySource, VariableSource
from jaxmodels.checkpoint.sidecars import TOKENIZER_FILES, cached_folder
from jaxmodels.checkpoint.write.levels import LevelChooser, packed_ranges, spread_over
from jaxmodels.checkpoint.write.save import stored_tensors
from jaxmodels.checkpoint.write.sidecars import write_sidecars
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import atomic_write
from jaxmodels.formats import gguf
from jaxmodels.formats.tensor import LazyTensor, QuantizedTensor
from jaxmodels.inputs.text.gguf_tokenizer import tokenizer_files
from jaxmodels.inputs.text.gguf_tokenizer_writer import tokenizer_metadata
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.models.common.family import Tensors
from jaxmodels.models.common.gguf import SUPPRESSED_IDS
from jaxmodels.models.tables.links import WeightTable
from jaxmodels.progress import log, progress, without_notices
from jaxmodels.settings import Settings

TEXT_FILE = "model.gguf"
TOWERS_FILE = "mmproj.gguf"
_SAMPLE_TEXT = "The river rises in 1987, and it isn't far.\nA café has one table."


def save_gguf(
    checkpoint: Checkpoint,
    sources: Mapping[str, VariableSource],
    out: Path,
    dtype: np.dtype | None,
    block_type: str | None = None,
    importance: Mapping[str, np.ndarray] | None = None,
) -> Tensors:
    """Writes the model into the folder `out`. One that has only a decoder, or only towers, may go into one file.

    `importance` says for each weight how much its inputs matter, which guides the rounding to four bits.
    """
    gguf_format = checkpoint.family.gguf
    config = checkpoint.full_config
    assert gguf_format
    links = [link for link in gguf_format.table(config) if link.variable in sources]
    decoder_links = [link for link in links if link.part == "decoder"]
    tower_links = [link for link in links if link.part != "decoder"]
    one_file = is_one_file(out)
    require_room(checkpoint, out)
    # A merged weight is rounded once, to its final type, and not first to the dtype of its base.
    read_dtype = FLOAT32 if dtype or block_type else None
    files: dict[str, tuple[dict[str, Any], Tensors]] = {}
    with progress("Writing", None, "B") as bar, atomic_write(out) as scratch:
        if decoder_links:
            metadata, tensors = gguf_format.write_text(
                config, stored_tensors(decoder_links, sources, read_dtype, bar.update)
            )
            tokenizer = tokenizer_metadata(
                checkpoint.tokenizer, checkpoint.decoder_config.vocab_size, checkpoint.stop_ids
            )
            _require_same_tokens(checkpoint, tokenizer)
            metadata = _prefixed(architecture_of(checkpoint), metadata) | tokenizer
            if suppressed := checkpoint.sidecars.generation_settings().list_of("suppress_tokens", int, []):
                metadata[SUPPRESSED_IDS] = list(suppressed)
            files[TEXT_FILE] = metadata, _typed(tensors, gguf_format.float32_names, dtype)
        if tower_links and gguf_format.write_towers:
            metadata, tensors = gguf_format.write_towers(
                config, stored_tensors(tower_links, sources, FLOAT32, bar.update)
            )
            metadata = _prefixed(gguf.TOWERS_ARCHITECTURE, metadata) | {gguf.TYPE: "mmproj"}
            files[TOWERS_FILE] = metadata, _typed(tensors, gguf_format.float32_names, dtype or np.dtype(np.float16))
        if not one_file:
            write_sidecars(checkpoint, scratch)
        for name, (metadata, tensors) in files.items():
            types = block_types(tensors, gguf_format.float32_names, block_type) if name == TEXT_FILE else {}
            choosers = _level_choosers(checkpoint, decoder_links, sources, types, importance or {}) if types else {}
            gguf.write_file(scratch if one_file else scratch / name, metadata, tensors, types, choosers)
            _warn_of_second_rounding(checkpoint, choosers)
    return {name: tensor for _, tensors in files.values() for name, tensor in tensors.items()}


def is_one_file(out: Path) -> bool:
    return out.suffix.lower() == ".gguf"


def require_room(checkpoint: Checkpoint, out: Path) -> None:
    if is_one_file(out) and "decoder" in checkpoint.parts and len(checkpoint.parts) > 1:
        raise InputError(f"{checkpoint.name} has towers, which GGUF keeps in a second file. Give --out a folder.")


def architecture_of(checkpoint: Checkpoint) -> str:
    gguf_format = checkpoint.family.gguf
    assert gguf_format
    if checkpoint.decoder_config.experts and gguf_format.experts_architecture:
        return gguf_format.experts_architecture
    return gguf_format.architecture


def in_file_layout(checkpoint: Checkpoint, tensors: Tensors) -> Tensors:
    """Rearranges stand-ins for the decoder's tensors as the family does its weights, without repeating its warnings."""
    assert checkpoint.family.gguf
    with without_notices():
        _, rearranged = checkpoint.family.gguf.write_text(checkpoint.full_config, tensors)
    return rearranged


def _level_choosers(
    checkpoint: Checkpoint,
    links: WeightTable,
    sources: Mapping[str, VariableSource],
    types: Mapping[str, str],
    importance: Mapping[str, np.ndarray],
) -> dict[str, LevelChooser]:
    if checkpoint.ship:  # It was trained and validated under plain rounding.
        return {}

    def laid_out(known: Mapping[str, VariableSource]) -> Tensors:
        if not known:
            return {}
        tensors = stored_tensors(links, spread_over(known, sources), FLOAT32, lambda size: None)
        return in_file_layout(checkpoint, tensors)

    importances = laid_out({name: ArraySource(values) for name, values in importance.items()})
    scales, offsets = map(laid_out, packed_ranges(checkpoint))
    return {
        name: LevelChooser(block_type, importances.get(name), scales.get(name), offsets.get(name))
        for name, block_type in types.items()
    }


def _warn_of_second_rounding(checkpoint: Checkpoint, choosers: Mapping[str, LevelChooser]) -> None:
    has_packed_tensors = any(isinstance(tensor, QuantizedTensor) for tensor in checkpoint.tensors.values())
    rounded = [name for name, chooser in choosers.items() if chooser.has_new_levels and chooser.block_type != "Q8_0"]
    if rounded and (checkpoint.quantized_type or has_packed_tensors):
        log.warning(
            "The weights of %s are quantised already, and %s rounds them again in %s. q8_0 or f16 loses the least.",
            checkpoint.name,
            choosers[rounded[0]].block_type.lower(),
            first_few(rounded),
        )


def _require_same_tokens(checkpoint: Checkpoint, metadata: dict[str, Any]) -> None:
    """Reads the tokenizer back by llama.cpp's rules, since GGUF cannot describe every kind."""
    folder = cached_folder(tokenizer_files(Settings(metadata, "the new GGUF file"), {}, Settings()))
    file = next(folder / name for name in TOKENIZER_FILES if (folder / name).is_file())
    written = Tokenizer(file, starts_with_bos=False)
    if written.encode(_SAMPLE_TEXT, start=False) != checkpoint.tokenizer.encode(_SAMPLE_TEXT, start=False):
        raise InputError(
            f"GGUF cannot describe {checkpoint.tokenizer.file}, so the file would give other tokens than the model "
            "knows. Use --to safetensors."
        )


def _prefixed(architecture: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {gguf.ARCHITECTURE: architecture} | {f"{architecture}.{key}": value for key, value in metadata.items()}


def _typed(tensors: Tensors, float32_names: str, dtype: np.dtype | None) -> Tensors:
    typed = {}
    for name, tensor in tensors.items():
        if len(tensor.shape) == 1 or re.search(float32_names, name):
            typed[name] = _cast(name, tensor, FLOAT32)
        else:
            typed[name] = _cast(name, tensor, dtype or tensor.dtype)
    return typed


def _cast(name: str, tensor: LazyTensor, dtype: np.dtype) -> LazyTensor:
    def read_rows(start: int, stop: int) -> np.ndarray:
        try:
            with np.errstate(over="raise"):
                return tensor.read_rows(start, stop).astype(FLOAT32).astype(dtype)
        except FloatingPointError as error:
            raise InputError(f"{name} has values too large for {dtype}. Give --dtype bfloat16.") from error

    return tensor if dtype == tensor.dtype else LazyTensor(tensor.shape, dtype, tensor.file, read_rows)
