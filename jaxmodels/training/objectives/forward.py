"""Runs a language model over a batch of sequences, for every objective that scores tokens.

A row of a batch may hold several sequences, [B, S, T], which share its media. They come out one after another.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmodels.data.batches.media_groups import kind_of
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.models.common.language_model import LanguageModel, SoftTokens, Trunk, with_soft_tokens
from jaxmodels.models.common.targets import LazyLogits, Targets, logprobs_of
from jaxmodels.parallel.sharding import constrain, constrain_tokens


def targets_of(batch: TokenBatch) -> Targets:
    places = None if batch.target_places is None else _sequences(batch, batch.target_places)
    return Targets.of(_sequences(batch, batch.targets), places)


def run_trunk(module: LanguageModel, batch: TokenBatch, *, all_layers: bool = False) -> Trunk:
    """Runs the towers, puts their soft tokens into the sequences, and runs the layers that need every token."""
    tokens = _sequences(batch, batch.tokens)
    positions = _sequences(batch, batch.positions)
    return module.run_trunk(tokens, positions, _soft_tokens(module, batch), None, all_layers=all_layers)


def logits_at(targets: Targets, module: LanguageModel, batch: TokenBatch) -> LazyLogits:
    return LazyLogits.of(module, run_trunk(module, batch), targets)


def target_logprobs(module: LanguageModel, batch: TokenBatch) -> Array:
    """Returns each target's log-probability, in the shape of the targets, and 0 where there is none."""
    targets = targets_of(batch)
    return targets.scatter_to_rows(logprobs_of(logits_at(targets, module, batch), targets)).reshape(batch.targets.shape)


def _sequences(batch: TokenBatch, x: Array) -> Array:
    return jnp.reshape(x, (-1, *x.shape[batch.tokens.ndim - 1 :]))


def _soft_tokens(module: LanguageModel, batch: TokenBatch) -> SoftTokens | None:
    soft = None
    max_frame_tokens = 0
    for group, arrays in batch.media.items():
        kind = kind_of(group)
        with jax.named_scope(f"{kind}_tower"):
            all_frames = [constrain(array.reshape(-1, *array.shape[2:])) for array in arrays]
            encoded = module.encode(kind, *all_frames)
        if kind != "audio":
            max_frame_tokens = max(max_frame_tokens, encoded.shape[1])
        encoded = constrain(encoded.reshape(len(batch.tokens), -1, *encoded.shape[1:]))
        frames, tokens = jnp.unstack(batch.soft_token_indices[group], axis=-1)
        # Each position picks one soft token of one of its own row's frames.
        values = jax.vmap(lambda of_row, frame, token: of_row[frame, token])(encoded, frames, tokens)
        of_group = SoftTokens(constrain_tokens(_sequences(batch, values)), _sequences(batch, frames >= 0))
        if soft is None:
            soft = of_group
        else:
            soft = SoftTokens(with_soft_tokens(soft.values, of_group), soft.mask | of_group.mask)
    if soft is None:
        return None
    return soft._replace(rope_offsets=_sequences(batch, batch.rope_offsets), max_frame_tokens=max_frame_tokens)
