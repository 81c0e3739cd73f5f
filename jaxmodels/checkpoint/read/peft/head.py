"""What an adapter does to the token table and the output head, which may come apart or gain rows."""

from dataclasses import replace
from typing import Any

from jaxmodels.checkpoint.read.peft.contents import EMBEDDING, HEAD, Adapter
from jaxmodels.models.common.config import GemmaDecoderConfig, LanguageConfig, ModelConfig
from jaxmodels.models.tables.links import WeightTable
from jaxmodels.settings import Settings


def with_saved_vocabulary(settings: Settings, config: ModelConfig, adapter: Adapter) -> Settings:
    """Takes the vocabulary's size from a saved token table, which has grown if tokens were added for training."""
    # A Gemma's per-layer table would have grown too, and PEFT does not save that.
    if not isinstance(config, LanguageConfig) or not config.decoder or isinstance(config.decoder, GemmaDecoderConfig):
        return settings
    tables = (each for name, each in adapter.tensors.items() if ".embed_tokens." in name and name.endswith(".weight"))
    rows = next((table.shape[0] for table in tables if table.shape), config.decoder.vocab_size)
    return settings if rows == config.decoder.vocab_size else _updated(settings, {"vocab_size": rows})


def with_head_settled(settings: Settings, table: WeightTable, adapter: Adapter) -> tuple[Settings, Adapter, bool]:
    """Gives each end of a tied head the tensor that it has in PEFT, and tells whether the two have come apart.

    There `modules_to_save` and LoRA act on one end only, but any other tensor goes into the weight that both share.
    """
    ends = {link.variable: link for link in table if link.variable in (EMBEDDING, HEAD)}
    if HEAD not in ends or not ends[HEAD].unused:
        return settings, adapter, False
    on_ends = [each for each in adapter.wholes if each.link.variable in ends]
    own = {each.link.variable: each for each in on_ends if each.module}
    shared = next((each for each in on_ends if not each.module), None)
    if own and adapter.config.keeps_head_tied:
        module = ends[EMBEDDING].name.removesuffix(".weight")
        shared = replace(own.get(EMBEDDING) or own[HEAD], module=module)
        own = {}
    untied = bool(own) or any(each.link.variable in ends for each in adapter.factors)
    wholes = [each for each in adapter.wholes if each.link.variable not in ends]
    for end in ends if untied else [EMBEDDING]:
        if whole := own.get(end, shared):
            wholes.append(replace(whole, link=ends[end]))
    settings = _updated(settings, {"tie_word_embeddings": False}) if untied else settings
    return settings, replace(adapter, wholes=wholes), untied


def _updated(settings: Settings, values: dict[str, Any]) -> Settings:
    if "text_config" not in settings:
        return settings.updated(values)
    outer = {key: value for key, value in values.items() if key in settings or key == "tie_word_embeddings"}
    return settings.updated(outer | {"text_config": settings.section("text_config").updated(values).values})
