"""The defaults and bounds of generation, for the library, the flags and the server. This file imports no JAX."""

import math
from dataclasses import dataclass

from jaxmodels.errors import InputError

DEFAULT_BATCH_SIZE = 8
"""How many prompts a language model answers or scores at once."""
MAX_NEW_TOKENS = 256
MAX_NEW_TOKENS_WITH_REASONING = 4096
CPU_PREFIX_CACHE_GB = 2
PREFIX_CACHE_DIVISOR = 8
"""On an accelerator, the prefix cache may take the memory that the weights leave free, divided by this."""
DEFAULT_SEED = 0
SEED_LIMIT = 2**31
"""Seeds are below this, since the decoding pass takes them as int32."""


@dataclass(frozen=True)
class SamplingOption:
    title: str
    """How an error message names the option."""
    advice: str
    """What an error message asks for."""
    help: str
    minimum: float
    maximum: float | None = None
    is_integer: bool = False
    flag_has_range: bool = True
    """Whether click shows the bounds in the flag's help, and so is the first to check them."""

    def check(self, value: float) -> None:
        fits_maximum = value < math.inf if self.maximum is None else value <= self.maximum
        if not (value >= self.minimum and fits_maximum):
            raise InputError(f"{self.title} is {value}. Give {self.advice}.")


def _penalty(kind: str, minimum: float, maximum: float, neutral: int) -> SamplingOption:
    advice = f"{minimum} to {maximum}; {neutral} is none"
    return SamplingOption(f"The {kind} penalty", advice, f"{neutral} is none.", minimum, maximum, flag_has_range=False)


SAMPLING_OPTIONS = {
    "temperature": SamplingOption("The temperature", "0 for greedy, or a positive number", "0 is greedy.", minimum=0),
    "top_k": SamplingOption(
        "top-k", "0 for no limit, or a positive count", "0 is no limit.", minimum=0, is_integer=True
    ),
    "top_p": SamplingOption("top-p", "a share from 0 to 1", "1 is no limit, and 0 is greedy.", minimum=0, maximum=1),
    "min_p": SamplingOption("min-p", "a share from 0 to 1", "0 is no limit.", minimum=0, maximum=1),
    "repetition_penalty": _penalty("repetition", minimum=0.01, maximum=100, neutral=1),
    "presence_penalty": _penalty("presence", minimum=-100, maximum=100, neutral=0),
    "frequency_penalty": _penalty("frequency", minimum=-100, maximum=100, neutral=0),
}
"""The fields of `Sampling` other than the seed. generation_config.json, the flags and the server all take them."""
