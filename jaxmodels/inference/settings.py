"""How to generate one reply: the checkpoint's generation_config.json, and over that the caller's options."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from jaxmodels.checkpoint.sidecars import TEMPLATE_DEFAULTS
from jaxmodels.errors import InputError
from jaxmodels.inference.sampling import Sampling
from jaxmodels.progress import log
from jaxmodels.settings import Settings

MAX_NEW_TOKENS = 256
MAX_NEW_TOKENS_WITH_REASONING = 4096

_NUMBERS = ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_HONOURED = (*_NUMBERS, "do_sample", "temperature", "top_k", "max_new_tokens", "stop_strings", "suppress_tokens")
# The checkpoint reads the stop tokens, and the rest cannot change a reply.
_NOT_SAMPLING = (
    *("eos_token_id", "bos_token_id", "pad_token_id"),
    *("transformers_version", "_from_model_config", "use_cache", "cache_implementation", TEMPLATE_DEFAULTS),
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

    @classmethod
    def read(cls, config: Settings, vocabulary: int) -> Self:
        """Reads a generation_config.json, and names the options in it that have no effect."""
        others = (key for key in config.values if key not in (*_HONOURED, *_NOT_SAMPLING))
        if ignored := [key for key in others if key in config and config.values[key] is not False]:
            log.warning("%s: jaxmodels ignores %s.", config.source, ", ".join(ignored))
        suppressed = config.list_of("suppress_tokens", int, [])
        if not all(0 <= token < vocabulary for token in suppressed):
            config.refuse("suppress_tokens", f"a list of the model's token ids, which are below {vocabulary}")
        sampling = Sampling(
            temperature=config.number("temperature", 1) if config.flag("do_sample", False) else 0.0,
            top_k=config.integer("top_k", 0, least=0),
            **{name: config.number(name) for name in _NUMBERS if name in config},
        )
        return cls(
            sampling,
            config.integer("max_new_tokens", MAX_NEW_TOKENS),
            config.list_of("stop_strings", str, []),
            dict.fromkeys(suppressed, -math.inf),
        )

    def updated(self, options: Mapping[str, Any]) -> Self:
        """Applies and checks the options that concern generation. One that is None keeps its default."""
        given = {name: value for name, value in options.items() if value is not None}
        sampling = self.sampling._replace(**{name: given[name] for name in Sampling._fields if name in given})
        stop = (given["stop"],) if isinstance(given.get("stop"), str) else tuple(given.get("stop", self.stop))
        if not all(isinstance(each, str) and each for each in stop):
            raise InputError("A stop string is empty, or is not text. Give the text at which a reply should end.")
        if (max_new_tokens := given.get("max_new_tokens", self.max_new_tokens)) < 1:
            raise InputError(f"max-new-tokens is {max_new_tokens}. Give at least 1.")
        return replace(self, sampling=sampling.checked(), max_new_tokens=int(max_new_tokens), stop=stop)
