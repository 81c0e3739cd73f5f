"""Exports a model for transformers or llama.cpp, with its adapters merged."""

from pathlib import Path

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32, VariableSource
from jaxmodels.checkpoint.sidecars import FORMAT_FILE
from jaxmodels.checkpoint.write.convert import sources_to_write
from jaxmodels.checkpoint.write.gguf import save_gguf
from jaxmodels.checkpoint.write.merge import Narrowed, changed_in_bfloat16, merged_variables
from jaxmodels.checkpoint.write.save import require_new_folder, save, table_for
from jaxmodels.errors import InputError
from jaxmodels.formats import gguf, safetensors
from jaxmodels.formats.tensor import BFLOAT16, QuantizedTensor
from jaxmodels.layers.specs import Quant
from jaxmodels.progress import log
from jaxmodels.settings import Settings


def known_to_transformers(checkpoint: Checkpoint) -> set[str]:
    return {link.variable for link in table_for(checkpoint, "safetensors")}


def export_merged(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None, quant: Quant | None) -> int:
    written = save_merged(checkpoint, out, dtype, quant)
    warn_of_limits(checkpoint)
    return written


def export_gguf(
    checkpoint: Checkpoint, out: Path, dtype: np.dtype | None, gguf_type: str | None, quant: Quant | None
) -> int:
    """`gguf_type` is one of `EXPORT_TYPES`, in any letter case."""
    require_new_folder(out)
    if gguf_type and (gguf_type := gguf_type.upper()) not in gguf.EXPORT_TYPES:
        raise InputError(f"The GGUF type is {gguf_type}. Give one of {', '.join(gguf.EXPORT_TYPES)}.")
    if gguf_type and dtype is not None:
        raise InputError("--type and --dtype both say how to write the weights. Give one of the two.")
    table = table_for(checkpoint, "gguf")
    dtype = np.dtype(np.float16) if gguf_type == "F16" else dtype
    block_type = gguf_type if gguf_type in gguf.BLOCK_TYPES else None
    is_rounded = checkpoint.quantized_type or any(
        isinstance(each, QuantizedTensor) for each in checkpoint.tensors.values()
    )
    if block_type and block_type != "Q8_0" and is_rounded:
        log.warning(
            "The weights of %s are quantised already, and %s rounds them again. q8_0 or f16 loses the least.",
            *(checkpoint.name, block_type.lower()),
        )
    sources = merged_variables(checkpoint, quant)
    if not block_type:  # Blocks have steps of their own, on which the base's values do not lie.
        sources, dtype = _as_written(checkpoint, sources, dtype)
    return len(save_gguf(checkpoint, sources_to_write(checkpoint, sources, "gguf", table), out, dtype, block_type))


def _as_written(
    checkpoint: Checkpoint, sources: dict[str, VariableSource], dtype: np.dtype | None
) -> tuple[dict[str, VariableSource], np.dtype | None]:
    """Unless float32 is asked for, small changes are rounded here, since any loader would round them away."""
    changed = changed_in_bfloat16(checkpoint, sources)
    if changed and dtype != FLOAT32:
        return sources | {name: Narrowed(sources[name], BFLOAT16) for name in changed}, dtype
    return sources, dtype or (FLOAT32 if checkpoint.run or checkpoint.adapter else None)


def save_merged(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None, quant: Quant | None = None) -> int:
    sources, dtype = _as_written(checkpoint, merged_variables(checkpoint, quant), dtype)
    if sources.keys() - known_to_transformers(checkpoint):
        log.warning("transformers will ignore this model's clip ranges. They are written, and jaxmodels reads them.")
    is_fine = dtype == FLOAT32 and bool(changed_in_bfloat16(checkpoint, sources))
    marks = {FORMAT_FILE: {"format_version": 1, "finely_tuned": True}} if is_fine else {}
    return len(save(checkpoint, sources | checkpoint.unused_variables(), "safetensors", out, dtype, marks))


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
    files = {Path(tensor.file).name for tensor in checkpoint.stored.tensors.values()}
    index = folder / safetensors.INDEX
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
