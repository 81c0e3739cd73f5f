"""What the families' GGUF files share: the names of their tensors, and the keys of their sizes."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import LazyTensor, Shape
from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.models.common.config import DecoderConfig, GemmaDecoderConfig, SoftmaxDecoderConfig
from jaxmodels.models.common.family import Tensors
from jaxmodels.models.tables.links import Link, WeightTable, joined
from jaxmodels.settings import Settings

# From transformers' names, applied in order.
DECODER_NAMES = (
    (r"^model\.(language_model\.)?", ""),
    (r"^embed_tokens\.", "token_embd."),
    (r"^norm\.", "output_norm."),
    (r"^lm_head", "output"),
    (r"^layers", "blk"),
    (r"\.input_layernorm", ".attn_norm"),
    (r"self_attn\.o_proj", "attn_output"),
    (r"self_attn\.([qkv])(_proj)?", r"attn_\1"),
    (r"mlp\.(\w+)_proj", r"ffn_\1"),
)
GEMMA_NAMES = (
    *DECODER_NAMES,
    (r"^embed_tokens_per_layer", "per_layer_token_embd"),
    (r"^per_layer_(\w*)projection", r"per_layer_\1proj"),
    (r"post_attention_layernorm", "post_attention_norm"),
    (r"pre_feedforward_layernorm\b", "ffn_norm"),
    (r"post_feedforward_layernorm", "post_ffw_norm"),
    (r"post_per_layer_input_norm", "post_norm"),
    (r"per_layer_input_gate", "inp_gate"),
    (r"per_layer_projection", "proj"),
)
# For the mmproj of either Gemma. The two norms of `lconv1d` have each other's names in GGUF.
GEMMA_TOWER_NAMES = (
    (r"^model\.embed_vision", "mm"),
    (r"^model\.embed_audio", "mm.a"),
    (r"embedding_projection", "input_projection"),
    (r"^model\.audio_tower", "a"),
    (r"(ffw_layer_end|feed_forward2)\.(\w+)", r"ffn.\2_1"),
    (r"ffw_layer_start|feed_forward1", "ffn"),
    (r"ffn\.pre_layer_norm", "ffn_norm"),
    (r"ffn\.ffw_layer_1", "ffn_up"),
    (r"ffn\.ffw_layer_2", "ffn_down"),
    (r"ffn\.post_layer_norm", "ffn_post_norm"),
    (r"lconv1d\.linear_start", "conv_pw1"),
    (r"lconv1d\.depthwise_conv1d", "conv_dw"),
    (r"lconv1d\.linear_end", "conv_pw2"),
    (r"lconv1d\.conv_norm", "norm_conv"),
    (r"lconv1d\.pre_layer_norm", "conv_norm"),
)
PER_LAYER_EMBEDDINGS = "per_layer_token_embd.weight"
ROPE_FACTORS = "rope_freqs.weight"
SUPPRESSED_IDS = "tokenizer.ggml.suppress_tokens"
_COUNTS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
}


def stored_shape(tensors: Tensors, name: str, rank: int, source: str) -> Shape:
    shape = tensors[name].shape if name in tensors else ()
    if len(shape) != rank:
        kind = {1: "vector", 2: "matrix"}.get(rank, "tensor")
        raise InputError(f"{source} lacks the {kind} {name}. Download or copy it again.")
    return shape


def matrix_shape(tensors: Tensors, name: str, source: str) -> Shape:
    return stored_shape(tensors, name, 2, source)


def constant(name: str, values: np.ndarray) -> LazyTensor:
    return LazyTensor(values.shape, values.dtype, name, lambda start, stop: values[start:stop])


def resized(tensors: Tensors, name: str, rows: int) -> Tensors:
    """Cuts or extends an embedding matrix. New rows repeat the first, as in transformers."""
    matrix = tensors[name]
    row_numbers = np.arange(rows)
    return tensors | {name: matrix.with_rows(np.where(row_numbers < matrix.shape[0], row_numbers, 0))}


def follow_fusions(table: WeightTable, tensors: Tensors) -> WeightTable:
    """Follows a file that keeps the experts' gates and values apart, or has queries, keys and values in one."""
    adapted: WeightTable = []
    fused: dict[str, WeightTable] = {}
    for row in table:
        qkv_name = re.sub(r"attn_[qkv]\.", "attn_qkv.", row.name)
        if "gate_up_exps" in row.name and row.name.replace("gate_up", "gate") in tensors:
            adapted += _half_of_experts(row, 0, "gate") + _half_of_experts(row, 1, "up")
        elif qkv_name != row.name and qkv_name in tensors:
            fused.setdefault(qkv_name, []).append(row)
        else:
            adapted.append(row)
    for qkv_name, rows in fused.items():
        adapted += joined(qkv_name, rows)
    return adapted


