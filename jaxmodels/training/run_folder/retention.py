"""Which of a run's checkpoints are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
    pinned: set[int] = field(default_factory=set)
    """The steps at which the run had once finished or stopped, and those that were best on other validation data."""

    def set_best(self, best: Best | None) -> None:
        if self.best and best and best.data != self.best.data:
            self.pinned.add(self.best.step)
        self.best = best

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        kept = {*sorted(steps)[-self.latest :], *self.pinned}
        if self.best:
            kept.add(self.best.step)
        return [step in kept for step in steps]
