"""Gemma 3n's text file in GGUF, which an `mmproj` beside it completes."""

import math
from dataclasses import replace
from statistics import NormalDist
from typing import Any

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.models.common.config import FULL, SLIDING
from jaxmodels.models.common.family import GgufFormat, Tensors
from jaxmodels.models.common.gguf import (
    GEMMA_NAMES,
    PER_LAYER_EMBEDDINGS,
    gemma_metadata,
    matrix_shape,
    read_decoder,
    resized,
)
from jaxmodels.models.gemma3n.config import Gemma3nConfig, TextConfig
from jaxmodels.models.gemma3n.mmproj import mmproj_table, write_towers
from jaxmodels.models.gemma3n.tables import transformers_table
from jaxmodels.models.tables.links import WeightTable, joined, renamed, substituting
from jaxmodels.progress import log
from jaxmodels.settings import Settings

_TEXT_NAMES = (
    *GEMMA_NAMES,
    (r"altup\.(modality_)?", "altup_"),
    (r"ion_coefs", "_coef"),
    (r"correct_output_scale", "correct_scale.weight"),
    (r"laurel\.linear_([lr])\w+", r"laurel_\1"),
    (r"laurel\.post_laurel_norm", "laurel_post_norm"),
)
_STACKED = {"altup_projections.": "altup_proj.weight", "altup_unembed_projections.": "altup_unembd_proj.weight"}


def _table(config: Gemma3nConfig) -> WeightTable:
    text = renamed(transformers_table(replace(config, vision=None, audio=None)), substituting(_TEXT_NAMES))
    if config.decoder:
        for prefix, name in _STACKED.items():
            stacked = joined(name, [row for row in text if row.name.startswith(prefix)], new_axis=True)
            text = [row for row in text if not row.name.startswith(prefix)] + stacked
    return text + mmproj_table(config)


def _read_settings(metadata: Settings, tensors: Tensors, beside: Settings) -> Settings:
    """Reads the settings. An mmproj's metadata is wrong in places, so the towers' come from a config or the release."""

    def shape(name: str) -> tuple[int, ...]:
        return matrix_shape(tensors, f"{name}.weight", metadata.source)

    def number(default: float, *keys: str) -> float:
        """Reads the first of these keys that the file has."""
        for key in keys:
            if f"gemma3n.{key}" in metadata:
                return metadata.number(f"gemma3n.{key}", default)
        return float(default)

    metadata.require_one_of("gemma3n.altup.active_idx", 0)
    text = read_decoder(metadata, tensors, "gemma3n")
    depth = text["num_hidden_layers"]
    limits.require_within(limits.LAYERS, depth, "layers", metadata.source)
    sliding = metadata.list_of("gemma3n.attention.sliding_window_pattern", bool, count=depth)
    quantiles = metadata.list_of("gemma3n.activation_sparsity_scale", float, count=depth)
    # Newer files pad the per-layer embeddings with a row for each id of the towers, which the model never reads.
    rows, columns = shape("per_layer_token_embd")
    text |= {
        "model_type": "gemma3n_text",
        "vocab_size_per_layer_input": min(rows, beside.section("vision_config").integer("vocab_offset", 262_144)),
        "hidden_size_per_layer_input": columns // depth,
        "intermediate_size": [shape(f"blk.{layer}.ffn_up")[0] for layer in range(depth)],
        "laurel_rank": shape("blk.0.laurel_l")[0],
        "altup_num_inputs": shape("blk.0.altup_router")[0],
        "altup_correct_scale": metadata.flag("gemma3n.altup.correct_scale", True),
        "layer_types": [SLIDING if is_sliding else FULL for is_sliding in sliding],
        "sliding_window": metadata.integer("gemma3n.attention.sliding_window"),
        # Early files have this as a float.
        "num_kv_shared_layers": int(min(max(metadata.number("gemma3n.attention.shared_kv_layers"), 0), depth)),
        "activation_sparsity_pattern": [round(NormalDist().cdf(quantile), 6) for quantile in quantiles],
        "final_logit_softcapping": number(30, "final_logit_softcapping"),
        "rope_theta": number(1e6, "rope.freq_base"),
        "rope_local_base_freq": number(1e4, "rope.freq_base_swa", "rope.freq_base_local"),
    }
    if not any(name.startswith("mm.") for name in tensors):
        return Settings(text | {"architectures": ["Gemma3nForCausalLM"]}, metadata.source)
    audio = beside.section("audio_config")
    end_of_audio_ids = audio.integer("vocab_offset", 262_272) + audio.integer("vocab_size", 128)
    text["vocab_size"] = max(text["vocab_size"], end_of_audio_ids)
    top_level = {"model_type": "gemma3n", "architectures": ["Gemma3nForConditionalGeneration"], "text_config": text}
    return Settings({**beside.values, **top_level}, metadata.source)


def _read_tensors(config: Gemma3nConfig, tensors: Tensors) -> Tensors:
    """Fits the embedding matrices to the config, since older files have no rows for the ids of the towers."""
    assert config.decoder
    tensors = resized(tensors, PER_LAYER_EMBEDDINGS, config.decoder.per_layer_shape[0])
    return resized(tensors, "token_embd.weight", config.decoder.vocab_size)


def _marker_tokens(config: Gemma3nConfig) -> dict[int, str]:
    ends = {tokens.end: f"<end_of_{kind}>" for kind, tokens in config.media_tokens.items()}
    return ends | {tokens.placeholder_id: f"<{kind}_soft_token>" for kind, tokens in config.media_tokens.items()}


def _has_released_layers(text: TextConfig) -> bool:
    kv_owner_count = sum(layer.kv_source is None for layer in text.attention)
    if (kv_owner_count, text.per_layer_shape[-1], text.laurel_rank, text.streams) != (20, 256, 64, 4):
        return False
    for index, (layer, sparsity) in enumerate(zip(text.attention, text.sparsity, strict=True)):
        is_sliding = layer.window is not None
        released_is_sliding = index % 5 < 4
        released_sparsity = 0.95 if index < 10 else 0.0
        if is_sliding != released_is_sliding or sparsity != released_sparsity:
            return False
    return True


def _write_text(config: Gemma3nConfig, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    text = config.decoder
    assert text
    if not text.tied_head:
        raise InputError("This Gemma 3n has an output head of its own, which is not written to GGUF. Use safetensors.")
    metadata: dict[str, Any] = gemma_metadata(text) | {
        "altup.active_idx": 0,
        "altup.num_inputs": text.streams,
        "altup.correct_scale": text.scale_corrected,
        "activation_sparsity_scale": [NormalDist().inv_cdf(share) if share else -math.inf for share in text.sparsity],
        "final_logit_softcapping": text.logit_cap or 1e9,
    }
    if not _has_released_layers(text):
        log.warning(
            "llama.cpp assumes the released sizes and pattern of layers, so it will refuse this model or run it "
            "wrongly. jaxmodels reads it."
        )
    return metadata, resized(tensors, PER_LAYER_EMBEDDINGS, text.vocab_size)


GGUF = GgufFormat(
    "gemma3n",
    _table,
    _read_settings,
    _read_tensors,
    _write_text,
    write_towers,
    float32_names=r"conv_dw|conv_pw\d|conv1d|pre_encode|conv_stem|gamma|_coef|altup_router",
    marker_tokens=_marker_tokens,
)
