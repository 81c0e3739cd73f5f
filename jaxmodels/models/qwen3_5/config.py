"""Qwen3.5's sizes, read from transformers' config.json."""

import math
from dataclasses import dataclass

from jaxmodels.layers.specs import AttentionSpec, DeltaSpec
from jaxmodels.models.common.config import (
    FULL,
    DecoderConfig,
    LanguageConfig,
    head_counts,
    layer_types,
    plain_rope_theta,
    read_experts,
)
from jaxmodels.settings import Settings

WITH_TOWER = {"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}
"""transformers' class for each `model_type` that has a tower."""


@dataclass(frozen=True)
class TextConfig(DecoderConfig):
    """The decoder's config. With experts, `intermediate_size` is the shared expert's."""

    rotary_axes: tuple[int, ...]
    """For each frequency of M-RoPE, whether it follows time (0), the row (1) or the column (2)."""


@dataclass(frozen=True)
class VisionConfig:
    hidden_size: int
    intermediate_size: int
    heads: int
    depth: int
    patch: int
    frames: int
    """How many frames make up a patch."""
    merge: int
    """How many patches lie along the side of a token."""
    positions_side: int
    """The side of the square grid of position embeddings."""
    rope_theta: float
    placeholder_ids: tuple[int, int]
    """The placeholder ids of an image and of a video."""
    enclosure: tuple[int, int]
    """The ids that open and close a picture."""


@dataclass(frozen=True)
class QwenConfig(LanguageConfig):
    decoder: TextConfig | None
    vision: VisionConfig | None
    text_only: bool = False


def read_config(settings: Settings) -> QwenConfig:
    text_only = settings.text("model_type").endswith("_text")
    decoder = _read_text(settings if text_only else settings.section("text_config"), settings)
    has_tower = "vision_config" in settings and not text_only
    vision = _read_vision(settings, decoder.hidden_size) if has_tower else None
    placeholder_ids = vision.placeholder_ids if vision else ()
    return QwenConfig(decoder.hidden_size, decoder, vision, text_only, placeholder_ids=placeholder_ids)


def _read_text(text: Settings, top_level: Settings) -> TextConfig:
    text.require_one_of("hidden_act", "silu")
    text.require_one_of("attention_bias", False)
    text.require_one_of("attn_output_gate", True)
    text.require_one_of("mlp_only_layers", [])
    hidden_size = text.integer("hidden_size")
    depth = text.integer("num_hidden_layers")
    eps = text.number("rms_norm_eps", 1e-6)
    rope = text.section("rope_parameters") or text.section("rope_scaling")
    rope.require_one_of("mrope_interleaved", True)
    head_dim = text.integer("head_dim", 256)
    theta = plain_rope_theta(text, rope, "rope_theta", 1e7)
    fraction = rope.number("partial_rotary_factor", text.number("partial_rotary_factor", 0.25))
    sections = rope.list_of("mrope_section", int, [11, 11, 10], count=3)
    heads, kv_heads = head_counts(text, None, None)
    attention = AttentionSpec(hidden_size, heads, kv_heads, head_dim, theta, norm_eps=eps, norm_offset=1, gated=True)
    delta = DeltaSpec(
        hidden_size,
        key_heads=text.integer("linear_num_key_heads"),
        value_heads=text.integer("linear_num_value_heads"),
        key_size=text.integer("linear_key_head_dim"),
        value_size=text.integer("linear_value_head_dim"),
        kernel=text.integer("linear_conv_kernel_dim"),
        norm_eps=eps,
    )
    if delta.value_heads % delta.key_heads:
        text.refuse("linear_num_value_heads", f"a multiple of the {delta.key_heads} key heads")
    types = layer_types(text, depth, text.integer("full_attention_interval", 4), "linear_attention")
    experts = read_experts(text, "num_experts_per_tok") if "moe" in top_level.text("model_type") else None
    if experts:
        text.require_one_of("norm_topk_prob", True)
    mlp_size_key = "shared_expert_intermediate_size" if experts else "intermediate_size"
    return TextConfig(
        vocab_size=text.integer("vocab_size"),
        hidden_size=hidden_size,
        max_position_embeddings=text.integer("max_position_embeddings", 32_768),
        norm_eps=eps,
        attention=tuple(attention if kind == FULL else delta for kind in types),
        intermediate_size=(text.integer(mlp_size_key),) * depth,
        experts=experts,
        rotary_axes=_rotary_axes(sections, frequency_count=int(head_dim * fraction) // 2),
        tied_head=top_level.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False)),
    )


def _rotary_axes(sections: tuple[int, ...], frequency_count: int) -> tuple[int, ...]:
    """Interleaves the axes. Once an axis has had as many frequencies as its section says, time takes its turns."""
    axes = []
    for frequency in range(frequency_count):
        turn, axis = divmod(frequency, 3)
        axes.append(axis if turn < sections[axis] else 0)
    return tuple(axes)


def _read_vision(settings: Settings, text_hidden_size: int) -> VisionConfig:
    vision = settings.section("vision_config")
    vision.require_one_of("hidden_act", "gelu_pytorch_tanh")
    vision.require_one_of("deepstack_visual_indexes", [])
    if vision.integer("out_hidden_size") != text_hidden_size:
        vision.refuse("out_hidden_size", f"the decoder's width, {text_hidden_size}")
    hidden_size = vision.integer("hidden_size", 1152)
    heads = vision.integer("num_heads", 16)
    if hidden_size % (4 * heads):
        vision.refuse("num_heads", f"a divisor of a quarter of the width, {hidden_size}")
    position_count = vision.integer("num_position_embeddings", 2304)
    side = math.isqrt(position_count)
    if side**2 != position_count:
        vision.refuse("num_position_embeddings", "a square number")
    return VisionConfig(
        hidden_size=hidden_size,
        intermediate_size=vision.integer("intermediate_size", 4304),
        heads=heads,
        depth=vision.integer("depth", 27),
        patch=vision.integer("patch_size", 16),
        frames=vision.integer("temporal_patch_size", 2),
        merge=vision.integer("spatial_merge_size", 2),
        positions_side=side,
        rope_theta=vision.section("rope_parameters").number("rope_theta", 1e4),
        placeholder_ids=(settings.integer("image_token_id", 248_056), settings.integer("video_token_id", 248_057)),
        enclosure=(
            settings.integer("vision_start_token_id", 248_053),
            settings.integer("vision_end_token_id", 248_054),
        ),
    )
