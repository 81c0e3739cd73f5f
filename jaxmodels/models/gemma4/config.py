"""Gemma 4's sizes. A key that config.json leaves out takes transformers' default."""

import math
from dataclasses import dataclass

from jaxmodels.layers.specs import AttentionSpec, ConformerSpec
from jaxmodels.models.common.config import (
    FULL,
    SLIDING,
    GemmaDecoderConfig,
    LanguageConfig,
    head_counts,
    kv_sources,
    layer_types,
    plain_rope_theta,
    read_experts,
)
from jaxmodels.settings import Settings

# 12B is "unified": its pictures and sound go into the decoder through a projection, with no tower.
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}


@dataclass(frozen=True)
class Markers:
    """The ids that open a medium in a prompt, stand for its soft tokens and close it."""

    begin: int
    placeholder_id: int
    end: int


@dataclass(frozen=True)
class Gemma4DecoderConfig(GemmaDecoderConfig):
    bidirectional_pictures: bool
    """Whether a picture's tokens all see each other in the sliding layers."""


@dataclass(frozen=True)
class VisionTower:
    attention: AttentionSpec
    intermediate_size: int
    depth: int
    standardize: bool


@dataclass(frozen=True)
class VisionConfig:
    tower: VisionTower | None
    hidden_size: int
    patch: int
    pool: int
    position_count: int
    """How many position embeddings each of the two axes has."""
    norm_eps: float
    image: Markers
    video: Markers

    @property
    def token_side(self) -> int:
        """The side of the square of pixels that becomes one token."""
        return self.patch * self.pool


@dataclass(frozen=True)
class AudioConfig:
    tower: ConformerSpec | None
    output_size: int
    """Without a tower, this is how many samples make a token."""
    norm_eps: float
    markers: Markers


@dataclass(frozen=True)
class Gemma4Config(LanguageConfig):
    decoder: Gemma4DecoderConfig | None
    vision: VisionConfig | None
    audio: AudioConfig | None
    picture_placeholder_ids: tuple[int, ...] = ()
    text_only: bool = False
    unified: bool = False


def read_config(settings: Settings) -> Gemma4Config:
    kind = settings.text("model_type")
    unified = kind.startswith("gemma4_unified")
    text_only = kind.endswith("_text")
    text = settings if text_only else settings.section("text_config")
    if unified:
        text = text.updated({**_UNIFIED_DEFAULTS, **text.values, "hidden_size_per_layer_input": 0})
    decoder = _read_text(text, settings.flag("tie_word_embeddings", True))
    if text_only:
        return Gemma4Config(decoder.hidden_size, decoder, None, None, text_only=True, unified=unified)
    begin = settings.integer("boi_token_id", 255_999)
    end = settings.integer("eoi_token_id", 258_882)
    image = Markers(begin, settings.integer("image_token_id", 258_880), end)
    video = Markers(begin, settings.integer("video_token_id", 258_884), end)
    audio = Markers(
        settings.integer("boa_token_id", 256_000),
        settings.integer("audio_token_id", 258_881),
        settings.integer("eoa_token_index", 258_883),
    )
    vision_config = None
    if "vision_config" in settings:
        read_vision = _read_patches if unified else _read_vision
        vision_config = read_vision(settings.section("vision_config"), image, video)
    audio_config = None
    if "audio_config" in settings:
        read_audio = _read_waveform if unified else _read_audio
        audio_config = read_audio(settings.section("audio_config"), audio)
    return Gemma4Config(
        decoder.hidden_size,
        decoder,
        vision_config,
        audio_config,
        picture_placeholder_ids=(image.placeholder_id, video.placeholder_id),
        placeholder_ids=(image.placeholder_id, video.placeholder_id, audio.placeholder_id),
        unified=unified,
    )


def _read_text(text: Settings, tied_head: bool) -> Gemma4DecoderConfig:
    text.require_one_of("hidden_activation", "gelu_pytorch_tanh")
    text.require_one_of("use_bidirectional_attention", None, "vision")
    text.require_one_of("pad_token_id", 0)
    text.require_one_of("attention_bias", False)
    hidden_size = text.integer("hidden_size", 2304)
    depth = text.integer("num_hidden_layers", 30)
    types = (*layer_types(text, depth, period=6)[:-1], FULL)  # transformers makes the last layer full in any case.
    sources = kv_sources(text, types, 0)
    intermediate_size = text.integer("intermediate_size", 9216)
    is_double_wide = text.flag("use_double_wide_mlp", False)
    return Gemma4DecoderConfig(
        vocab_size=text.integer("vocab_size", 262_144),
        hidden_size=hidden_size,
        max_position_embeddings=text.integer("max_position_embeddings", 131_072),
        norm_eps=text.number("rms_norm_eps", 1e-6),
        attention=tuple(_read_attention(text, index, types[index], sources[index]) for index in range(depth)),
        intermediate_size=tuple(
            2 * intermediate_size if is_double_wide and source is not None else intermediate_size for source in sources
        ),
        tied_head=tied_head,
        per_layer_shape=(
            text.integer("vocab_size_per_layer_input", 262_144),
            depth,
            text.integer("hidden_size_per_layer_input", 256, least=0),
        ),
        logit_cap=text.number("final_logit_softcapping") if "final_logit_softcapping" in text else None,
        experts=read_experts(text, "top_k_experts") if text.flag("enable_moe_block", False) else None,
        bidirectional_pictures="use_bidirectional_attention" in text,
    )


