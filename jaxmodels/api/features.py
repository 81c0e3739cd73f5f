"""The public `features` and `hidden_states`, which are pure functions of a module and of arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxmodels.api.batch import Batch, language_model
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.models.common.batches import MediaBatch
from jaxmodels.parallel.sharding import constrain, on_weights_mesh


class Features(NamedTuple):
    """The features of each token of some inputs, padded to the longest."""

    values: Array
    """Float32 [inputs, tokens, width], and 0 on padding."""
    mask: Array
    """[inputs, tokens], false on padding. A video's frames are padded one by one, so its mask may have gaps."""

    def mean(self) -> Array:
        """Returns the mean of each input's own tokens, [inputs, width]."""
        total = jnp.where(self.mask[..., None], self.values, 0).sum(axis=-2)
        return total / jnp.maximum(self.mask.sum(axis=-1, keepdims=True), 1)

    def last(self) -> Array:
        """Returns each input's last token, [inputs, width], which in a decoder has seen all the others."""
        places = jnp.where(self.mask, jnp.arange(self.mask.shape[-1]), 0).max(axis=-1)
        return jnp.take_along_axis(self.values, places[..., None, None], axis=-2)[..., 0, :]


def features(module: nnx.Module, inputs: MediaBatch | Batch) -> Features:
    """Returns what `Model.embed` would, for what `Model.preprocess` has made, under `jit`, `grad` and `vmap`.

    A `MediaBatch` goes through its tower, and a `Batch` through the towers and the decoder.
    """
    if isinstance(inputs, TokenBatch):
        return _masked(hidden_states(module, inputs), jnp.asarray(inputs.positions) >= 0)
    if not isinstance(inputs, MediaBatch):
        raise InputError(f"The inputs are a {type(inputs).__name__}. Give what `model.preprocess` returns.")
    if not isinstance(module, nnx.Module):
        raise InputError(f"This is a {type(module).__name__}. Give a model's `module`.")
    part = TOWER_OF.get(inputs.kind, inputs.kind)
    config = getattr(module, "config", None)
    if not (hasattr(module, f"encode_{inputs.kind}") and getattr(config, part, None)):
        raise InputError(
            f"The module has no {part} tower for {inputs.kind} inputs. Give the `module` of the model that has "
            f"preprocessed them, with {part} among its `parts`."
        )
    return _tower_features(module, inputs)


def hidden_states(
    module: nnx.Module, tokens: ArrayLike | Batch, positions: ArrayLike | None = None, *, layer: int = -1
) -> Array:
    """Takes what a language model's module takes, and returns hidden states [rows, length, width] in place of logits.

    `layer` indexes them as transformers does: 0 gives the embeddings, N the output of the first N layers, and -1 that
    of all the layers and the final norm, which `module.logits` takes. Under `jit` it must be static.
    """
    return language_model(module).states_at(layer, tokens, positions)


@on_weights_mesh
@jax.jit
def _tower_features(module: Any, inputs: MediaBatch) -> Features:
    # Under `vmap`, an input comes without the batch's axis.
    frames_shape = inputs.token_counts.shape
    inputs_shape = frames_shape[:-1] if inputs.kind == "video" else frames_shape
    frames = [constrain(x.reshape(-1, *x.shape[len(frames_shape) :])) for x in (inputs.values, *inputs.layout)]
    with jax.named_scope(f"{inputs.kind}_tower"):
        encoded = getattr(module, f"encode_{inputs.kind}")(*frames)
    width = encoded.shape[-1]
    tokens = encoded.reshape(len(encoded), -1, width)  # An embedding of the whole input is one token.
    mask = jnp.arange(tokens.shape[1]) < inputs.token_counts.reshape(-1, 1)
    return _masked(tokens.reshape(*inputs_shape, -1, width), mask.reshape(*inputs_shape, -1))


def _masked(values: Array, mask: Array) -> Features:
    return Features(jnp.where(mask[..., None], values.astype(jnp.float32), 0), mask)
