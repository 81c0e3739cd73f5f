"""Merges LoRA adapters, new tokens' rows and quantisation scales into plain float weights, as they are read."""

from functools import cached_property

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.grouped import grouped_weight
from jaxmodels.checkpoint.read.load import module_and_sources
from jaxmodels.checkpoint.read.quantized import dequantized_source, quantizing_sources, stored_type
from jaxmodels.checkpoint.read.rounding import fits_bfloat16, rounded
from jaxmodels.checkpoint.read.shipped import for_the_writer
from jaxmodels.checkpoint.read.variables import FLOAT32, Region, VariableSource, spans_of
from jaxmodels.checkpoint.read.vocabulary import with_token_rows
from jaxmodels.formats.tensor import BFLOAT16
from jaxmodels.layers.projection.lora import weight_change
from jaxmodels.layers.projection.quantizable import quantizable_weights
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES, Int4Weight, array_names
from jaxmodels.layers.specs import LORA_A, LORA_MASK, LORA_NAMES, TOKEN_IDS, TOKEN_ROWS, Quant


class Merged:
    """A weight with its adapter's change. Its own dtype is its base's, to which it is rounded stochastically."""

    def __init__(
        self, name: str, weight: VariableSource, adapter: list[VariableSource], input_axes: tuple[int, ...]
    ) -> None:
        self._name = name
        self._weight = weight
        self._adapter = adapter
        self._input_axes = input_axes
        self.shape = weight.shape

    @cached_property
    def dtype(self) -> np.dtype:
        """A float32 file may hold the values of a bfloat16 one, to which a loader would round the change away."""
        if self._weight.dtype != FLOAT32:
            return self._weight.dtype
        first_row = (slice(0, 1),) * (len(self.shape) - 1)
        return BFLOAT16 if fits_bfloat16(self._weight.read(FLOAT32, first_row)) else FLOAT32

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        stacks = len(self._adapter[-1].shape)
        down, up, scaling = (source.read(FLOAT32, region[:stacks]) for source in self._adapter)
        change = weight_change(down, up, stacks, self._input_axes)
        change *= np.expand_dims(scaling, tuple(range(stacks, change.ndim)))
        spans = spans_of(self.shape, region)
        change = change[(..., *(slice(span.start, span.stop) for span in spans[stacks:]))]  # type: ignore[arg-type]
        return rounded(self._weight.read(FLOAT32, region) + change, dtype, self._name, self.shape, spans)


class Narrowed:
    """A variable whose values are rounded to a narrow dtype, whichever dtype they are then read in."""

    def __init__(self, source: VariableSource, dtype: np.dtype) -> None:
        self._source = source
        self.shape = source.shape
        self.dtype = dtype

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        return self._source.read(self.dtype, region).astype(dtype)


def merged_variables(
    checkpoint: Checkpoint, quant: Quant | None = None, block_type: str | None = None
) -> dict[str, VariableSource]:
    """Returns the model's variables as plain floats, with any adapters merged onto the weights that they trained on.

    Those are the rounded ones, if the run rounded its base as it loaded it, unless `quant` says otherwise. A run with
    `--ship` gives the values of its file, or if they are for that very `block_type`, those that round to them.
    """
    wanted_type = QUANTIZED_TYPES.get(checkpoint.choose_quant(quant))
    module, sources = module_and_sources(checkpoint, checkpoint.parts)
    if checkpoint.ship and checkpoint.ship.upper() == block_type:
        sources = for_the_writer(sources)
    for path, owner, name in quantizable_weights(module):
        axes = owner.input_axes()[name]
        rounded_type = None if stored_type(path, sources) else owner.usable_type(name, wanted_type)
        if rounded_type:
            # The run has used a GGUF or MLX file's 4-bit weight as it is.
            is_kept = wanted_type is Int4Weight and isinstance(grouped_weight(sources[path], axes[-1]), Int4Weight)
            if not is_kept:
                sources |= quantizing_sources(rounded_type, path, sources[path], axes)
        if weight_type := stored_type(path, sources):
            arrays = [sources.pop(array) for array in array_names(weight_type, path)]
            sources[path] = dequantized_source(weight_type, arrays, BFLOAT16)
        owner_path = path.rpartition(".")[0]
        if f"{owner_path}.{LORA_A}" in sources:
            adapter = [sources.pop(f"{owner_path}.{piece}") for piece in LORA_NAMES]
            sources[path] = Merged(path, sources[path], adapter, axes)
        sources[path] = with_token_rows(path, sources[path], sources)
    # `lora_b` is zero wherever its mask is.
    return {name: source for name, source in sources.items() if not name.endswith((LORA_MASK, TOKEN_ROWS, TOKEN_IDS))}


def changed_in_bfloat16(checkpoint: Checkpoint, sources: dict[str, VariableSource]) -> list[str]:
    """Lists the merged variables that lie a small step away from a bfloat16 base's values."""
    stated_dtypes = [checkpoint.settings.values.get(key) for key in ("dtype", "torch_dtype")]
    base_is_bfloat16 = "bfloat16" in stated_dtypes or checkpoint.sidecars.are_of_fine_weights
    changed = []
    for name, source in sources.items():
        has_adapter = isinstance(source, Merged) and source.dtype == BFLOAT16
        is_trained = base_is_bfloat16 and name in checkpoint.finely_tuned and ".clip_" not in name
        if has_adapter or (is_trained and source.dtype == FLOAT32):
            changed.append(name)
    return changed
