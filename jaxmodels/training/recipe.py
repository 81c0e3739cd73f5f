"""The settings of a run. None may change when it resumes; the devices and how often it saves may."""

import math
from dataclasses import dataclass

from jaxmodels.errors import InputError
from jaxmodels.layers.specs import Quant


@dataclass(frozen=True)
class Recipe:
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
        counts = (self.steps, self.batch_size, self.sequence_length or 1, self.lora_rank + 1, self.seed + 1)
        if min(counts) < 1 or not 0 < self.learning_rate < math.inf:
            raise InputError("Steps, sizes and the learning rate must be positive, and the seed at least 0.")
        if not self.lora_rank and (self.lora_targets or self.lora_alpha):
            raise InputError("--lora-targets and --lora-alpha need --lora-rank.")
        if self.quant == "int8" and not self.lora_rank:
            raise InputError("Int8 weights cannot be trained. Add --lora-rank, or use --quant fake on a float model.")
        if self.from_scratch and self.lora_rank:
            raise InputError("LoRA would leave the random weights of --from-scratch as they are. Give one of the two.")
        if self.warmup_steps >= self.steps:
            raise InputError(f"--warmup-steps is {self.warmup_steps}. Give fewer than the {self.steps} steps.")
