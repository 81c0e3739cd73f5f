"""Chooses how many targets a batch has room for. Each size costs a compilation, so a data set gets at most two."""

import numpy as np

from jaxmodels.data.batches.token_batch import padded_length

# A second size must spare the average batch this share of a sequence's length.
_LEAST_SAVING = 0.1


def target_rooms(counts: np.ndarray, length: int, batch_size: int) -> list[int]:
    """Returns the sizes, smallest first, for sequences that have these `counts` of targets and are drawn at random."""
    distinct, frequencies = np.unique(counts, return_counts=True)
    sizes = np.array([room_for(count, length) for count in distinct.tolist()])
    chances_to_fit = (np.cumsum(frequencies) / len(counts)) ** batch_size
    savings = chances_to_fit * (sizes[-1] - sizes)
    usual = int(sizes[savings.argmax()])
    largest = int(sizes[-1])
    return [usual, largest] if savings.max() >= _LEAST_SAVING * length else [largest]


def room_for(count: int, length: int) -> int:
    return min(padded_length(count), length)
