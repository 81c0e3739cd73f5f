from dataclasses import dataclass

from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.models.decoder_config import DecoderConfig, head_counts, plain_rope_theta
from jaxmodels.settings import Settings


@dataclass(frozen=True)
class LlamaConfig:
    decoder: DecoderConfig
    tied_head: bool


def read_config(settings: Settings) -> LlamaConfig:
    settings.only("hidden_act", "silu")
    settings.only("attention_bias", False)
    settings.only("mlp_bias", False)
    width, depth = settings.integer("hidden_size"), settings.integer("num_hidden_layers")
    heads, kv_heads = head_counts(settings, None, None)
    theta = plain_rope_theta(settings, settings.section("rope_parameters"), "rope_theta", 1e4)
    decoder = DecoderConfig(
        vocabulary=settings.integer("vocab_size"),
        width=width,
        context=settings.integer("max_position_embeddings", 2048),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        attention=(AttentionSpec(width, heads, kv_heads, settings.integer("head_dim", width // heads), theta),) * depth,
        hidden=(settings.integer("intermediate_size"),) * depth,
    )
    return LlamaConfig(decoder, settings.flag("tie_word_embeddings", False))
