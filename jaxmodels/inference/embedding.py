"""`embed` for a list of any length, of which only a few batches are prepared at a time."""

import itertools
from typing import Any

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.inference.pooling import POOLS, Pool, pooled
from jaxmodels.inference.preprocessing import Sources
from jaxmodels.inference.runner import Runner
from jaxmodels.progress import progress

# Only inputs of one shape share a batch, so several batches' worth are needed to fill one.
_BATCHES_AT_ONCE = 8


def embed_all(runner: Runner, sources: Sources, pool: Pool | None, batch_size: int | None) -> Any:
    """Returns one input's features, or those of each in a list. Vectors are stacked, and tokens stay a list."""
    kind = sources.kind
    runner.require(kind)
    if pool is not None and pool not in POOLS:
        raise InputError(f"`pool` is {pool!r}. Give {' or '.join(POOLS)}, or None for every token.")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"`batch_size` is {batch_size}. Give at least 1.")
    order = list(range(len(sources.items)))
    if kind == "text":
        order.sort(key=lambda index: len(str(sources.items[index])))
    media = zip(order, sources.prepared(lambda source: runner.prepare_media(kind, source), order), strict=True)
    # A video's own frames fill the batches.
    at_once = 1 if kind == "video" else _BATCHES_AT_ONCE * runner.batch_size(batch_size)
    results = {}
    with progress("Embedding", len(order), "input", hidden=not sources.are_many) as bar:
        while some := dict(itertools.islice(media, at_once)):
            embedded = runner.embed(list(some.values()), batch_size or 0, quiet=sources.are_many)
            for index, features in zip(some, embedded, strict=True):
                results[index] = pooled(features, pool)
            bar.update(len(some))
    in_order = [results[index] for index in range(len(order))]
    if not sources.are_many:
        return in_order[0]
    return np.stack(in_order) if in_order[0].ndim == 1 else in_order