def _read_attention(text: Settings, index: int, kind: str, source: int | None) -> AttentionSpec:
    heads, kv_heads = head_counts(text, 8, 4)
    head_dim = text.integer("head_dim", 256)
    values_from_keys = kind == FULL and text.flag("attention_k_eq_v", False)
    if "per_layer_config" in text:
        layers = text.section("per_layer_config")
        # transformers pads the layers' numbers with zeros once there are more than ten.
        layer_keys = (key for key in layers.values if key.lstrip("0") == str(index).lstrip("0"))
        overrides = layers.section(next(layer_keys, ""))
        for key in overrides.values.keys() - {"head_dim", "num_key_value_heads"}:
            overrides.require_one_of(key, None)
        head_dim = overrides.integer("head_dim", head_dim)
        kv_heads = overrides.integer("num_key_value_heads", kv_heads)
    elif kind == FULL:
        head_dim = text.integer("global_head_dim", 512)
        if values_from_keys:
            kv_heads = text.integer("num_global_key_value_heads", kv_heads)
    if heads % kv_heads:
        text.refuse("num_attention_heads", f"a multiple of the {kv_heads} key heads of layer {index}")
    rope = text.section("rope_parameters").section(kind)
    if kind == FULL and rope.text("rope_type", "proportional") == "proportional":
        rope.require_one_of("factor", 1)
        theta = rope.number("rope_theta", 1e6)
        fraction = rope.number("partial_rotary_factor", 1 if rope else 0.25)
    else:
        theta = plain_rope_theta(text, rope, "rope_theta", 1e4)
        fraction = 1.0
    window = text.integer("sliding_window", 512) if kind == SLIDING else None
    hidden_size = text.integer("hidden_size", 2304)
    eps = text.number("rms_norm_eps", 1e-6)
    return AttentionSpec(
        hidden_size,
        heads,
        kv_heads,
        head_dim,
        rope_theta=theta,
        rope_fraction=fraction,
        window=window,
        kv_source=source,
        norm_eps=eps,
        value_norm=True,
        values_from_keys=values_from_keys,
    )


def _read_vision(vision: Settings, image: Markers, video: Markers) -> VisionConfig:
    vision.require_one_of("hidden_activation", "gelu_pytorch_tanh")
    vision.require_one_of("attention_bias", False)
    eps = vision.number("rms_norm_eps", 1e-6)
    hidden_size = vision.integer("hidden_size", 768)
    heads, kv_heads = head_counts(vision, 12, 12)
    attention = AttentionSpec(
        hidden_size,
        heads,
        kv_heads,
        head_dim=vision.integer("head_dim", 64),
        rope_theta=vision.section("rope_parameters").number("rope_theta", 100),
        norm_eps=eps,
        value_norm=True,
        clipped=vision.flag("use_clipped_linears", False),
    )
    tower = VisionTower(
        attention,
        intermediate_size=vision.integer("intermediate_size", 3072),
        depth=vision.integer("num_hidden_layers", 16),
        standardize=vision.flag("standardize", False),
    )
    return VisionConfig(
        tower,
        attention.hidden_size,
        patch=vision.integer("patch_size", 16),
        pool=vision.integer("pooling_kernel_size", 3),
        position_count=vision.integer("position_embedding_size", 10_240),
        norm_eps=eps,
        image=image,
        video=video,
    )


def _read_patches(vision: Settings, image: Markers, video: Markers) -> VisionConfig:
    hidden_size = vision.integer("mm_embed_dim", 3840)
    if vision.integer("output_proj_dims", 3840) != hidden_size:
        vision.refuse("output_proj_dims", f"{hidden_size}, as `mm_embed_dim` is")
    return VisionConfig(
        None,
        hidden_size,
        patch=vision.integer("patch_size", 16),
        pool=vision.integer("pooling_kernel_size", 3),
        position_count=vision.integer("mm_posemb_size", 1120),
        norm_eps=vision.number("rms_norm_eps", 1e-6),
        image=image,
        video=video,
    )


def _read_waveform(audio: Settings, markers: Markers) -> AudioConfig:
    return AudioConfig(None, audio.integer("audio_embed_dim", 640), audio.number("rms_norm_eps", 1e-6), markers)


def _read_audio(audio: Settings, markers: Markers) -> AudioConfig:
    audio.require_one_of("hidden_act", "silu")
    audio.require_one_of("attention_context_right", 0)
    left = audio.integer("attention_context_left", 13, least=2)
    eps = audio.number("rms_norm_eps", 1e-6)
    if audio.integer("attention_chunk_size", 12) not in (left - 1, left):
        audio.refuse("attention_chunk_size", f"{left - 1}: any other shifts transformers' relative positions")
    channels = audio.list_of("subsampling_conv_channels", int, [128, 32], count=2)
    tower = ConformerSpec(
        hidden_size=audio.integer("hidden_size", 1024),
        heads=audio.integer("num_attention_heads", 8),
        depth=audio.integer("num_hidden_layers", 12),
        # transformers sees 12 steps and DeepMind's code 13. No released weights have settled which is meant.
        span=left - 1,
        kernel=audio.integer("conv_kernel_size", 5),
        logit_cap=audio.number("attention_logit_cap", 50),
        residual_weight=audio.number("residual_weight", 0.5),
        activation_limit=audio.number("gradient_clipping", 1e10),
        conv_norm_eps=eps,
        mel_bins=channels[0],  # transformers sizes the projection by this, and has no setting for it.
        subsampling_channels=channels,
        key_scale=math.log2(1 + math.e),
        clipped=audio.flag("use_clipped_linears", True),
    )
    return AudioConfig(tower, audio.integer("output_proj_dims", 1536), eps, markers)
