"""The weights of an export: a model with its adapters merged, or the adapters alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32, VariableSource
from jaxmodels.checkpoint.sidecars import FORMAT_FILE
from jaxmodels.checkpoint.write.compatibility import known_to_transformers, warn_of_limits
from jaxmodels.checkpoint.write.gguf import require_room, save_gguf
from jaxmodels.checkpoint.write.gguf_adapter import export_gguf_adapter
from jaxmodels.checkpoint.write.levels import FITTED_TYPES
from jaxmodels.checkpoint.write.merge import Narrowed, changed_in_bfloat16, merged_variables
from jaxmodels.checkpoint.write.peft import export_peft
from jaxmodels.checkpoint.write.save import require_new_folder, save, sources_to_write, table_for
from jaxmodels.errors import InputError
from jaxmodels.formats import gguf
from jaxmodels.formats.tensor import BFLOAT16
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES
from jaxmodels.layers.specs import Quant
from jaxmodels.progress import log

Weigher = Callable[[Checkpoint], Mapping[str, np.ndarray]]
"""Runs the model on some data, and returns the importance of each weight's inputs."""


class Exported(NamedTuple):
    model: Checkpoint
    tensors: int
    is_lossy: bool
    """Whether the files may compute something else than the model does."""
    gguf_type: str | None = None


def export_as(
    opener: Callable[[], Checkpoint],
    to: str,
    out: Path,
    dtype: np.dtype | None,
    gguf_type: str | None,
    quant: Quant | None = None,
    weigher: Weigher | None = None,
) -> Exported:
    """Refuses a misplaced option before opening, which may download. Only a type that needs the `weigher` calls it."""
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
    model.warn_of_user_heads("the export")
    if model.steps and model.steps["step"] < model.steps["steps"]:
        log.warning("These are the weights of step %s of %s.", model.step_in_words, model.name)
    if to == "gguf":
        return _export_gguf(model, out, dtype, gguf_type, quant, weigher)
    if to == "safetensors":
        exported = save_merged(model, out, dtype, quant)
        warn_of_limits(model)
        return exported
    if dtype is not None and dtype != FLOAT32:
        log.warning("An adapter is small, and is written in float32 whatever --dtype says.")
    if to == "peft":
        return Exported(model, export_peft(model, out, quant), _was_trained_on_rounded_base(model))
    return Exported(model, export_gguf_adapter(model, out, quant), is_lossy=False)


def save_merged(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None, quant: Quant | None = None) -> Exported:
    sources, dtype = _as_written(checkpoint, merged_variables(checkpoint, quant), dtype)
    if sources.keys() - known_to_transformers(checkpoint):
        log.warning("transformers will ignore this model's clip ranges. They are written, and jaxmodels reads them.")
    is_finely_tuned = dtype == FLOAT32 and bool(changed_in_bfloat16(checkpoint, sources))
    marks = {FORMAT_FILE: {"format_version": 1, "finely_tuned": True}} if is_finely_tuned else {}
    tensors = save(checkpoint, sources | checkpoint.unused_variables(), "safetensors", out, dtype, marks)
    return Exported(checkpoint, len(tensors), _is_lossy(checkpoint, sources, dtype, quant))


def _export_gguf(
    checkpoint: Checkpoint,
    out: Path,
    dtype: np.dtype | None,
    gguf_type: str | None,
    quant: Quant | None,
    weigher: Weigher | None,
) -> Exported:
    """`gguf_type` is one of `EXPORT_TYPES`, in any letter case."""
    require_new_folder(out)
    if not gguf_type and dtype is None:
        gguf_type = checkpoint.ship
    gguf_type = gguf_type.upper() if gguf_type else None
    if gguf_type and gguf_type not in gguf.EXPORT_TYPES:
        raise InputError(
            f"The GGUF type is {gguf_type}. Give one of {', '.join(gguf.EXPORT_TYPES)}, or for any other export F16 "
            "and run llama-quantize."
        )
    if gguf_type and dtype is not None:
        raise InputError("--type and --dtype both say how to write the weights. Give one of the two.")
    table = table_for(checkpoint, "gguf")
    require_room(checkpoint, out)
    dtype = np.dtype(np.float16) if gguf_type == "F16" else dtype
    block_type = gguf_type if gguf_type in gguf.BLOCK_TYPES else None
    if checkpoint.ship and block_type not in (None, "Q8_0", checkpoint.ship.upper()):
        log.warning(
            "The weights of %s are trained for %s, and this type rounds them again. Leave out --type.",
            checkpoint.name,
            checkpoint.ship,
        )
    sources = merged_variables(checkpoint, quant, block_type)
    if not block_type:  # A block's levels are not bfloat16 values, so rounding to those first gains nothing.
        sources, dtype = _as_written(checkpoint, sources, dtype)
    is_lossy = bool(gguf_type) or _is_lossy(checkpoint, sources, dtype, quant)
    sources = sources_to_write(checkpoint, sources, "gguf", table)
    importance = weigher(checkpoint) if weigher and block_type in FITTED_TYPES and not checkpoint.ship else None
    tensors = save_gguf(checkpoint, sources, out, dtype, block_type, importance)
    return Exported(checkpoint, len(tensors), is_lossy, gguf_type)


def _was_trained_on_rounded_base(checkpoint: Checkpoint) -> bool:
    return checkpoint.choose_quant(None) in QUANTIZED_TYPES and not checkpoint.quantized_type


def _is_lossy(
    checkpoint: Checkpoint, sources: Mapping[str, VariableSource], dtype: np.dtype | None, quant: Quant | None
) -> bool:
    """Tells whether writing these floats in `dtype`, or else each in its own, changes the model."""
    if quant and _was_trained_on_rounded_base(checkpoint):
        return True
    if any(isinstance(source, Narrowed) for source in sources.values()):
        return True
    if dtype == FLOAT32:
        return False
    if checkpoint.quantized_type or checkpoint.has_adapters:
        return True
    return dtype is not None and any(source.dtype != dtype for source in sources.values() if len(source.shape) > 1)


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
