"""Exports a model for transformers or llama.cpp, with its adapters merged."""

from pathlib import Path

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32
from jaxmodels.checkpoint.write.convert import sources_to_write
from jaxmodels.checkpoint.write.gguf import save_gguf
from jaxmodels.checkpoint.write.merge import merged_variables
from jaxmodels.checkpoint.write.save import require_new_folder, save, table_for
from jaxmodels.errors import InputError
from jaxmodels.formats import gguf, safetensors
from jaxmodels.formats.tensor import QuantizedTensor
from jaxmodels.progress import log
from jaxmodels.settings import Settings


def known_to_transformers(checkpoint: Checkpoint) -> set[str]:
    return {link.variable for link in table_for(checkpoint, "safetensors")}


def export_merged(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None) -> int:
    written = save_merged(checkpoint, out, dtype)
    warn_of_limits(checkpoint)
    return written


def export_gguf(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None, gguf_type: str | None) -> int:
    """`gguf_type` is one of `EXPORT_TYPES`, in any letter case."""
    require_new_folder(out)
    if gguf_type and (gguf_type := gguf_type.upper()) not in gguf.EXPORT_TYPES:
        raise InputError(f"The GGUF type is {gguf_type}. Give one of {', '.join(gguf.EXPORT_TYPES)}.")
    if gguf_type and dtype is not None:
        raise InputError("--type and --dtype both say how to write the weights. Give one of the two.")
    table = table_for(checkpoint, "gguf")
    if out.suffix.lower() == ".gguf" and len(checkpoint.parts) > 1:
        raise InputError(f"{checkpoint.name} has towers, which GGUF keeps in a second file. Give --out a folder.")
    dtype = np.dtype(np.float16) if gguf_type == "F16" else dtype or _default_dtype(checkpoint)
    block_type = gguf_type if gguf_type in gguf.BLOCK_TYPES else None
    is_rounded = checkpoint.quantized_type or any(
        isinstance(each, QuantizedTensor) for each in checkpoint.tensors.values()
    )
    if block_type and block_type != "Q8_0" and is_rounded:
        log.warning(
            "The weights of %s are quantised already, and %s rounds them again. q8_0 or f16 loses the least.",
            *(checkpoint.name, block_type.lower()),
        )
    sources = sources_to_write(checkpoint, merged_variables(checkpoint), "gguf", table)
    return len(save_gguf(checkpoint, sources, out, None if block_type else dtype, block_type))


def _default_dtype(checkpoint: Checkpoint) -> np.dtype | None:
    """A run or an adapter is written in float32, since bfloat16 would round away much of a small change."""
    return FLOAT32 if checkpoint.run or checkpoint.adapter else None


def save_merged(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None) -> int:
    dtype = dtype or _default_dtype(checkpoint)
    sources = merged_variables(checkpoint)
    if sources.keys() - known_to_transformers(checkpoint):
        log.warning("transformers will ignore this model's clip ranges. They are written, and jaxmodels reads them.")
    return len(save(checkpoint, sources | checkpoint.unused_variables(), "safetensors", out, dtype))


def warn_of_limits(checkpoint: Checkpoint) -> None:
    if limit := checkpoint.family.transformers_limit(checkpoint.processor(checkpoint.parts)):
        log.warning(limit)


def why_transformers_cannot_open(checkpoint: Checkpoint) -> str | None:
    """Says why transformers could not open the checkpoint where it lies, in words that follow its name."""
    folder = checkpoint.sidecars.folder
    if checkpoint.run:
        return "is a fine-tuning run"
    if checkpoint.adapter:
        return "has an adapter"
    if checkpoint.stored.format != "safetensors":
        return f"is in {checkpoint.stored.format} format"
    is_mlx = any(tensor.dtype == "uint32" for tensor in checkpoint.stored.tensors.values())
    if checkpoint.quantized_type or checkpoint.stored.is_expanded or is_mlx:
        return "is quantised"
    files, index = {Path(tensor.file).name for tensor in checkpoint.stored.tensors.values()}, folder / safetensors.INDEX
    if files != {"model.safetensors"} and not (index.is_file() and files <= {*safetensors.shard_names(index)}):
        return "has neither a model.safetensors nor an index"
    return None if _has_own_config(checkpoint) else "has no config.json that describes it"


def _has_own_config(checkpoint: Checkpoint) -> bool:
    file = checkpoint.sidecars.folder / "config.json"
    if checkpoint.settings.source == str(file):
        return True
    try:
        return checkpoint.family.read_config(Settings.read(file)) == checkpoint.full_config
    except InputError:
        return False
