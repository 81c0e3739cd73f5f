"""The first weights of a model that learns from itself under `--ship`, fitted to the file's levels as in GPTQ.

Steps alone find good levels slowly, since each level that a noisy gradient flips costs a whole step of error. So the
levels are first chosen an input at a time, and the inputs still to come make up for each one's error, as far as they
go together with it on the data (Frantar et al., 2023, in the LDLQ form of Chee et al., 2023).
"""

import itertools
import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import load_module
from jaxmodels.checkpoint.read.variables import FLOAT32, Region, VariableSource
from jaxmodels.data.batches.base import BatchSource
from jaxmodels.formats.gguf import BLOCK_SIZE
from jaxmodels.formats.gguf_blocks import FOUR_BIT
from jaxmodels.formats.tensor import Shape
from jaxmodels.layers.backend import contract
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.shipping import Rounding
from jaxmodels.layers.variables import named
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.sharding import ONE_DEVICE
from jaxmodels.progress import log, progress
from jaxmodels.quantization.observe import Observation, Observer
from jaxmodels.training.trainable import TrainableModel

_TOKENS = 16_384
_TOKENS_PER_CALL = 2048
_WINDOW = 256
# Inputs make up for each other only within sections of at most this size, which bounds the memory and the time.
_WIDEST_SECTION = 2048
# As a share of the mean square. An input that is zero on these tokens may not be on others.
_LEAST_DAMPING = 0.01
_INPUTS_PER_PASS = 64
_TOP_LEVEL = 15
# How far inside a block's extremes its other values stay, in levels, so that they do not take over the scale.
_MARGIN = 0.25
_MOST_OF_A_CHIP = 0.8


def with_fitted_roundings(model: TrainableModel) -> TrainableModel:
    """Marks the weights to fit: trained projections of four bits. An expert meets too few of the tokens."""
    einsums = named(model.module, Einsum)
    plain = {f"{path}.{einsum.weight_name}" for path, einsum in einsums.items() if not einsum.stack_shape}
    fitted = {
        name: replace(rounding, is_fitted=True)
        for name, rounding in model.roundings.items()
        if name in plain and name in model.trained and rounding.block_type in FOUR_BIT
    }
    return replace(model, roundings=model.roundings | fitted)


def fitted_weights(
    checkpoint: Checkpoint, model: TrainableModel, batches: BatchSource, dtype: np.dtype
) -> dict[str, VariableSource]:
    """Returns the first values of the marked weights, from the run's first tokens."""
    weight_of = {name.rpartition(".")[0]: name for name, rounding in model.roundings.items() if rounding.is_fitted}
    if not weight_of:
        return {}
    decoder_values = sum(math.prod(source.shape) for source in checkpoint.variables(["decoder"]).values())
    if decoder_values * dtype.itemsize > _MOST_OF_A_CHIP * (ONE_DEVICE.memory or math.inf):
        log.warning("The decoder does not fit on one device, so the run starts from the nearest levels.")
        return {}
    tokens, positions = _first_windows(batches, min(_WINDOW, checkpoint.decoder_config.max_position_embeddings))
    observations = _observe(checkpoint, dtype, list(weight_of), tokens, positions)
    fitted: dict[str, VariableSource] = {}
    with progress("Fitting the levels", len(observations), "projection") as bar:
        for path, _, products in observations:
            name = weight_of[path]
            weight = model.sources[name]
            rounding = model.roundings[name]
            fitted[name] = _OnLevels(weight, rounding, _fit(weight.read(FLOAT32), rounding, products, tokens.size))
            bar.update()
    return fitted


def _observe(
    checkpoint: Checkpoint, dtype: np.dtype, paths: list[str], tokens: np.ndarray, positions: np.ndarray
) -> list[Observation]:
    """Runs the float decoder on one device, so that every host finds the same."""
    module = load_module(checkpoint, ["decoder"], dtype, None, "clamp")
    observer = Observer(module, paths, _input_products, np.add)

    @jax.jit
    def run_layers(module: LanguageModel, tokens: Array, positions: Array) -> Array:
        return module.run_tail(module.run_trunk(tokens, positions, None, None, all_layers=True), None)

    rows = _TOKENS_PER_CALL // _WINDOW
    with progress("Watching the inputs", tokens.size, "token") as bar:
        for start in range(0, len(tokens), rows):
            windows = slice(start, start + rows)
            jax.block_until_ready(run_layers(observer.module, tokens[windows], positions[windows]))
            bar.update(tokens[windows].size)
    observations = list(observer.results())
    # The compiled callbacks refer to the weights, which would otherwise stay on the device.
    for array in jax.tree.leaves(module):
        array.delete()
    return observations


