"""What an adapter does to the embedding matrix and the output head, which may come apart or gain rows."""

from dataclasses import replace

from jaxmodels.checkpoint.read.peft.contents import EMBEDDING, HEAD, Adapter
from jaxmodels.checkpoint.read.vocabulary import with_text_settings
from jaxmodels.models.common.config import GemmaDecoderConfig, LanguageConfig, ModelConfig
from jaxmodels.models.tables.links import WeightTable
from jaxmodels.settings import Settings


def with_saved_vocabulary(settings: Settings, config: ModelConfig, adapter: Adapter) -> Settings:
    """Takes the vocabulary's size from a saved embedding matrix, which has grown if tokens were added for training."""
    # A Gemma's per-layer embeddings would have grown too, and PEFT does not save those.
    if not isinstance(config, LanguageConfig) or not config.decoder or isinstance(config.decoder, GemmaDecoderConfig):
        return settings
    for name, tensor in adapter.tensors.items():
        if ".embed_tokens." in name and name.endswith(".weight") and tensor.shape:
            vocab_size = tensor.shape[0]
            if vocab_size != config.decoder.vocab_size:
                return with_text_settings(settings, {"vocab_size": vocab_size})
            break
    return settings


def with_head_settled(settings: Settings, table: WeightTable, adapter: Adapter) -> tuple[Settings, Adapter, bool]:
    """Gives each end of a tied head the tensor that it has in PEFT, and tells whether the two have come apart.

    In PEFT, `modules_to_save` and LoRA act on one end only, but any other tensor goes into the shared weight.
    """
    ends = {link.variable: link for link in table if link.variable in (EMBEDDING, HEAD)}
    if HEAD not in ends or not ends[HEAD].unused:
        return settings, adapter, False
    on_ends = [whole for whole in adapter.wholes if whole.link.variable in ends]
    saved = {whole.link.variable: whole for whole in on_ends if whole.module}
    shared = next((whole for whole in on_ends if not whole.module), None)
    if saved and adapter.config.keeps_head_tied:
        module = ends[EMBEDDING].name.removesuffix(".weight")
        shared = replace(saved.get(EMBEDDING) or saved[HEAD], module=module)
        saved = {}
    is_untied = bool(saved) or any(factors.link.variable in ends for factors in adapter.factors)
    wholes = [whole for whole in adapter.wholes if whole.link.variable not in ends]
    for end in list(ends) if is_untied else [EMBEDDING]:
        if whole := saved.get(end, shared):
            wholes.append(replace(whole, link=ends[end]))
    settings = with_text_settings(settings, {"tie_word_embeddings": False}) if is_untied else settings
    return settings, replace(adapter, wholes=wholes), is_untied
