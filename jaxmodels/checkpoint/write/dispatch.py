"""Chooses the writer for `export`, which is both a command and a function."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.write.export import export_gguf, export_merged
from jaxmodels.checkpoint.write.peft import export_peft
from jaxmodels.errors import InputError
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
    model = opener()
    if model.steps and model.steps["step"] < model.steps["steps"]:
        log.warning("These are the weights of step %s of %s.", model.step_in_words, model.name)
    if to == "gguf":
        return Exported(model, export_gguf(model, out, dtype, gguf_type, quant))
    return Exported(model, (export_peft if to == "peft" else export_merged)(model, out, dtype, quant))
