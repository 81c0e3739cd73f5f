"""The public `evaluate`, `export` and `quantize`, which do what the commands of those names do."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from jax.typing import DTypeLike

from jaxmodels.api.model import Model, load
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.sources.locate import PathLike
from jaxmodels.data.sources.opening import Data
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.evaluation.selection import Selection, samples_of, summary_of
from jaxmodels.exporting import GAP_TOKENS
from jaxmodels.exporting import export as exporting
from jaxmodels.files import local_path
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.parallel.gpus import prepare_for_gpus
from jaxmodels.quantization.quantize import quantize_on


def evaluate(model: Model | PathLike, task: str | None = None, *, data: Data = None, **options: Any) -> dict[str, Any]:
    """Scores a loaded model or a checkpoint. The keywords are the flags of `jaxmodels eval`, such as `limit`.

    `metric` also takes a function, or a list of them.
    Returns the command's JSON, with each sample's result added under `samples`.
    """
    selection = Selection(task, data, **options)
    loaded = model if isinstance(model, Model) else load(model)
    runner = loaded._runner
    results = selection.scoring(runner.checkpoint).run(runner)
    return summary_of(results) | {"samples": samples_of(results)}


class ExportPath(type(Path())):  # type: ignore[misc]  # Before Python 3.12, `Path` itself takes no subclass.
    """The folder or file that `export` has written."""

    gap: dict[str, Any] | None = None
    """For a lossy export, what the command's JSON has under this name."""


def export(
    checkpoint: PathLike,
    *,
    to: Literal["safetensors", "peft", "gguf", "gguf-lora"],
    out: PathLike,
    type: str | None = None,
    dtype: DTypeLike | None = None,
    quant: Literal["clamp"] | None = None,
    config: PathLike | None = None,
    tokenizer: PathLike | None = None,
    adapter: PathLike | None = None,
    data: Data = None,
    gap_tokens: int = GAP_TOKENS,
    **options: Any,
) -> ExportPath:
    """Writes a run, or what `Model.save` wrote: merged for transformers, as GGUF of a `type`, or as an adapter.

    Returns `out` as a path, whose `gap` says how far a lossy export is from the model that it came from.
    """
    prepare_for_gpus()
    path = local_path(out)
    result = exporting.export(
        lambda: open_checkpoint(checkpoint, config, tokenizer, adapter),
        to,
        path,
        dtype=None if dtype is None else compute_dtype(dtype),
        gguf_type=type,
        quant=quant,
        data=data,
        options=DataOptions.of(**options),
        gap_tokens=gap_tokens,
    )
    written = ExportPath(path)
    written.gap = dataclasses.asdict(result.gap) if result.gap else None
    return written


def quantize(
    checkpoint: PathLike,
    *,
    data: Data,
    out: PathLike,
    bits: int = 8,
    limit: int | None = None,
    dtype: DTypeLike = "bfloat16",
    config: PathLike | None = None,
    tokenizer: PathLike | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Writes an int8 or 4-bit checkpoint, calibrated on the data, and returns what that costs each layer."""
    prepare_for_gpus()
    data_options = DataOptions.of(**options)
    report = quantize_on(
        lambda: open_checkpoint(checkpoint, config, tokenizer),
        data,
        data_options,
        limit,
        local_path(out),
        compute_dtype(dtype),
        bits,
    )
    return [dataclasses.asdict(layer) for layer in report]
