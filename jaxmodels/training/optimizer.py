"""AdamW with clipping and a schedule, or the user's own optimiser."""

from typing import Any

import jax
import numpy as np
import optax

from jaxmodels.layers.specs import LORA_A, LORA_B
from jaxmodels.training.config.training import OptimizerConfig

_DECAYED = ("w", "kernel", LORA_A, LORA_B)
_COSINE_FINAL_FRACTION = 0.1


def make_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    peak = config.learning_rate
    warmup = config.warmup_steps
    first = peak / (warmup + 1)
    if config.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(first, peak, warmup, steps, peak * _COSINE_FINAL_FRACTION)
    last = 0.0 if config.schedule == "linear" else peak
    stages = [optax.linear_schedule(first, peak, warmup), optax.linear_schedule(peak, last, steps - warmup)]
    return optax.join_schedules(stages, [warmup])


def make_optimizer(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    if config.custom:
        return config.custom
    adamw = optax.adamw(schedule, b2=0.99, weight_decay=config.weight_decay, mask=_decay_mask)
    return optax.chain(optax.clip_by_global_norm(config.max_grad_norm), adamw)


def name_of_optimizer(optimizer: optax.GradientTransformation) -> str:
    """Names an optimiser by the types of its state, as in "ScaleByAdamState, EmptyState"."""
    state = jax.eval_shape(optimizer.init, {"w": np.zeros((1, 1), np.float32)})
    named_tuples = jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "_fields"))
    return ", ".join(type(node).__name__ for node in named_tuples)


def _decay_mask(weights: dict[str, Any]) -> dict[str, bool]:
    return {name: name.rpartition(".")[2] in _DECAYED for name in weights}
