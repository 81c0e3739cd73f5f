"""The batches that a user gives to a module, and the checks of their values."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.models.common.config import LanguageConfig


class MediaBatch(struct.PyTreeNode):
    """Inputs of one kind for a tower, padded to one shape. The first axis of each array counts the inputs.

    A video has a second one, for its frames.
    """

    kind: str = struct.field(pytree_node=False)
    values: Any
    """The pixels, patches or spectrograms, or the ids for a text tower."""
    layout: tuple[Any, ...]
    """The tower's other arguments, such as the patches' positions."""
    token_counts: Any
    """How many of the tokens that the tower makes of each frame are no padding."""


def pixels_of(pictures: MediaBatch | jax.Array) -> jax.Array:
    return pictures.values if isinstance(pictures, MediaBatch) else pictures


@runtime_checkable
class Sequences(Protocol):
    """What a language model reads of a `TokenBatch`. A row may hold several sequences, [B, S, T], which share media."""

    @property
    def tokens(self) -> Any: ...

    @property
    def positions(self) -> Any: ...

    @property
    def media(self) -> Mapping[str, tuple[Any, ...]]: ...

    @property
    def media_kinds(self) -> Mapping[str, str]: ...

    @property
    def soft_token_indices(self) -> Mapping[str, Any]: ...

    @property
    def rope_offsets(self) -> Any: ...


Batch = TypeVar("Batch", bound=Sequences)


def with_row_axis(batch: Batch) -> Batch:
    """Makes a batch of one row, as `vmap` hands it over. Any other batch stays as it is."""
    return jax.tree.map(lambda x: x[None], batch) if batch.tokens.ndim == 1 else batch


def one_to_a_row(batch: Sequences, x: jax.Array) -> jax.Array:
    """Reshapes an array that has the batch's leading axes, so that its first axis counts the sequences."""
    return jnp.reshape(x, (-1, *x.shape[batch.tokens.ndim - 1 :]))


def check_batch(config: LanguageConfig, batch: Sequences) -> None:
    """Is `check_tokens` for a batch."""
    for kind in batch.media_kinds.values():
        if getattr(config, TOWER_OF[kind], None) is None:
            raise InputError(
                f"The batch has {kind} inputs, and the module no {TOWER_OF[kind]} tower. Give the `module` of the "
                "model that has made the batch."
            )
    indices = list(batch.soft_token_indices.values())
    is_filled: Any = True
    if _are_readable(*indices):
        is_filled = np.any([np.asarray(of_group)[..., 0] >= 0 for of_group in indices], axis=0)
    check_tokens(config, batch.tokens, batch.positions, is_filled)


def check_tokens(config: LanguageConfig, tokens: Any, positions: Any = None, is_filled: Any = False) -> None:
    """Refuses an id that the model lacks, and a placeholder that no soft token fills. Traced values pass unseen."""
    if config.decoder is None:
        raise InputError("The decoder part was not loaded. Add it to the `parts` of `load`.")
    if not tokens.ndim or not np.issubdtype(tokens.dtype, np.integer):
        raise InputError(f"The tokens are {tokens.dtype} of shape {list(tokens.shape)}. Give ids [rows, length].")
    if positions is not None and positions.shape != tokens.shape:
        raise InputError(
            f"The tokens have shape {list(tokens.shape)}, and the positions {list(positions.shape)}. Give one for each."
        )
    if not _are_readable(tokens, positions, is_filled):
        return
    tokens = np.asarray(tokens)
    is_embedded = ~np.broadcast_to(np.asarray(is_filled), tokens.shape)
    if positions is not None:
        is_embedded &= np.asarray(positions) >= 0
    vocab_size = config.decoder.vocab_size
    if place := _first_place(is_embedded & ((tokens < 0) | (tokens >= vocab_size))):
        raise InputError(
            f"The token at {list(place)} is {tokens[place]}, and the model's ids run from 0 to {vocab_size - 1}. "
            "Use its own tokenizer, and give padding the position -1."
        )
    if place := _first_place(is_embedded & np.isin(tokens, config.placeholder_ids)):
        raise InputError(
            f"The token at {list(place)} is {tokens[place]}, a placeholder for a picture, a clip or a video, and none "
            "comes with it. Keep that token out of plain text. With media, give the whole `Batch` that "
            "`model.preprocess(prompt=...)` or `model.batch` makes, and not its tokens alone."
        )


def _are_readable(*arrays: Any) -> bool:
    """Tells whether this host can see the values, which a trace or another host would hide."""
    on_devices = [array for array in arrays if isinstance(array, jax.Array)]
    return all(not isinstance(array, jax.core.Tracer) and array.is_fully_addressable for array in on_devices)


def _first_place(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(np.argwhere(mask)[0].tolist()) if mask.any() else ()
