"""Writes the same model in another format."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import ArraySource, StoredVariable, VariableSource
from jaxmodels.checkpoint.write.gguf import save_gguf
from jaxmodels.checkpoint.write.save import save, table_for
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats.mlx import Quantization
from jaxmodels.formats.tensor import BFLOAT16, LazyTensor
from jaxmodels.models.tables.links import WeightTable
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
    if checkpoint.has_adapters:
        raise InputError(f"{checkpoint.name} has LoRA adapters. Use `jaxmodels export`, which can merge them.")
    sources = sources_to_write(checkpoint, checkpoint.variables(checkpoint.parts), to, table)
    if to == "gguf":
        tensors = save_gguf(checkpoint, sources, out, dtype, None)
    else:
        tensors = save(checkpoint, sources, to, out, dtype, quantization=quantization)
    kept = {link.name for source in sources.values() if isinstance(source, StoredVariable) for link in source.links}
    kept |= tensors.keys() - {link.name for link in table}
    if left := sorted(checkpoint.tensors.keys() - kept - {link.name for link in checkpoint.present if not link.unused}):
        log.warning("Left out, since nothing reads them and %s has no place for them: %s.", to, first_few(left))
    return tensors


def sources_to_write(
    checkpoint: Checkpoint, live: Mapping[str, VariableSource], to: str, table: WeightTable
) -> dict[str, VariableSource]:
    """Returns the live variables and the unused ones, as far as the format's table has a place for them."""
    named = {link.variable for link in table}
    if to in ("gguf", "mlx") and live.keys() - named:
        log.warning("%s has no place for this model's clip ranges, so they are left out.", to.upper())
        live = {name: source for name, source in live.items() if name in named}
    carried = {name: source for name, source in checkpoint.unused_variables().items() if name in named}
    return {**live, **carried, **(_unread_zeros(checkpoint, table, carried) if to == "gguf" else {})}


def _unread_zeros(checkpoint: Checkpoint, table: WeightTable, carried: Collection[str]) -> dict[str, VariableSource]:
    """Returns zero weights for layers that share keys and values. llama.cpp wants them; transformers omits them."""
    unread = (link for link in table if link.unused and ".attn." in link.variable)
    absent = [link for link in unread if link.variable not in carried and link.part in checkpoint.parts]
    return {link.variable: ArraySource(np.zeros(link.shape, BFLOAT16)) for link in absent}
