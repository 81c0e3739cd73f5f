"""Gemma 4's text file in GGUF, which an `mmproj` beside it completes."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.models.common.config import FULL, SLIDING
from jaxmodels.models.common.family import GgufFormat, Tensors
from jaxmodels.models.common.gguf import (
    GEMMA_NAMES,
    PER_LAYER_EMBEDDINGS,
    ROPE_FACTORS,
    constant,
    follow_fusions,
    gemma_metadata,
    local_and_full,
    marker_ids,
    matrix_shape,
    read_counts,
    resized,
    stored_shape,
    without_rope_factors,
)
from jaxmodels.models.gemma4.config import Gemma4Config, Gemma4DecoderConfig
from jaxmodels.models.gemma4.mmproj import mmproj_table, read_towers, tower_settings, write_towers
from jaxmodels.models.gemma4.tables import transformers_table
from jaxmodels.models.tables.links import WeightTable, renamed, substituting
from jaxmodels.progress import log
from jaxmodels.settings import Settings

ARCHITECTURES = {
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
}
_TEXT_NAMES = (
    *GEMMA_NAMES,
    (r"pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    (r"layer_scalar", "layer_output_scale.weight"),
    (r"router\.per_expert_scale", "ffn_down_exps.scale"),
    (r"router(\.proj)?", "ffn_gate_inp"),
    (r"experts\.(\w+)_proj", r"ffn_\1_exps.weight"),
)
_MARKERS = {
    "boi_token_id": "<|image>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "eoi_token_id": "<image|>",
    "boa_token_id": "<|audio>",
    "audio_token_id": "<|audio|>",
    "eoa_token_index": "<audio|>",
}
# llama.cpp rotates every pair of a head. A pair that should not turn has its angle divided by this factor.
_NO_ROTATION = np.float32(1e30)


def _table(config: Gemma4Config) -> WeightTable:
    text = renamed(transformers_table(replace(config, vision=None, audio=None)), substituting(_TEXT_NAMES))
    # llama.cpp uses any head that a file has, so a tied one must not be written.
    return [row for row in text if not (row.unused and row.name == "output.weight")] + mmproj_table(config)


def _read_settings(metadata: Settings, tensors: Tensors, beside: Settings) -> Settings:
    text = _decoder_settings(metadata, tensors)
    # No file says how pictures attend. Of the releases, those without per-layer inputs let them look both ways.
    released = {"use_bidirectional_attention": None if text["hidden_size_per_layer_input"] else "vision"}
    described = beside.section("text_config")
    if described and beside.text("model_type", "") == "gemma4":
        released = {key: described.values.get(key) for key in released}
    text |= released
    towers = tower_settings(metadata, tensors, beside)
    if not towers:
        return Settings(text | {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"]}, metadata.source)
    kind = towers["model_type"]
    top_level = {
        "architectures": [ARCHITECTURES[kind]],
        "text_config": text | {"model_type": f"{kind}_text"},
        "tie_word_embeddings": text["tie_word_embeddings"],
        **marker_ids(metadata, _MARKERS),
    }
    return Settings({**beside.values, **towers, **top_level}, metadata.source)


def _decoder_settings(metadata: Settings, tensors: Tensors) -> dict[str, Any]:
    text = read_counts(metadata, tensors, "gemma4")
    depth = text["num_hidden_layers"]
    limits.require_within(limits.LAYERS, depth, "layers", metadata.source)
    first_mlp_size, _ = matrix_shape(tensors, "blk.0.ffn_up.weight", metadata.source)
    last_mlp_size, _ = matrix_shape(tensors, f"blk.{depth - 1}.ffn_up.weight", metadata.source)
    text |= _attention_settings(metadata, tensors, depth) | {
        "intermediate_size": first_mlp_size,
        "use_double_wide_mlp": last_mlp_size == 2 * first_mlp_size,
        "hidden_size_per_layer_input": metadata.integer("gemma4.embedding_length_per_layer_input", least=0),
        "vocab_size_per_layer_input": text["vocab_size"],
        "final_logit_softcapping": metadata.number("gemma4.final_logit_softcapping", 30) or None,
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    if experts := metadata.integer("gemma4.expert_count", 0, least=0):
        text |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": metadata.integer("gemma4.expert_used_count"),
            "moe_intermediate_size": stored_shape(tensors, "blk.0.ffn_down_exps.weight", 3, metadata.source)[-1],
        }
    return text


def _attention_settings(metadata: Settings, tensors: Tensors, depth: int) -> dict[str, Any]:
    sliding = metadata.list_of("gemma4.attention.sliding_window_pattern", bool, count=depth)
    if sliding[-1]:
        metadata.refuse("gemma4.attention.sliding_window_pattern", "a list that ends in false, as every Gemma 4's does")
    kv_heads = metadata.list_of("gemma4.attention.head_count_kv", int, count=depth)
    first_full = sliding.index(False)
    first_sliding = sliding.index(True) if any(sliding) else first_full
    head_dims = {suffix: metadata.integer(f"gemma4.attention.key_length{suffix}") for suffix in ("", "_swa")}
    for suffix, head_dim in head_dims.items():
        metadata.require_one_of(f"gemma4.rope.dimension_count{suffix}", head_dim)
    return {
        "layer_types": [SLIDING if is_sliding else FULL for is_sliding in sliding],
        "sliding_window": metadata.integer("gemma4.attention.sliding_window"),
        "num_kv_shared_layers": metadata.integer("gemma4.attention.shared_kv_layers", 0, least=0),
        "head_dim": head_dims["_swa"],
        "global_head_dim": head_dims[""],
        "num_key_value_heads": kv_heads[first_sliding],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not any(f"blk.{first_full}.attn_{name}.weight" in tensors for name in ("v", "qkv")),
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": metadata.number("gemma4.rope.freq_base_swa", 1e4)},
            FULL: {
                "rope_type": "proportional",
                "rope_theta": metadata.number("gemma4.rope.freq_base", 1e4),
                "partial_rotary_factor": _rotated_fraction(tensors, head_dims[""] // 2, metadata.source),
            },
        },
    }


def _rope_factors(pairs: int, fraction: float) -> np.ndarray:
    return np.where(np.arange(pairs) < int(fraction * pairs), np.float32(1), _NO_ROTATION)


def _rotated_fraction(tensors: Tensors, pairs: int, source: str) -> float:
    stored_shape(tensors, ROPE_FACTORS, 1, source)
    factors = tensors[ROPE_FACTORS].read()
    fraction = float(np.mean(factors == 1))
    if len(factors) != pairs or not np.allclose(factors, _rope_factors(pairs, fraction)):
        raise InputError(f"{source} scales its rotary angles unlike Gemma 4. Use its safetensors release.")
    return fraction


def _read_tensors(config: Gemma4Config, tensors: Tensors) -> Tensors:
    return read_towers(without_rope_factors(tensors))


def _write_text(config: Gemma4Config, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    text = config.decoder
    assert text
    _check_layers(text)
    local, full = local_and_full(text)
    kv_heads = [layer.kv_heads for layer in text.attention]
    metadata = gemma_metadata(text) | {
        "attention.head_count_kv": kv_heads if len(set(kv_heads)) > 1 else kv_heads[0],
        "final_logit_softcapping": text.logit_cap or 0.0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: full.head_dim, f"{key}_swa": local.head_dim}
    if experts := text.experts:
        metadata |= {"expert_count": experts.count, "expert_used_count": experts.top_k}
        metadata["expert_feed_forward_length"] = experts.intermediate_size
    if PER_LAYER_EMBEDDINGS in tensors:
        tensors = resized(tensors, PER_LAYER_EMBEDDINGS, text.vocab_size)
    rope_factors = constant(ROPE_FACTORS, _rope_factors(full.head_dim // 2, full.rope_fraction))
    return metadata, {ROPE_FACTORS: rope_factors, **tensors}


def _check_layers(text: Gemma4DecoderConfig) -> None:
    local, full = local_and_full(text)
    is_regular = {replace(layer, kv_source=None) for layer in text.attention} == {local, full}
    if not is_regular or (full.kv_heads != local.kv_heads and not full.values_from_keys):
        raise InputError(
            "This Gemma 4's `per_layer_config` sizes the layers' heads unlike any release, which is not written to "
            "GGUF. Use safetensors."
        )
    sharing = [layer for layer in text.attention if layer.kv_source is not None]
    owner_count = len(text.attention) - len(sharing)
    if any(layer.kv_source != owner_count - (2 if layer.window else 1) for layer in sharing):
        log.warning(
            "llama.cpp assumes that the shared keys come from a sliding layer and the full one after it. This model's "
            "do not, so only jaxmodels runs it rightly."
        )


GGUF = GgufFormat(
    "gemma4",
    _table,
    _read_settings,
    _read_tensors,
    _write_text,
    write_towers,
    float32_names=r"ffn_gate_inp|conv_dw|conv1d|^a\.input_projection|patch_embd|position_embd",
    adapt_table=follow_fusions,
)
