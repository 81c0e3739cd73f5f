"""`export`, the command and the function: a model with its adapters merged, or the adapters alone for PEFT."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32, VariableSource
from jaxmodels.checkpoint.sidecars import FORMAT_FILE
from jaxmodels.checkpoint.write.compatibility import known_to_transformers, warn_of_limits
from jaxmodels.checkpoint.write.gguf import save_gguf
from jaxmodels.checkpoint.write.merge import Narrowed, changed_in_bfloat16, merged_variables
from jaxmodels.checkpoint.write.peft import export_peft
from jaxmodels.checkpoint.write.save import require_new_folder, save, sources_to_write, table_for
from jaxmodels.errors import InputError
from jaxmodels.formats import gguf
from jaxmodels.formats.tensor import BFLOAT16, QuantizedTensor
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES
from jaxmodels.layers.specs import Quant
from jaxmodels.progress import log


class Exported(NamedTuple):
    model: Checkpoint
    tensors: int


def export_as(
    opener: Callable[[], Checkpoint],
    to: str,
    out: Path,
    dtype: np.dtype | None,
    gguf_type: str | None,
    quant: Quant | None = None,
) -> Exported:
    """Refuses a misplaced option before opening, which may download."""
    if quant in QUANTIZED_TYPES:
        raise InputError(
            f"transformers cannot load {quant} weights of this kind. Use `jaxmodels quantize` for those, "
            "or --to gguf with a --type."
        )
    if gguf_type and to != "gguf":
        raise InputError(
            '--type goes with --to gguf (`type` goes with to="gguf" in Python). Give that, or leave it out.'
        )
    model = replace(opener(), thinking_in_template=True)
    if model.steps and model.steps["step"] < model.steps["steps"]:
        log.warning("These are the weights of step %s of %s.", model.step_in_words, model.name)
    if to == "gguf":
        tensor_count = _export_gguf(model, out, dtype, gguf_type, quant)
    elif to == "peft":
        tensor_count = export_peft(model, out, dtype, quant)
    else:
        tensor_count = save_merged(model, out, dtype, quant)
        warn_of_limits(model)
    return Exported(model, tensor_count)


def save_merged(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None, quant: Quant | None = None) -> int:
    sources, dtype = _as_written(checkpoint, merged_variables(checkpoint, quant), dtype)
    if sources.keys() - known_to_transformers(checkpoint):
        log.warning("transformers will ignore this model's clip ranges. They are written, and jaxmodels reads them.")
    is_finely_tuned = dtype == FLOAT32 and bool(changed_in_bfloat16(checkpoint, sources))
    marks = {FORMAT_FILE: {"format_version": 1, "finely_tuned": True}} if is_finely_tuned else {}
    return len(save(checkpoint, sources | checkpoint.unused_variables(), "safetensors", out, dtype, marks))


def _export_gguf(
    checkpoint: Checkpoint, out: Path, dtype: np.dtype | None, gguf_type: str | None, quant: Quant | None
) -> int:
    """`gguf_type` is one of `EXPORT_TYPES`, in any letter case."""
    require_new_folder(out)
    if not gguf_type and dtype is None:
        gguf_type = checkpoint.ship
    gguf_type = gguf_type.upper() if gguf_type else None
    if gguf_type and gguf_type not in gguf.EXPORT_TYPES:
        raise InputError(f"The GGUF type is {gguf_type}. Give one of {', '.join(gguf.EXPORT_TYPES)}.")
    if gguf_type and dtype is not None:
        raise InputError("--type and --dtype both say how to write the weights. Give one of the two.")
    table = table_for(checkpoint, "gguf")
    dtype = np.dtype(np.float16) if gguf_type == "F16" else dtype
    block_type = gguf_type if gguf_type in gguf.BLOCK_TYPES else None
    is_rounded = checkpoint.quantized_type or any(
        isinstance(tensor, QuantizedTensor) for tensor in checkpoint.tensors.values()
    )
    if checkpoint.ship:
        is_rounded = block_type != checkpoint.ship.upper()
    if block_type and block_type != "Q8_0" and is_rounded:
        log.warning(
            "The weights of %s are quantised already, and %s rounds them again. q8_0 or f16 loses the least.",
            checkpoint.name,
            block_type.lower(),
        )
    sources = merged_variables(checkpoint, quant, block_type)
    if not block_type:  # A block's levels are not bfloat16 values, so rounding to those first gains nothing.
        sources, dtype = _as_written(checkpoint, sources, dtype)
    sources = sources_to_write(checkpoint, sources, "gguf", table)
    return len(save_gguf(checkpoint, sources, out, dtype, block_type))


def _as_written(
    checkpoint: Checkpoint, sources: dict[str, VariableSource], dtype: np.dtype | None
) -> tuple[dict[str, VariableSource], np.dtype | None]:
    """Unless float32 is asked for, small changes are rounded here, since any loader would round them away."""
    changed = changed_in_bfloat16(checkpoint, sources)
    if changed and dtype != FLOAT32:
        return sources | {name: Narrowed(sources[name], BFLOAT16) for name in changed}, dtype
    if dtype is None and (checkpoint.run or checkpoint.adapter):
        return sources, FLOAT32
    return sources, dtype
