"""Gemma 3n's sizes. A key that config.json leaves out takes transformers' default, which is E4B's."""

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
)
from jaxmodels.models.gemma3n.mobilenet_spec import MobileNetSpec, read_mobilenet
from jaxmodels.settings import Settings


@dataclass(frozen=True)
class TextConfig(GemmaDecoderConfig):
    sparsity: tuple[float, ...]
    streams: int
    scale_corrected: bool
    laurel_rank: int


@dataclass(frozen=True)
class MediaTokens:
    """The ids that a tower's embedder owns, and how the tower's output stands in a prompt."""

    first_id: int
    id_count: int
    norm_eps: float
    begin: int
    placeholder_id: int
    end: int
    placeholder_count: int


@dataclass(frozen=True)
class VisionConfig:
    tower: MobileNetSpec
    tokens: MediaTokens


@dataclass(frozen=True)
class AudioConfig:
    tower: ConformerSpec
    subsampling_eps: float
    reduction: int
    tokens: MediaTokens


@dataclass(frozen=True)
class Gemma3nConfig(LanguageConfig):
    decoder: TextConfig | None
    vision: VisionConfig | None
    audio: AudioConfig | None
    text_only: bool = False

    @property
    def media_tokens(self) -> dict[str, MediaTokens]:
        """The ids of each kind of input that has a tower."""
        towers = {"image": self.vision, "audio": self.audio}
        return {kind: tower.tokens for kind, tower in towers.items() if tower}


def read_config(settings: Settings) -> Gemma3nConfig:
    tied_head = settings.flag("tie_word_embeddings", True)
    if settings.text("model_type") == "gemma3n_text":
        decoder = _read_text(settings, tied_head)
        return Gemma3nConfig(decoder.hidden_size, decoder, None, None, text_only=True)
    decoder = _read_text(settings.section("text_config"), tied_head)
    vision = _read_vision(settings)
    audio = _read_audio(settings)
    placeholder_ids = tuple(tower.tokens.placeholder_id for tower in (vision, audio) if tower)
    return Gemma3nConfig(decoder.hidden_size, decoder, vision, audio, placeholder_ids=placeholder_ids)


def _read_text(text: Settings, tied_head: bool) -> TextConfig:
    text.require_one_of("hidden_activation", "gelu_pytorch_tanh")
    text.require_one_of("attention_bias", False)
    text.require_one_of("altup_active_idx", 0)
    text.require_one_of("tie_word_embeddings", tied_head)
    hidden_size = text.integer("hidden_size", 2048)
    depth = text.integer("num_hidden_layers", 35)
    norm_eps = text.number("rms_norm_eps", 1e-6)
    heads, kv_heads = head_counts(text, 8, 2)
    types = layer_types(text, depth, period=5)
    rope = text.section("rope_parameters")
    thetas = {
        SLIDING: plain_rope_theta(text, rope.section(SLIDING), "rope_local_base_freq", 1e4),
        FULL: plain_rope_theta(text, rope.section(FULL), "rope_theta", 1e6),
    }
    windows = {SLIDING: text.integer("sliding_window", 512), FULL: None}
    head_dim = text.integer("head_dim", 256)
    attention = tuple(
        AttentionSpec(
            hidden_size,
            heads,
            kv_heads,
            head_dim,
            rope_theta=thetas[kind],
            window=windows[kind],
            kv_source=source,
            norm_eps=norm_eps,
            value_norm=True,
        )
        for kind, source in zip(types, kv_sources(text, types, 15), strict=True)
    )
    sparse_layers = 10 if depth > 10 else 0
    default_sparsity = [0.95 if index < sparse_layers else 0.0 for index in range(depth)]
    is_uncapped = text.values.get("final_logit_softcapping", 30) is None
    return TextConfig(
        vocab_size=text.integer("vocab_size", 262_400),
        hidden_size=hidden_size,
        max_position_embeddings=text.integer("max_position_embeddings", 32_768),
        norm_eps=norm_eps,
        attention=attention,
        intermediate_size=text.list_of("intermediate_size", int, 16_384, count=depth),
        tied_head=tied_head,
        per_layer_shape=(
            text.integer("vocab_size_per_layer_input", 262_144),
            depth,
            text.integer("hidden_size_per_layer_input", 256),
        ),
        sparsity=text.list_of("activation_sparsity_pattern", float, default_sparsity, count=depth),
        streams=text.integer("altup_num_inputs", 4),
        scale_corrected=text.flag("altup_correct_scale", True),
        laurel_rank=text.integer("laurel_rank", 64),
        logit_cap=None if is_uncapped else text.number("final_logit_softcapping", 30),
    )


def _read_vision(settings: Settings) -> VisionConfig | None:
    vision = settings.section("vision_config")
    tokens = MediaTokens(
        first_id=vision.integer("vocab_offset", 262_144),
        id_count=vision.integer("vocab_size", 128),
        norm_eps=vision.number("rms_norm_eps", 1e-6),
        begin=settings.integer("boi_token_id", 255_999),
        placeholder_id=settings.integer("image_token_id", 262_145),
        end=settings.integer("eoi_token_id", 262_144),
        placeholder_count=settings.integer("vision_soft_tokens_per_image", 256),
    )
    tower = read_mobilenet(vision)
    if tokens.placeholder_count != tower.resolution**2:
        if "vision_config" not in settings:  # mlx-lm drops that section with the tower, and keeps the count.
            return None
        settings.refuse("vision_soft_tokens_per_image", f"{tower.resolution**2}, which is what the tower yields")
    return VisionConfig(tower, tokens)


def _read_audio(settings: Settings) -> AudioConfig:
    audio = settings.section("audio_config")
    audio.require_one_of("conf_attention_context_right", 0)
    audio.require_one_of("sscp_conv_kernel_size", [[3, 3], [3, 3]])
    audio.require_one_of("sscp_conv_stride_size", [[2, 2], [2, 2]])
    eps = audio.number("rms_norm_eps", 1e-6)
    tower = ConformerSpec(
        hidden_size=audio.integer("hidden_size", 1536),
        heads=audio.integer("conf_num_attention_heads", 8),
        depth=audio.integer("conf_num_hidden_layers", 12),
        span=audio.integer("conf_attention_context_left", 13),
        kernel=audio.integer("conf_conv_kernel_size", 5),
        logit_cap=audio.number("conf_attention_logit_cap", 50),
        residual_weight=audio.number("conf_residual_weight", 0.5),
        activation_limit=audio.number("gradient_clipping", 1e10),
        conv_norm_eps=eps,
        mel_bins=audio.integer("input_feat_size", 128),
        subsampling_channels=audio.list_of("sscp_conv_channel_size", int, [128, 32], count=2),
    )
    tokens = MediaTokens(
        first_id=audio.integer("vocab_offset", 262_272),
        id_count=audio.integer("vocab_size", 128),
        norm_eps=eps,
        begin=settings.integer("boa_token_id", 256_000),
        placeholder_id=settings.integer("audio_token_id", 262_273),
        end=settings.integer("eoa_token_id", 262_272),
        placeholder_count=settings.integer("audio_soft_tokens_per_image", 188),
    )
    subsampling_eps = audio.number("sscp_conv_group_norm_eps", 1e-3)
    return AudioConfig(tower, subsampling_eps, audio.integer("conf_reduction_factor", 4), tokens)
