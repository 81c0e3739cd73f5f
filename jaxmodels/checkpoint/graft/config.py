"""Rewrites the config and the quantisation settings of a text-only export that gains a tower."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.models.common.family import Family
from jaxmodels.settings import Settings

_ONLY_AT_THE_TOP = ("architectures", "quantization", "quantization_config", "transformers_version")
_ALSO_AT_THE_TOP = ("dtype", "torch_dtype", "tie_word_embeddings")
_ABOUT_MEDIA = re.compile(r"(?!bos|eos|pad)\w+_token_(id|index)|\w+_soft_tokens_per_image")
_EXCLUSIONS = ("ignore", "exclude_modules", "modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")
_EXCLUSIONS_OF_METHOD = {"compressed-tensors": "ignore", "modelopt": "ignore", "bitsandbytes": "llm_int8_skip_modules"}


def grafted_config(family: Family, text: Settings, tower: Settings, parts: Collection[str]) -> Settings:
    values = dict(text.values)
    if "text_config" not in text:
        values = {key: values[key] for key in (*_ONLY_AT_THE_TOP, *_ALSO_AT_THE_TOP) if key in values}
        values["text_config"] = dict(text.updated({}, without=_ONLY_AT_THE_TOP).values)
    model_type = text.text("model_type").removesuffix("_text")
    if model_type not in family.architectures:
        raise InputError(
            f"{text.source} describes a {model_type} model, which takes no tower. Give a Qwen3.5 or a Gemma."
        )
    # The export's own ids go with its tokenizer, so they come first.
    ids = {key: value for key, value in tower.values.items() if _ABOUT_MEDIA.fullmatch(key)}
    section_keys = [f"{part}_config" for part in parts]
    sections = {key: tower.values[key] for key in section_keys if key in tower}
    identity = {"model_type": model_type, "architectures": [family.architectures[model_type]]}
    return Settings(ids | values | sections | identity, text.source)


def with_exclusions(
    quantization: Settings, modules: Sequence[str], rename: Callable[[str], str], default_key: str | None = None
) -> dict[str, Any]:
    """Marks the tower as unquantised. Loaders read patterns in different ways, so each module is named in full."""
    default_key = default_key or _EXCLUSIONS_OF_METHOD.get(
        quantization.text("quant_method", ""), "modules_to_not_convert"
    )
    keys = [key for key in _EXCLUSIONS if key in quantization] or [default_key]
    # Once bitsandbytes is given a list, it no longer spares the head by itself.
    default_names = ["lm_head"] if keys == ["llm_int8_skip_modules"] else []
    values = dict(quantization.values)
    for key in keys:
        excluded = [rename(name) for name in quantization.list_of(key, str, default_names)]
        values[key] = list(dict.fromkeys([*excluded, *modules]))
    return values
