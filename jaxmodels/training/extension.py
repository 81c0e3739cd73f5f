"""The length of a run, and what follows when `--resume` changes that or the learning rate."""

import math
from collections.abc import Mapping
from typing import Any

from jaxmodels.progress import log
from jaxmodels.training.config.objectives import GRPOConfig
from jaxmodels.training.config.training import OptimizerConfig, TrainingConfig
from jaxmodels.training.optimizer import make_schedule


def with_length(config: TrainingConfig, per_epoch: int, recorded: Mapping[str, Any]) -> TrainingConfig:
    """Turns epochs into steps, now that the data is counted. `recorded` has the last job's settings, if any."""
    if recorded.get("epochs") and recorded["epochs"] != config.epochs:
        config = _keeping_last_padding(config, per_epoch, recorded)
    if not config.epochs:
        return config
    rows = config.batch.rows_for(config.total_sequences(per_epoch))
    return config.with_steps(math.ceil(rows / config.batch.size))


def announce_new_rate(config: TrainingConfig, recorded: Mapping[str, Any], step: int) -> None:
    """The schedule is always that of the run's whole length, so the rate jumps where that or its peak has changed."""
    if not (step and recorded) or config.optimizer.custom:
        return
    before = float(make_schedule(OptimizerConfig.from_keywords(recorded), recorded["steps"])(step - 1))
    schedule = make_schedule(config.optimizer, config.steps)
    if not math.isclose(before, float(schedule(step - 1)), rel_tol=1e-6):
        log.info("The learning rate was %.3g at step %d, and goes on at %.3g.", before, step, schedule(step))


def _keeping_last_padding(config: TrainingConfig, per_epoch: int, recorded: Mapping[str, Any]) -> TrainingConfig:
    """Notes the padding of what was the last batch, if the run now goes past it."""
    batch = config.batch
    sequences = config.replace(epochs=recorded["epochs"]).total_sequences(per_epoch)
    if isinstance(config.objective, GRPOConfig):  # Later batches must still hold whole groups.
        group_size = config.objective.num_generations
        sequences = math.ceil(sequences / group_size) * group_size
    rows = recorded["steps"] * batch.size - batch.rows_for(sequences)
    earlier = tuple((before, count) for before, count in batch.padding if before < sequences)
    if rows <= 0 or config.total_sequences(per_epoch) <= sequences:
        return config
    return config.replace(batch=batch.replace(padding=(*earlier, (sequences, rows))))
