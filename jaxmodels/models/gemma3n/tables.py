"""Gemma 3n's weight tables."""

from jaxmodels.models.gemma3n.config import AudioConfig, Gemma3nConfig, MediaTokens, TextConfig, VisionConfig
from jaxmodels.models.gemma3n.vision_table import mobilenet_table
from jaxmodels.models.tables.layers import (
    conformer_block_table,
    gemma_decoder_table,
    gemma_mlx_table,
    subsampler_table,
)
from jaxmodels.models.tables.links import TRANSPOSED, WeightTable, in_part, link, norms, stacked, under

_CONFORMER_NAMES = {
    "fflayer_start": "ffw_layer_start",
    "fflayer_end": "ffw_layer_end",
    "self_atten": "attention.attn",
    "pos_proj": "relative_position_embedding.pos_proj.weight",
    "post": "attention.post",
    "pre_norm": "attention.pre_attn_norm",
    "post_norm": "attention.post_norm",
    "final_ln": "norm",
}


def transformers_table(config: Gemma3nConfig) -> WeightTable:
    prefix = "model" if config.text_only else "model.language_model"
    table = _decoder(config.decoder, prefix) if config.decoder else []
    if config.vision:
        table += in_part("vision", _vision(config.vision, config.hidden_size))
    if config.audio:
        table += in_part("audio", _audio(config.audio, config.hidden_size))
    return table


def mlx_table(config: Gemma3nConfig) -> WeightTable:
    """Follows mlx-vlm. mlx-lm, which drops the towers, keeps transformers' names."""
    return gemma_mlx_table(transformers_table(config))


def _decoder(text: TextConfig, prefix: str) -> WeightTable:
    hidden_size = text.hidden_size
    streams = text.streams
    rank = text.laurel_rank
    altup = [
        *norms(hidden_size, router_norm="router_norm"),
        *link("modality_router", (hidden_size, streams), "modality_router.weight", TRANSPOSED),
        *link("prediction_coefs", (streams,) * 3, "prediction_coefs.weight", "MAB -> (AB)M"),
        *link("correction_coefs", (streams,) * 2, "correction_coefs.weight", TRANSPOSED),
        *link("correct_output_scale", (hidden_size,), "correct_output_scale"),
    ]
    laurel = [
        *link("linear_left.w", (hidden_size, rank), "linear_left.weight", TRANSPOSED),
        *link("linear_right.w", (rank, hidden_size), "linear_right.weight", TRANSPOSED),
        *norms(hidden_size, post_laurel_norm="post_laurel_norm"),
    ]
    projections = []
    for module in ("altup_projections", "altup_unembed_projections"):
        for stream in range(streams - 1):
            name = f"{module}.{stream}"
            projections += link(f"{name}.w", (hidden_size, hidden_size), f"{name}.weight", TRANSPOSED)
    table = gemma_decoder_table(text, prefix, under("altup", "altup", altup) + under("laurel", "laurel", laurel))
    return table + in_part("decoder", under("", prefix, projections))


def _vision(vision: VisionConfig, hidden_size: int) -> WeightTable:
    tower = under("vision_encoder", "model.vision_tower.timm_model", mobilenet_table(vision.tower))
    return tower + _media_embedder("embed_vision", vision.tokens, vision.tower.hidden_size, hidden_size)


def _audio(audio: AudioConfig, hidden_size: int) -> WeightTable:
    block = conformer_block_table(audio.tower, _CONFORMER_NAMES)
    blocks = [under("", f"conformer.{index}", block) for index in range(audio.tower.depth)]
    tower = subsampler_table(audio.tower, "conv_") + stacked("conformer.stacked_layers", blocks)
    embedder = _media_embedder("embed_audio", audio.tokens, audio.tower.hidden_size, hidden_size)
    return under("audio_encoder", "model.audio_tower", tower) + embedder


def _media_embedder(name: str, tokens: MediaTokens, tower_hidden_size: int, hidden_size: int) -> WeightTable:
    table = [
        *link("embedding", (tokens.id_count, tower_hidden_size), "embedding.weight"),
        *norms(tower_hidden_size, hard_embedding_norm="hard_embedding_norm", soft_embedding_norm="soft_embedding_norm"),
        *link("embedding_projection.w", (tower_hidden_size, hidden_size), "embedding_projection.weight", TRANSPOSED),
    ]
    return under(name, f"model.{name}", table)