def _first_windows(batches: BatchSource, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns tokens and positions [windows, length] of the first sequences' text, with no padding to skew the sums."""
    sequences = []
    count = 0
    for number in range(batches.per_epoch):
        batch = batches.batch([number])
        is_text = batch.positions >= 0
        for indices in batch.soft_token_indices.values():
            is_text &= indices[..., 0] < 0
        sequences.append(np.stack([batch.tokens[is_text], batch.positions[is_text]]))
        count += is_text.sum()
        if count >= _TOKENS:
            break
    length = min(length, count)
    whole_windows = min(count, _TOKENS) // length * length
    tokens, positions = np.concatenate(sequences, axis=1)[:, :whole_windows].reshape(2, -1, length)
    places = np.arange(length, dtype=np.int32)
    example_starts = np.maximum.accumulate(np.where(positions == 0, places, 0), axis=1)
    return tokens, places - example_starts


def _input_products(einsum: Einsum, x: Array) -> tuple[Array, Array]:
    """Measures the sums of products of each section's inputs, as [sections, inputs, inputs]."""
    inputs = math.prod(einsum.input_shape)
    count = next(count for count in itertools.count(math.ceil(inputs / _WIDEST_SECTION)) if inputs % count == 0)
    sections = jnp.unstack(x.reshape(-1, count, inputs // count), axis=1)
    return einsum(x), jnp.stack([contract("TI,TJ->IJ", section, section) for section in sections])


@dataclass(frozen=True)
class _OnLevels:
    """A weight whose values lie on the levels chosen for them, so that the file's plain rounding finds those."""

    weight: VariableSource
    rounding: Rounding
    levels: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    @property
    def dtype(self) -> np.dtype:
        return FLOAT32

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        blocks = self.rounding.in_blocks(self.weight.read(FLOAT32))
        low, step, is_extreme = _grid(blocks, self.rounding.block_type)
        levels = self.rounding.in_blocks(self.levels).astype(FLOAT32).clip(_MARGIN, _TOP_LEVEL - _MARGIN)
        values = np.where(is_extreme, blocks, low + step * levels)
        return self.rounding.from_blocks(values, self.shape)[region].astype(dtype)


def _fit(weight: np.ndarray, rounding: Rounding, products: np.ndarray, token_count: int) -> np.ndarray:
    """Returns a level for each of the weight's values, on the grid that its plain rounding has."""
    blocks = rounding.in_blocks(weight)

    def in_sections(values: np.ndarray) -> list[np.ndarray]:
        """Each is [inputs, outputs], with the inputs in the projection's order."""
        rows = np.broadcast_to(values, blocks.shape).transpose(1, 2, 0, 3).reshape(blocks.shape[1] * BLOCK_SIZE, -1)
        return np.split(rows[np.argsort(rounding.order)] if rounding.order else rows, len(products))

    arrays = (in_sections(values) for values in (blocks, *_grid(blocks, rounding.block_type)))
    sections = zip(products, *arrays, strict=True)
    levels = np.concatenate([_choose_levels(_damped(sums, token_count), *rest) for sums, *rest in sections])
    return levels.reshape(len(levels), len(blocks), -1).swapaxes(0, 1).reshape(weight.shape).astype(np.uint8)


def _damped(products: np.ndarray, token_count: int) -> np.ndarray:
    """The fewer the tokens for each input, the more of the inputs' correlations are chance, and the less they count."""
    squares = products.diagonal()
    return products + np.diag(squares * len(squares) / (2 * token_count) + _LEAST_DAMPING * squares.mean() + 1e-30)


def _grid(blocks: np.ndarray, block_type: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the value of each block's level 0, the step between its levels, and marks on the values that set them."""
    places = np.arange(BLOCK_SIZE)[:, None]
    if block_type == "Q4_0":
        largest = abs(blocks).argmax(axis=2, keepdims=True)
        low = np.take_along_axis(blocks, largest, axis=2)
        return low, low / -8, places == largest
    low = blocks.min(axis=2, keepdims=True)
    step = (blocks.max(axis=2, keepdims=True) - low) / _TOP_LEVEL
    return (
        low,
        step,
        (places == blocks.argmin(axis=2, keepdims=True)) | (places == blocks.argmax(axis=2, keepdims=True)),
    )


def _choose_levels(
    products: np.ndarray, weight: np.ndarray, low: np.ndarray, step: np.ndarray, is_extreme: np.ndarray
) -> np.ndarray:
    """All but the `products` are [inputs, outputs]. The largest inputs go first, while most others can still help."""
    smallest_first = np.argsort(products.diagonal(), kind="stable")
    order = smallest_first[::-1]
    upper = np.linalg.cholesky(products[np.ix_(smallest_first, smallest_first)])[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / upper.diagonal()).T, FLOAT32)
    per_level = np.divide(1, step, out=np.zeros_like(step), where=step != 0)
    levels = np.empty_like(weight)
    errors = np.empty_like(weight)
    for start in range(0, len(order), _INPUTS_PER_PASS):
        from_earlier_passes = feedback[start : start + _INPUTS_PER_PASS, :start] @ errors[:start]
        for turn, carried in enumerate(from_earlier_passes, start):
            row = order[turn]
            correction = carried + feedback[turn, start:turn] @ errors[start:turn]
            wanted = weight[row] + np.where(is_extreme[row], 0, correction)
            levels[row] = ((wanted - low[row]) * per_level[row]).round().clip(0, _TOP_LEVEL)
            errors[turn] = weight[row] - (low[row] + levels[row] * step[row])
    return levels
