"""From a float checkpoint and some data to an int8 checkpoint and a report."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.api import Model
from jaxmodels.errors import InputError
from jaxmodels.inference.reader import Reader
from jaxmodels.inference.towers import run_frames
from jaxmodels.inputs.media import TOWER_OF, Media
from jaxmodels.inputs.prompt import Message, Prompt
from jaxmodels.inputs.rows import Row
from jaxmodels.layers.einsum import Einsum
from jaxmodels.layers.int8 import channel_scales, to_int8
from jaxmodels.progress import progress
from jaxmodels.quantization.calibrate import calibrate, range_sources
from jaxmodels.quantization.observe import Observer
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.load import is_bounded, named, plan_module, stays_float32
from jaxmodels.weights.save import save
from jaxmodels.weights.variables import Source

REPORT_FILE = "quantization.json"
_TEXT_WINDOW = 1024

Example = tuple[Row, list[Message]]


@dataclasses.dataclass(frozen=True)
class LayerReport:
    layer: str
    ranges: str
    """Either "kept", "calibrated", or "none" where activations stay in float."""
    clipped_input: float
    clipped_output: float
    error: float
    """Of the int8 output, relative to the float output on the same input."""


def read_examples(rows: Sequence[Row]) -> list[Example]:
    return [(row, row.text_turn() if "text" in row.fields else row.messages(default_prompt="")) for row in rows]


def quantize(checkpoint: Checkpoint, examples: Sequence[Example], out: Path, dtype: np.dtype) -> list[LayerReport]:
    if checkpoint.is_int8:
        raise InputError(f"{checkpoint.name} is int8 already. Give the float model that it came from.")
    if checkpoint.has_adapters:
        raise InputError(f"{checkpoint.name} has LoRA adapters. Merge them with `export --to safetensors` first.")
    ranges, report = _study(Model(checkpoint, dtype), examples)
    # Rounded from the file, and not from the loaded model, whose weights may have been rounded once already.
    _, sources = plan_module(checkpoint, checkpoint.parts, int8=True)
    layers = [dataclasses.asdict(layer) for layer in report]
    save(checkpoint, sources | ranges, "orbax", out, extra_files={REPORT_FILE: {"layers": layers}})
    return report


def _study(model: Model, examples: Sequence[Example]) -> tuple[dict[str, Source], list[LayerReport]]:
    media = (item for example in _counted(examples, "Calibrating") for item in _media(model, *example))
    calibrated, einsums = calibrate(model.module, media), named(model.module, Einsum)
    bounded = {path for path, einsum in einsums.items() if is_bounded(einsum)}
    for path in bounded:
        einsums[path].quant = "int8"
    observer = Observer(
        model.module, [path for path, each in einsums.items() if not stays_float32(each.weight)], _cost, np.add
    )
    uses = model._checkpoint.uses
    for row, messages in _counted(examples, "Measuring"):
        if "generate" not in uses:
            run_frames(observer.module, _media(model, row, messages), method="__call__" if "finetune" in uses else None)
            continue
        with row.blamed():
            raw = "text" in row.fields or model.tokenizer.template is None
            for window in _windows(
                model._prompt(messages, raw, await_reply=False), model.module.config.decoder.context
            ):
                Reader(observer.module, 1).score([window])
    report = [
        LayerReport(
            path + "".join(f"[{index}]" for index in layer),
            "calibrated" if path in calibrated else "kept" if path in bounded else "none",
            clipped_input / calls,
            clipped_output / calls,
            (error / max(power, 1e-30)) ** 0.5,
        )
        for path, layer, (calls, clipped_input, clipped_output, error, power) in observer.results()
    ]
    return range_sources(model.module, calibrated), report


def _cost(einsum: Einsum, x: Array) -> tuple[Array, Array]:
    """Goes on with the float result, so that each layer's error is its own."""
    name, weights = einsum.weight_name, einsum.weight[...].astype(jnp.float32)
    plain, rounded, scales = nnx.clone(einsum), nnx.clone(einsum), channel_scales(weights, einsum.input_axes()[name])
    plain.quant = "clamp"
    rounded.set_int8(name, to_int8(weights, scales), scales)
    sides = {"input": x, "output": plain.before_output_range(x)}
    clipped = [plain.range(side).share_outside(values) if plain.clipped else 0.0 for side, values in sides.items()]
    y = plain(x)
    exact = y.astype(jnp.float32)
    return y, jnp.stack([1.0, *clipped, jnp.sum(jnp.square(rounded(x) - exact)), jnp.sum(jnp.square(exact))])


def _counted(examples: Sequence[Example], label: str) -> Iterator[Example]:
    with progress(label, len(examples), "row") as bar:
        for example in examples:
            yield example
            bar.update()


def _media(model: Model, row: Row, messages: list[Message]) -> list[Media]:
    parts = [part for message in messages for part in message["content"] if part["type"] in TOWER_OF]
    with row.blamed():
        return [model._media(part["type"], part[part["type"]]) for part in parts]


def _windows(prompt: Prompt, context: int) -> list[Prompt]:
    ids, size = prompt.token_ids, min(_TEXT_WINDOW, context)
    return [prompt] if prompt.media else [Prompt(ids[start : start + size]) for start in range(0, len(ids) - 1, size)]
