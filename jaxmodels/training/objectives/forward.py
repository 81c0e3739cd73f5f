"""Runs a language model over a batch of sequences, for every objective that scores tokens.

A row of a batch may hold several sequences, [B, S, T], which share its media. They come out one after another.
"""

from jax import Array

from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.models.common.batches import one_to_a_row
from jaxmodels.models.common.language_model import LanguageModel, Trunk
from jaxmodels.models.common.targets import LazyLogits, Targets, logprobs_of


def targets_of(batch: TokenBatch) -> Targets:
    places = None if batch.target_places is None else one_to_a_row(batch, batch.target_places)
    return Targets.of(one_to_a_row(batch, batch.targets), places)


def run_trunk(module: LanguageModel, batch: TokenBatch, *, all_layers: bool = False) -> Trunk:
    """Runs the towers, puts their soft tokens into the sequences, and runs the layers that need every token."""
    return module.run_trunk(*module.unpack(batch), None, all_layers=all_layers)


def logits_at(targets: Targets, module: LanguageModel, batch: TokenBatch) -> LazyLogits:
    return LazyLogits.of(module, run_trunk(module, batch), targets)


def target_logprobs(module: LanguageModel, batch: TokenBatch) -> Array:
    """Returns each target's log-probability, in the shape of the targets, and 0 where there is none."""
    targets = targets_of(batch)
    return targets.scatter_to_rows(logprobs_of(logits_at(targets, module, batch), targets)).reshape(batch.targets.shape)
