"""The settings of a run. None may change when it resumes; the devices and how often it saves may."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import NoReturn

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.layers.specs import Quant

_LEAST_COUNTS = {"steps": 1, "batch_size": 1, "warmup_steps": 0, "sequence_length": 1, "lora_rank": 0, "seed": 0}
_LARGEST = float(np.finfo(np.float32).max)
# NaN fails every comparison, so none of these lets it through.
_REAL_NUMBERS = {
    "learning_rate": (lambda value: 0 < value <= _LARGEST, "a finite number above 0"),
    "lora_alpha": (lambda value: 0 < value <= _LARGEST, "a finite number above 0"),
    "weight_decay": (lambda value: 0 <= value <= _LARGEST, "a finite number of at least 0"),
    "max_grad_norm": (lambda value: value > 0, "a number above 0, or inf for no clipping"),
}


@dataclass(frozen=True)
class Recipe:
    """A new field's default must be what runs did without it, since that is how their older records are read."""

    steps: int
    train: tuple[str, ...]
    dtype: str
    quant: Quant
    batch_size: int = 8
    learning_rate: float = 2e-4
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    sequence_length: int | None = None
    pack: bool = True
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_targets: tuple[str, ...] = ()
    from_scratch: bool = False
    seed: int = 0
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, least in _LEAST_COUNTS.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, Integral) and int(value) >= least):
                _refuse(name, value, f"a whole number of at least {least}")
        for name, (is_allowed, wanted) in _REAL_NUMBERS.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, Real) and is_allowed(value)):
                _refuse(name, value, wanted)
        if not self.lora_rank and (self.lora_targets or self.lora_alpha):
            raise InputError("--lora-targets and --lora-alpha need --lora-rank.")
        if self.quant == "int8" and not self.lora_rank:
            raise InputError("Int8 weights cannot be trained. Add --lora-rank, or use --quant fake on a float model.")
        if self.from_scratch and self.lora_rank:
            raise InputError("LoRA would leave the random weights of --from-scratch as they are. Give one of the two.")
        if self.warmup_steps >= self.steps:
            raise InputError(f"--warmup-steps is {self.warmup_steps}. Give fewer than the {self.steps} steps.")


def _refuse(name: str, value: object, wanted: str) -> NoReturn:
    raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give {wanted}.")
