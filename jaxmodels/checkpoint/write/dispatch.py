"""Chooses the writer for `export`, which is both a command and a function."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.write.export import export_gguf, export_merged
from jaxmodels.checkpoint.write.peft import export_peft
from jaxmodels.errors import InputError


def export_as(
    opener: Callable[[], Checkpoint], to: str, out: Path, dtype: np.dtype | None, gguf_type: str | None
) -> int:
    """Returns the count of tensors written. It refuses a misplaced type before opening, which may download."""
    if to == "gguf":
        return export_gguf(opener(), out, dtype, gguf_type)
    if gguf_type:
        raise InputError(
            '--type goes with --to gguf (`type` goes with to="gguf" in Python). Give that, or leave it out.'
        )
    return (export_peft if to == "peft" else export_merged)(opener(), out, dtype)
