"""Writes a model as llama.cpp keeps it: the decoder and tokenizer in one file, and the towers in an `mmproj`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels.checkpoint.gguf_types import block_types
from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32, VariableSource
from jaxmodels.checkpoint.sidecars import TOKENIZER_FILES, cached_folder
from jaxmodels.checkpoint.write.save import stored_tensors
from jaxmodels.checkpoint.write.sidecars import write_sidecars
from jaxmodels.errors import InputError
from jaxmodels.files import atomic_write
from jaxmodels.formats import gguf
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.inputs.text.gguf_tokenizer import tokenizer_files
from jaxmodels.inputs.text.gguf_tokenizer_writer import tokenizer_metadata
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.models.common.family import Tensors
from jaxmodels.models.common.gguf import SUPPRESSED_IDS
from jaxmodels.progress import progress
from jaxmodels.settings import Settings

_SAMPLE_TEXT = "The river rises in 1987, and it isn't far.\nA café has one table."


def save_gguf(
    checkpoint: Checkpoint,
    sources: Mapping[str, VariableSource],
    out: Path,
    dtype: np.dtype | None,
    block_type: str | None = None,
) -> Tensors:
    """Writes the model into the folder `out`. One that has only a decoder, or only towers, may go into one file."""
    gguf_format = checkpoint.family.gguf
    config = checkpoint.full_config
    assert gguf_format
    links = [link for link in gguf_format.table(config) if link.variable in sources]
    decoder_links = [link for link in links if link.part == "decoder"]
    tower_links = [link for link in links if link.part != "decoder"]
    one_file = out.suffix.lower() == ".gguf"
    if one_file and decoder_links and tower_links:
        raise InputError(f"{checkpoint.name} has towers, which GGUF keeps in a second file. Give --out a folder.")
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
            architecture = gguf_format.architecture
            if checkpoint.decoder_config.experts and gguf_format.experts_architecture:
                architecture = gguf_format.experts_architecture
            metadata = _prefixed(architecture, metadata) | tokenizer
            if suppressed := checkpoint.sidecars.generation_settings().list_of("suppress_tokens", int, []):
                metadata[SUPPRESSED_IDS] = list(suppressed)
            files["model.gguf"] = metadata, _typed(tensors, gguf_format.float32_names, dtype)
        if tower_links and gguf_format.write_towers:
            metadata, tensors = gguf_format.write_towers(
                config, stored_tensors(tower_links, sources, FLOAT32, bar.update)
            )
            metadata = _prefixed(gguf.TOWERS_ARCHITECTURE, metadata) | {"general.type": "mmproj"}
            files["mmproj.gguf"] = metadata, _typed(tensors, gguf_format.float32_names, dtype or np.dtype(np.float16))
        if not one_file:
            write_sidecars(checkpoint, scratch)
        for name, (metadata, tensors) in files.items():
            types = block_types(tensors, gguf_format.float32_names, block_type) if name == "model.gguf" else {}
            gguf.write_file(scratch if one_file else scratch / name, metadata, tensors, types)
    return {name: tensor for _, tensors in files.values() for name, tensor in tensors.items()}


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
