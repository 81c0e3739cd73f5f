"""Writes an int8 or 4-bit checkpoint and a report, from a float checkpoint and some data."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import announce_weight_types, module_and_sources
from jaxmodels.checkpoint.read.variables import VariableSource
from jaxmodels.checkpoint.write.save import require_new_folder, save
from jaxmodels.data.checking import check_again, read_checked
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.data.sources.opening import Data, open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import DecodeSession
from jaxmodels.inference.towers import run_frames
from jaxmodels.inputs.media import TOWER_OF, Media
from jaxmodels.inputs.prompt import content_parts
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES, Int4Weight, Int8Weight, QuantizedWeight
from jaxmodels.layers.specs import Quant
from jaxmodels.layers.variables import named
from jaxmodels.progress import progress
from jaxmodels.quantization.calibrate import calibrate, range_sources
from jaxmodels.quantization.examples import CalibrationRow, prompt_of, read_example, windows_of
from jaxmodels.quantization.importance import by_weight, importance_from, importance_observer
from jaxmodels.quantization.observe import Observer

REPORT_FILE = "quantization.json"
_QUANT_OF_BITS: dict[int, Quant] = {4: "int4", 8: "int8"}


@dataclasses.dataclass(frozen=True)
class LayerReport:
    layer: str
    ranges: str
    """Either "kept", "calibrated", or "none" where activations stay in float."""
    clipped_input: float
    clipped_output: float
    error: float
    """The error of the quantised output, relative to the float output on the same input."""


class _Study(NamedTuple):
    ranges: dict[str, VariableSource]
    """The new clip ranges."""
    importance: dict[str, np.ndarray]
    """The importance of each 4-bit weight's inputs."""
    report: list[LayerReport]


def quantize_on(
    open_model: Callable[[], Checkpoint],
    data: Data,
    options: DataOptions,
    limit: int | None,
    out: Path,
    dtype: np.dtype,
    bits: int = 8,
) -> list[LayerReport]:
    """Opens the model only once the data has proved good, since that may download it."""
    if bits not in _QUANT_OF_BITS:
        raise InputError(f"bits is {bits!r}. Give 4 or 8.")
    require_new_folder(out)
    rows = open_rows(data, options)
    examples = read_checked(rows, read_example, limit)
    checkpoint = open_model()
    if checkpoint.quantized_type:
        raise InputError(
            f"{checkpoint.name} is {checkpoint.quantized_type} already. Give the float model that it came from."
        )
    if checkpoint.has_adapters:
        raise InputError(f"{checkpoint.name} has LoRA adapters. Merge them with `export --to safetensors` first.")
    checkpoint.warn_of_user_heads("the quantised model")
    runner = Runner(checkpoint, dtype, quant="clamp")
    check = prompt_of if "generate" in checkpoint.uses else _media
    examples = check_again(rows, [(row, turns) for row, turns in examples if turns], functools.partial(check, runner))
    quant = _QUANT_OF_BITS[bits]
    ranges, importance, report = _study(runner, examples, QUANTIZED_TYPES[quant])
    # The compiled callbacks refer to the weights, which would stay in memory while the new ones are written.
    for array in jax.tree.leaves(runner.module):
        array.delete()
    # Rounded from the file, and not from the loaded model, whose weights may have been rounded once already.
    module, sources = module_and_sources(checkpoint, checkpoint.parts, quant, importance=importance)
    announce_weight_types(checkpoint, module, quant, keep_quantized=False)
    layers = [dataclasses.asdict(layer) for layer in report]
    save(checkpoint, sources | ranges, "orbax", out, extra_files={REPORT_FILE: {"layers": layers}})
    return report


def _study(runner: Runner, examples: Sequence[CalibrationRow], wanted_type: type[QuantizedWeight]) -> _Study:
    """Runs the float model on the examples, to calibrate it and to measure what quantising costs."""
    media = (item for row, turns in _counted(examples, "Calibrating") for item in _media(runner, row, turns))
    calibrated = calibrate(runner.module, media)
    einsums = named(runner.module, Einsum)
    bounded = {path for path, einsum in einsums.items() if einsum.has_finite_ranges}
    if wanted_type is Int8Weight:
        for path in bounded:
            einsums[path].range_mode = "int8"
    weight_types = {path: einsum.usable_type(einsum.weight_name, wanted_type) for path, einsum in einsums.items()}
    importance = {}
    if int4_paths := [path for path, weight_type in weight_types.items() if weight_type is Int4Weight]:
        observer = importance_observer(runner.module, int4_paths)
        _run_on(examples, observer.module, runner, "Weighing the inputs")
        importance = importance_from(observer, runner.module)

    quantized_paths = [path for path, weight_type in weight_types.items() if weight_type]
    observer = Observer(runner.module, quantized_paths, functools.partial(_cost, wanted_type), np.add, importance)
    _run_on(examples, observer.module, runner, "Measuring")
    origin_of_ranges = dict.fromkeys(bounded, "kept") | dict.fromkeys(calibrated, "calibrated")
    report = []
    for path, layer, totals in observer.results():
        calls, clipped_input, clipped_output, squared_error, squared_output = totals
        name = path + "".join(f"[{index}]" for index in layer)
        error = (squared_error / max(squared_output, 1e-30)) ** 0.5
        ranges = origin_of_ranges.get(path, "none")
        report.append(LayerReport(name, ranges, clipped_input / calls, clipped_output / calls, error))
    return _Study(range_sources(runner.module, calibrated), by_weight(importance, runner.module), report)


def _run_on(examples: Sequence[CalibrationRow], module: Any, runner: Runner, label: str) -> None:
    uses = runner.checkpoint.uses
    for row, messages in _counted(examples, label):
        if "generate" not in uses:
            run_frames(module, _media(runner, row, messages), method="__call__" if "finetune" in uses else None)
            continue
        prompt = prompt_of(runner, row, messages)
        for window in windows_of(runner, prompt):
            DecodeSession(module, 1).score([window])


def _cost(wanted_type: type[QuantizedWeight], einsum: Einsum, x: Array, *importance: Array) -> tuple[Array, Array]:
    """Measures what quantising would change. It passes the float result on, so that each layer's error is its own."""
    name = einsum.weight_name
    floats = einsum.variable[...].astype(jnp.float32)
    plain = nnx.clone(einsum)
    rounded = nnx.clone(einsum)
    plain.range_mode = "clamp"
    weight_type = einsum.usable_type(name, wanted_type)
    assert weight_type
    rounded.set_quantized(name, weight_type.quantize(floats, einsum.input_axes()[name], *importance))
    sides = {"input": x, "output": plain.before_output_range(x)}
    clipped = [plain.range(side).fraction_outside(values) if plain.clipped else 0.0 for side, values in sides.items()]
    y = plain(x)
    exact = y.astype(jnp.float32)
    return y, jnp.stack([1.0, *clipped, jnp.sum(jnp.square(rounded(x) - exact)), jnp.sum(jnp.square(exact))])


def _counted(examples: Sequence[CalibrationRow], label: str) -> Iterator[CalibrationRow]:
    with progress(label, len(examples), "row") as bar:
        for example in examples:
            yield example
            bar.update()


def _media(runner: Runner, row: Row, messages: list[Turn]) -> list[Media]:
    parts = [part for message in messages for part in content_parts(message) if part["type"] in TOWER_OF]
    with row.blamed():
        return [runner.prepare_media(part["type"], part[part["type"]]) for part in parts]
