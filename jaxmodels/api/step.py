"""The public `Step`, which the user's callbacks get."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxmodels.api.model import Model
from jaxmodels.errors import InputError
from jaxmodels.parallel import hosts
from jaxmodels.training.callbacks import Callback, StepEnd
from jaxmodels.training.state import TrainerState


class Step:
    """A step of `finetune` that has just ended, and is not yet logged or saved."""

    def __init__(self, state: TrainerState, metrics: dict[str, Any]) -> None:
        self._state = state
        self._wants_stop = False
        self.number: int = state.step
        """It counts from 1, over all of a run's jobs."""
        self.metrics = metrics
        """The step's line of `metrics.jsonl`. What you add to it is logged too."""

    @functools.cached_property
    def model(self) -> Model:
        """The model with this step's weights. The next step overwrites them, so use it only inside the callback."""
        return Model(self._state.runner(with_idle_towers=True))

    def stop(self) -> None:
        """Saves this step, and ends the run."""
        self._wants_stop = True


class UserCallbacks(Callback):
    def __init__(self, functions: Sequence[Callable[[Step], object]]) -> None:
        self._functions = functions

    def needs_weights_after(self, state: TrainerState, step: int) -> bool:
        return True

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        step = Step(state, end.metrics)
        error = None
        try:
            for function in self._functions:
                function(step)
        except Exception as raised:  # The weights are sound, so the step is saved before this is raised.
            error = raised
        # One host's callback may stop or fail alone, and all hosts must save together.
        reports = hosts.gather({"stops": step._wants_stop, "error": repr(error) if error else None})
        if errors := [report["error"] for report in reports if report["error"]]:
            state.stop(error or InputError(f"A callback failed on another host: {errors[0]}"))
        elif any(report["stops"] for report in reports):
            state.stop()
