"""The settings that only one objective has. Each class here is one choice of `--objective`."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxmodels.errors import InputError
from jaxmodels.training.config.base import (
    Count,
    Location,
    NonNegative,
    OneOrSeveral,
    Positive,
    Section,
    expects,
    setting,
)

SMALLEST_GROUP = 2


class ObjectiveConfig(Section):
    name: ClassVar[str]
    """The value of `--objective`, and its key in `training/objectives/__init__.py`."""
    full_learning_rate: ClassVar[float] = 2e-5
    lora_learning_rate: ClassVar[float] = 2e-4


def _checked_loss(loss: Any) -> Any:
    if not callable(loss):
        raise InputError(f"`loss` is {loss!r}. Give a function of the module and a batch, or use `loss_type`.")
    return loss


class SFTConfig(ObjectiveConfig):
    """Supervised training, which is the only objective of the models that are no language models."""

    name = "sft"

    load_balancing: NonNegative | None = setting(None, "With experts, that loss's weight, such as 0.001.")
    loss: Annotated[Callable[..., Any], BeforeValidator(_checked_loss)] | None = setting(None)
    """The user's own function, in place of the cross-entropy."""

    @model_validator(mode="after")
    def _has_one_loss(self) -> Self:
        if self.load_balancing and self.loss:
            raise InputError("--load-balancing adds to the built-in loss, which yours replaces. Give one of the two.")
        return self


class DPOConfig(ObjectiveConfig):
    name = "dpo"
    # Preferences and rewards move a model a long way with each step.
    full_learning_rate = 1e-6
    lora_learning_rate = 1e-5

    beta: Annotated[Positive, expects("a number above 0, such as 0.1")] = setting(
        0.1, "How closely to keep to the first weights."
    )
    loss_type: Literal["sigmoid", "ipo"] = setting("sigmoid", "DPO's own loss, or IPO's.")


class GRPOConfig(ObjectiveConfig):
    name = "grpo"
    full_learning_rate = DPOConfig.full_learning_rate
    lora_learning_rate = DPOConfig.lora_learning_rate

    beta: NonNegative = setting(0.04, "The weight of the KL divergence from the first weights.")
    reward: OneOrSeveral = setting((), "FILE.py:FUNCTION, exact-match, json or wer. Several are added.", multiple=True)
    """Names of rewards, or in Python the functions themselves."""
    num_generations: Annotated[
        int, Field(strict=True, ge=SMALLEST_GROUP), expects(f"a whole number of at least {SMALLEST_GROUP}")
    ] = setting(SMALLEST_GROUP, "The replies to each prompt.", shown_default="up to 8")
    max_new_tokens: Count = setting(256, "The longest reply.")
    temperature: Positive = setting(1.0, "The temperature to sample at.")


class DistillationConfig(ObjectiveConfig):
    name = "distill"

    beta: Annotated[
        float,
        Field(strict=True, ge=0, le=1),
        expects("0 for the forward KL, 1 for the reverse, or a number between them"),
    ] = setting(0.0, "0 is the forward KL, and 1 the reverse.")
    temperature: Positive = setting(1.0, "The temperature of both distributions.")
    teacher: Location | None = setting(None, "A model with the same tokenizer.", metavar="CKPT")


OBJECTIVE_CONFIGS: dict[str, type[ObjectiveConfig]] = {
    config.name: config for config in (SFTConfig, DPOConfig, GRPOConfig, DistillationConfig)
}
