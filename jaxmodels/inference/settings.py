"""How to generate one reply: the checkpoint's generation_config.json, and over that the caller's options."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from jaxmodels.checkpoint.sidecars import TEMPLATE_DEFAULTS
from jaxmodels.errors import InputError
from jaxmodels.inference.options import MAX_NEW_TOKENS, SAMPLING_OPTIONS
from jaxmodels.inference.sampling import Sampling
from jaxmodels.inference.structured.structure import Structure
from jaxmodels.progress import log
from jaxmodels.settings import Settings

_HONOURED_KEYS = (*SAMPLING_OPTIONS, "do_sample", "max_new_tokens", "stop_strings", "suppress_tokens")
# The checkpoint reads the stop tokens, and the rest cannot change a reply.
_OTHER_KNOWN_KEYS = (
    "eos_token_id",
    "bos_token_id",
    "pad_token_id",
    "transformers_version",
    "_from_model_config",
    "use_cache",
    "cache_implementation",
    TEMPLATE_DEFAULTS,
)


@dataclass(frozen=True)
class GenerationSettings:
    sampling: Sampling = field(default_factory=Sampling)
    max_new_tokens: int = MAX_NEW_TOKENS
    stop: tuple[str, ...] = ()
    """The reply ends where its answer would hold one of these strings."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each position."""
    structure: Structure = field(default_factory=Structure)

    @classmethod
    def read(cls, config: Settings, vocab_size: int) -> Self:
        """Reads a generation_config.json, and names the options in it that have no effect."""
        unknown_keys = [key for key in config.values if key not in (*_HONOURED_KEYS, *_OTHER_KNOWN_KEYS)]
        if ignored := [key for key in unknown_keys if key in config and config.values[key] is not False]:
            log.warning("%s: jaxmodels ignores %s.", config.source, ", ".join(ignored))
        suppressed = config.list_of("suppress_tokens", int, [])
        if not all(0 <= token < vocab_size for token in suppressed):
            config.refuse("suppress_tokens", f"a list of the model's token ids, which are below {vocab_size}")
        return cls(
            sampling=_read_sampling(config),
            max_new_tokens=config.integer("max_new_tokens", MAX_NEW_TOKENS),
            stop=config.list_of("stop_strings", str, []),
            logit_bias=dict.fromkeys(suppressed, -math.inf),
        )

    def updated(self, options: Mapping[str, Any]) -> Self:
        """Applies and checks the options that concern generation. One that is None keeps its default."""
        overrides = {name: value for name, value in options.items() if value is not None}
        sampling = self.sampling._replace(**{name: overrides[name] for name in Sampling._fields if name in overrides})
        stop = overrides.get("stop", self.stop)
        stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise InputError("A stop string is empty, or is not text. Give the text at which a reply should end.")
        max_new_tokens = overrides.get("max_new_tokens", self.max_new_tokens)
        if max_new_tokens < 1:
            raise InputError(f"max-new-tokens is {max_new_tokens}. Give at least 1.")
        return replace(
            self,
            sampling=sampling.checked(),
            max_new_tokens=int(max_new_tokens),
            stop=stop,
            structure=Structure.of(overrides),
        )


def _read_sampling(config: Settings) -> Sampling:
    values = {
        "temperature": config.number("temperature", 1) if config.flag("do_sample", False) else 0.0,
        "top_k": config.integer("top_k", 0, least=0),
    }
    for name in SAMPLING_OPTIONS:
        if name not in values and name in config:
            values[name] = config.number(name)
    return Sampling(**values)
