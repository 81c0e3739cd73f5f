"""Writes the same model in another format."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import StoredVariable, VariableSource
from jaxmodels.checkpoint.write.gguf import save_gguf
from jaxmodels.checkpoint.write.save import save, sources_to_write, table_for
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats.mlx import Quantization
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.progress import log


def convert(
    checkpoint: Checkpoint, to: str, out: Path, dtype: np.dtype | None = None, quantization: Quantization | None = None
) -> dict[str, LazyTensor]:
    """Keeps each tensor's dtype unless `dtype` is given, and keeps unused tensors if the target has their names."""
    table = table_for(checkpoint, to)
    if checkpoint.quantized_type and to != "orbax":
        raise InputError(
            f"{checkpoint.name} is {checkpoint.quantized_type}, which only Orbax holds. "
            "Convert the model that it came from."
        )
    checkpoint.refuse_if_shipped("`convert` would leave that rounding out", "Use `jaxmodels export`.")
    if checkpoint.has_adapters:
        raise InputError(f"{checkpoint.name} has LoRA adapters. Use `jaxmodels export`, which can merge them.")
    checkpoint.warn_of_user_heads("the converted model")
    sources = sources_to_write(checkpoint, checkpoint.variables(checkpoint.parts), to, table)
    if to == "gguf":
        tensors = save_gguf(checkpoint, sources, out, dtype, None)
    else:
        tensors = save(checkpoint, sources, to, out, dtype, quantization=quantization)
    _warn_of_dropped_tensors(checkpoint, sources, tensors.keys() - {link.name for link in table}, to)
    return tensors


def _warn_of_dropped_tensors(
    checkpoint: Checkpoint, sources: Mapping[str, VariableSource], copied: Collection[str], to: str
) -> None:
    """`copied` names the tensors that were written as they are, with no link."""
    kept = set(copied) | {link.name for link in checkpoint.present if not link.unused}
    for source in sources.values():
        if isinstance(source, StoredVariable):
            kept.update(link.name for link in source.links)
    if dropped := sorted(checkpoint.tensors.keys() - kept):
        log.warning("Left out, since nothing reads them and %s has no place for them: %s.", to, first_few(dropped))
