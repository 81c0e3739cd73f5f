"""Tells the user of the rows that fit into no sequence."""

from jaxmodels.data.index import IndexedDataset
from jaxmodels.errors import InputError
from jaxmodels.progress import log
from jaxmodels.training.objectives.base import Objective

_MOST_LEFT_OUT = 0.03


def check_lengths(objective: Objective, dataset: IndexedDataset, *, may_refuse: bool = True) -> int:
    """Returns how many rows are left out for their length, and refuses to lose many."""
    too_long = objective.too_long(dataset)
    if not len(too_long):
        return 0
    longest = int(too_long[dataset.lengths[too_long].argmax()])
    found = (
        f"{len(too_long)} of {len(dataset)} rows of {dataset.source} are longer than the sequence length, "
        f"{objective.longest_allowed} tokens. The longest is {dataset.row(longest).place}, with "
        f"{dataset.lengths[longest]}."
    )
    options = dataset.rows.options
    are_many = len(too_long) > _MOST_LEFT_OUT * len(dataset)
    if are_many and may_refuse and not (options.skip_bad_rows or options.as_version2):
        or_skip = ", or add --skip-bad-rows to go on without them" if len(too_long) < len(dataset) else ""
        raise InputError(f"{found} Raise --sequence-length, or shorten them{or_skip}.")
    log.warning("%s They are left out.", found)
    return len(too_long)
