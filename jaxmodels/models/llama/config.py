"""Llama's sizes, read from transformers' config.json."""

from dataclasses import dataclass

import numpy as np

from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.models.common.config import LanguageConfig, SoftmaxDecoderConfig, head_counts
from jaxmodels.settings import Settings


@dataclass(frozen=True)
class LlamaConfig(LanguageConfig):
    decoder: SoftmaxDecoderConfig


def read_config(settings: Settings) -> LlamaConfig:
    settings.require_one_of("hidden_act", "silu")
    settings.require_one_of("attention_bias", False)
    settings.require_one_of("mlp_bias", False)
    hidden_size = settings.integer("hidden_size")
    depth = settings.integer("num_hidden_layers")
    heads, kv_heads = head_counts(settings, None, None)
    head_dim = settings.integer("head_dim", hidden_size // heads)
    parameters = settings.section("rope_parameters")
    rope = settings.section("rope_scaling") or parameters
    rope.require_one_of("rope_type", "default", "llama3")
    rope.require_one_of("type", "default")
    theta = parameters.number("rope_theta", settings.number("rope_theta", 1e4))
    rope_factors = _llama3_rope_factors(rope, theta, head_dim) if rope.text("rope_type", "") == "llama3" else ()
    attention = AttentionSpec(hidden_size, heads, kv_heads, head_dim, theta, rope_factors=rope_factors)
    decoder = SoftmaxDecoderConfig(
        vocab_size=settings.integer("vocab_size"),
        hidden_size=hidden_size,
        max_position_embeddings=settings.integer("max_position_embeddings", 2048),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        attention=(attention,) * depth,
        intermediate_size=(settings.integer("intermediate_size"),) * depth,
        tied_head=settings.flag("tie_word_embeddings", False),
    )
    return LlamaConfig(hidden_size, decoder)


def _llama3_rope_factors(rope: Settings, theta: float, head_dim: int) -> tuple[float, ...]:
    """Returns Llama 3's RoPE scaling, which divides low frequencies by `factor` and leaves high ones as they are."""
    wavelengths = 2 * np.pi * theta ** (np.arange(0, head_dim, 2) / head_dim)
    turns = rope.integer("original_max_position_embeddings") / wavelengths
    bounds = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    factor = rope.number("factor")
    if not factor >= 1:
        rope.refuse("factor", "at least 1")
    multipliers = np.interp(turns, bounds, (1 / factor, 1))
    return tuple((1 / multipliers).tolist())
