"""Merges LoRA adapters and quantisation scales into plain float weights, as they are read."""

import math

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import module_and_sources
from jaxmodels.checkpoint.read.quantized import dequantized_source, stored_type
from jaxmodels.checkpoint.read.variables import FLOAT32, Region, VariableSource, spans_of
from jaxmodels.formats.tensor import BFLOAT16
from jaxmodels.layers.projection.quantizable import quantizable_weights
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES, array_names
from jaxmodels.layers.specs import LORA_MASK, LORA_NAMES
from jaxmodels.progress import log


class _Merged:
    def __init__(self, weight: VariableSource, adapter: list[VariableSource], input_axes: tuple[int, ...]) -> None:
        self._weight, self._adapter, self._input_axes = weight, adapter, input_axes
        self.shape, self.dtype = weight.shape, weight.dtype

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        stacks = len(self._adapter[-1].shape)
        down, up, gain = (source.read(FLOAT32, region[:stacks]) for source in self._adapter)
        inputs, outputs, rank = down.shape[stacks:-1], up.shape[stacks + 1 :], down.shape[-1]
        change = down.reshape(*gain.shape, -1, rank) @ up.reshape(*gain.shape, rank, math.prod(outputs))
        change = (change * gain[..., None, None]).reshape(*gain.shape, *inputs, *outputs)
        change = np.moveaxis(change, tuple(range(stacks, stacks + len(inputs))), self._input_axes)
        spans = spans_of(self.shape, region)[stacks:]
        change = change[(..., *(slice(span.start, span.stop) for span in spans))]  # type: ignore[arg-type]
        return (self._weight.read(FLOAT32, region) + change).astype(dtype)


def note_unrounded_base(checkpoint: Checkpoint) -> None:
    """Tells that a run whose base is rounded on loading is exported without that rounding."""
    if (quant := checkpoint.choose_quant(None)) in QUANTIZED_TYPES and not checkpoint.quantized_type:
        log.warning(
            "%s was trained on its base's weights rounded to %s. The export uses them as they are stored, so its "
            "results are those of the run with --quant clamp.",
            *(checkpoint.name, quant),
        )


def merged_variables(checkpoint: Checkpoint) -> dict[str, VariableSource]:
    """Returns the model's variables as plain floats: dequantised to bfloat16, and with any adapters merged."""
    note_unrounded_base(checkpoint)
    module, sources = module_and_sources(checkpoint, checkpoint.parts)
    for path, owner, name in quantizable_weights(module):
        if weight_type := stored_type(path, sources):
            arrays = [sources.pop(each) for each in array_names(weight_type, path)]
            sources[path] = dequantized_source(weight_type, arrays, BFLOAT16)
        adapter = [f"{path.rpartition('.')[0]}.{piece}" for piece in LORA_NAMES]
        if adapter[0] in sources:
            sources[path] = _Merged(sources[path], [sources.pop(piece) for piece in adapter], owner.input_axes()[name])
    # `lora_b` is zero wherever its mask is.
    return {name: source for name, source in sources.items() if not name.endswith(LORA_MASK)}
