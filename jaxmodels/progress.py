"""Progress bars and notices. Both go to stderr, which keeps stdout for results."""

import logging

from tqdm.auto import tqdm

log = logging.getLogger("jaxmodels")


def progress(label: str, total: int | None, unit: str, done: int = 0) -> tqdm:
    """A bar that appears only once the work has proved slow."""
    return tqdm(desc=label, total=total, initial=done, unit=unit, unit_scale=unit == "B", delay=1.0, leave=False)