def _half_of_experts(both: Link, half: int, name: str) -> WeightTable:
    experts = [both.replace(index=(expert, half), layout_text="") for expert in range(both.shape[0])]
    return joined(both.name.replace("gate_up", name), experts, new_axis=True)


def read_counts(metadata: Settings, tensors: Tensors, architecture: str) -> dict[str, Any]:
    """Returns those of the decoder's keys of config.json that do not depend on the kind of a layer."""
    metadata.require_one_of(f"{architecture}.rope.scaling.type", "none")
    counts = {key: metadata.integer(f"{architecture}.{name}") for key, name in _COUNTS.items()}
    return counts | {
        "vocab_size": matrix_shape(tensors, "token_embd.weight", metadata.source)[0],
        "rms_norm_eps": as_written(metadata.number(f"{architecture}.attention.layer_norm_rms_epsilon")),
    }


def read_decoder(
    metadata: Settings, tensors: Tensors, architecture: str, head_dim: int | None = None
) -> dict[str, Any]:
    """Adds the keys of a decoder with one kind of head. Writers state its size in different ways, unlike its shape."""
    values = read_counts(metadata, tensors, architecture)
    heads = values["num_attention_heads"]
    return values | {
        "head_dim": head_dim or matrix_shape(tensors, "blk.0.attn_q.weight", metadata.source)[0] // heads,
        "num_key_value_heads": metadata.integer(f"{architecture}.attention.head_count_kv", heads),
    }


def marker_ids(metadata: Settings, markers: Mapping[str, str]) -> dict[str, int]:
    """Returns the id of each of config.json's `markers` whose spelling is in the file's vocabulary."""
    vocabulary = metadata.list_of("tokenizer.ggml.tokens", str, [])
    return {key: vocabulary.index(token) for key, token in markers.items() if token in vocabulary}


def without_rope_factors(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name != ROPE_FACTORS}


def as_written(number: float) -> float:
    """Recovers the decimal number that was rounded to float32."""
    return float(f"{number:.7g}")


def decoder_metadata(decoder: DecoderConfig) -> dict[str, Any]:
    """Returns the decoder's sizes as GGUF metadata, without the architecture in front of each key."""
    attention = next(spec for spec in decoder.attention if isinstance(spec, AttentionSpec))
    mlp_sizes = decoder.intermediate_size
    return {
        "block_count": len(decoder.attention),
        "embedding_length": decoder.hidden_size,
        "context_length": decoder.max_position_embeddings,
        "attention.head_count": attention.heads,
        "feed_forward_length": mlp_sizes[0] if len(set(mlp_sizes)) == 1 else list(mlp_sizes),
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": decoder.norm_eps,
    }


def local_and_full(decoder: SoftmaxDecoderConfig) -> tuple[AttentionSpec, AttentionSpec]:
    """Returns the first layer with a window and the first without. Either stands for the other if there is none."""
    layers = decoder.attention
    local = next((layer for layer in layers if layer.window is not None), layers[0])
    full = next((layer for layer in layers if layer.window is None), layers[0])
    return local, full


def gemma_metadata(decoder: GemmaDecoderConfig) -> dict[str, Any]:
    local, full = local_and_full(decoder)
    return decoder_metadata(decoder) | {
        "embedding_length_per_layer_input": decoder.per_layer_shape[-1],
        "attention.shared_kv_layers": sum(layer.kv_source is not None for layer in decoder.attention),
        "attention.sliding_window": local.window or decoder.max_position_embeddings,
        "attention.sliding_window_pattern": [layer.window is not None for layer in decoder.attention],
        "rope.freq_base": full.rope_theta,
        "rope.freq_base_swa": local.rope_theta,
    }


def tower_metadata(
    kind: str, projector: str, hidden_size: int, text_hidden_size: int, extra_keys: dict[str, Any]
) -> dict[str, Any]:
    """Returns an mmproj's keys for its "vision" or "audio" tower."""
    values = {
        "embedding_length": hidden_size,
        "feed_forward_length": 4 * hidden_size,
        "projection_dim": text_hidden_size,
        **extra_keys,
    }
    values["projector_type"] = projector
    return {f"has_{kind}_encoder": True} | {f"{kind}.{key}": value for key, value in values.items()}
