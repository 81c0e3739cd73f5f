"""The objects that a recipe can only name: the rewards, the teacher, and the user's own loss and optimiser."""

from collections.abc import Callable
from dataclasses import dataclass
from os import fspath
from typing import Any, Self

import jax
import numpy as np
import optax

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.rows.cells import listed
from jaxmodels.errors import InputError
from jaxmodels.training.code_fingerprints import Fingerprint, of_function, of_optimizer
from jaxmodels.training.rollouts.rewards import FunctionReward, Reward, name_of, open_reward

_OF_OUR_OPTIMIZER = ("learning_rate", "schedule", "warmup_steps", "weight_decay", "max_grad_norm")


@dataclass(frozen=True)
class Ingredients:
    rewards: tuple[Reward, ...] = ()
    teacher: Checkpoint | None = None
    loss: Callable[..., Any] | None = None
    optimizer: optax.GradientTransformation | None = None

    @classmethod
    def from_settings(cls, settings: dict[str, Any], open_teacher: Callable[[str], Checkpoint]) -> Self:
        """Takes them out of a run's settings, and leaves their names there, which a resume compares."""
        reward, teacher, loss, optimizer = (
            settings.pop(key, None) for key in ("reward", "teacher", "loss", "optimizer")
        )
        rewards = tuple(map(open_reward, reward if isinstance(reward, tuple) else listed(reward)))
        if loss is not None and not callable(loss):
            raise InputError(f"`loss` is {loss!r}. Give a function of the module and a batch, or use `loss_type`.")
        if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(f"`optimizer` is {optimizer!r:.80}. Give one of optax's, such as optax.adamw(1e-4).")
        if optimizer and (given := [name for name in _OF_OUR_OPTIMIZER if settings.get(name) is not None]):
            raise InputError(f"`{given[0]}` is a setting of the usual optimiser. Build it into your own `optimizer`.")
        settings |= {
            "reward": tuple(each.name for each in rewards),
            "teacher": teacher and fspath(teacher),
            "loss": loss and name_of(loss),
            "optimizer": optimizer and _kinds_of_state(optimizer),
        }
        return cls(rewards, open_teacher(fspath(teacher)) if teacher else None, loss, optimizer)

    def fingerprints(self) -> dict[str, Fingerprint]:
        """Describes the user's own code, of which the settings have only the names."""
        found: dict[str, Fingerprint] = {}
        if functions := [each.function for each in self.rewards if isinstance(each, FunctionReward)]:
            found["reward"] = " ".join(map(of_function, functions))
        if self.loss:
            found["loss"] = of_function(self.loss)
        if self.optimizer:
            found["optimizer"] = of_optimizer(self.optimizer)
        return found


def _kinds_of_state(optimizer: optax.GradientTransformation) -> str:
    """Names an optimiser by its state, as in "ScaleByAdamState, EmptyState"."""
    state = jax.eval_shape(optimizer.init, {"w": np.zeros((1, 1), np.float32)})
    return ", ".join(type(each).__name__ for each in jax.tree.leaves(state, lambda node: hasattr(node, "_fields")))
