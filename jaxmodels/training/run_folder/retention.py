"""Which of a run's checkpoints are kept."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from orbax.checkpoint import checkpoint_managers


class Best(NamedTuple):
    step: int
    loss: float
    data: str
    """The fingerprint of the validation data, since losses on other data do not compare."""


@dataclass
class Retention(checkpoint_managers.PreservationPolicy):
    """Keeps the latest checkpoints, and always the best."""

    latest: int
    best: Best | None = None
    pinned: Collection[int] = ()
    """The steps at which the run had once finished, on which other runs may stand."""

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = {*sorted(steps)[-self.latest :], *self.pinned}
        if self.best:
            kept.add(self.best.step)
        return [step in kept for step in steps]
