"""Llama in GGUF, whose queries and keys interleave each RoPE pair, where transformers has two halves."""

from typing import Any

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.models.common.family import GgufFormat, Tensors
from jaxmodels.models.common.gguf import (
    DECODER_NAMES,
    ROPE_FACTORS,
    constant,
    decoder_metadata,
    matrix_shape,
    read_decoder,
    without_rope_factors,
)
from jaxmodels.models.llama.config import LlamaConfig, read_config
from jaxmodels.models.llama.tables import transformers_table
from jaxmodels.models.tables.links import WeightTable, renamed, substituting
from jaxmodels.settings import Settings

_NAMES = (*DECODER_NAMES, (r"post_attention_layernorm", "ffn_norm"))


def _table(config: LlamaConfig) -> WeightTable:
    return renamed(transformers_table(config), substituting(_NAMES))


def _read_settings(metadata: Settings, tensors: Tensors, beside: Settings) -> Settings:
    metadata.require_one_of("llama.expert_count", 0)
    values = read_decoder(metadata, tensors, "llama")
    metadata.require_one_of("llama.rope.dimension_count", values["head_dim"])
    rope = {"rope_type": "default", "rope_theta": metadata.number("llama.rope.freq_base", 1e4)}
    rope_factors = tensors[ROPE_FACTORS].read() if ROPE_FACTORS in tensors else None
    if rope_factors is not None:
        # The file holds only the result of Llama 3's scaling. Every release has the same settings but for the factor.
        rope |= {"rope_type": "llama3", "factor": float(rope_factors.max()), "original_max_position_embeddings": 8192}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    values |= {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "intermediate_size": matrix_shape(tensors, "blk.0.ffn_up.weight", metadata.source)[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": rope,
    }
    settings = Settings(values, metadata.source)
    implied = read_config(settings).decoder.attention[0].rope_factors
    if rope_factors is not None:
        is_llama3 = rope_factors.shape == (len(implied),) and np.allclose(rope_factors, implied, rtol=1e-4)
        if not is_llama3:
            raise InputError(f"{metadata.source} scales its rotary angles unlike Llama 3. Use its safetensors release.")
    return settings


def _reordered(config: LlamaConfig, tensors: Tensors, head_shape: tuple[int, int]) -> Tensors:
    """Views the rows of each query and key head as a grid of `head_shape`, and transposes that grid."""
    head_dim = config.decoder.attention[0].head_dim
    reordered = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")) and tensor.shape[0] % head_dim == 0:
            heads = np.arange(tensor.shape[0]).reshape(tensor.shape[0] // head_dim, *head_shape)
            reordered[name] = tensor.with_rows(heads.swapaxes(1, 2).ravel())
    return reordered


def _read_tensors(config: LlamaConfig, tensors: Tensors) -> Tensors:
    return _reordered(config, without_rope_factors(tensors), (-1, 2))


def _write_text(config: LlamaConfig, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    attention = config.decoder.attention[0]
    tensors = _reordered(config, tensors, (2, -1))
    if attention.rope_factors:
        tensors[ROPE_FACTORS] = constant(ROPE_FACTORS, np.array(attention.rope_factors, np.float32))
    rope = {"rope.freq_base": attention.rope_theta, "rope.dimension_count": attention.head_dim}
    return decoder_metadata(config.decoder) | rope, tensors


GGUF = GgufFormat("llama", _table, _read_settings, _read_tensors, _write_text)
