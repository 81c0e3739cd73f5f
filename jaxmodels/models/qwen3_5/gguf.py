"""Qwen3.5's text file in GGUF, which an `mmproj` beside it completes.

llama.cpp's converter works out ahead what it can: its norms hold 1 + w, and `ssm_a` holds -exp(A_log). It also puts
the value heads in another order, in which neighbours have different key heads.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.formats.gguf import ARCHITECTURE
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.layers.specs import AttentionSpec, DeltaSpec
from jaxmodels.models.common.config import FULL
from jaxmodels.models.common.family import GgufFormat, Tensors
from jaxmodels.models.common.gguf import (
    DECODER_NAMES,
    decoder_metadata,
    follow_fusions,
    marker_ids,
    matrix_shape,
    read_counts,
    stored_shape,
)
from jaxmodels.models.qwen3_5.config import WITH_TOWER, QwenConfig, TextConfig
from jaxmodels.models.qwen3_5.mmproj import PROJECTOR, mmproj_table, tower_settings, write_towers
from jaxmodels.models.qwen3_5.tables import DRAFT_HEAD, release_table
from jaxmodels.models.tables.links import WeightTable, renamed, substituting
from jaxmodels.progress import log
from jaxmodels.settings import Settings

_DENSE = "qwen35"
_WITH_EXPERTS = "qwen35moe"
_NAMES = (
    (r"mlp\.experts\.(\w+)_proj", r"ffn_\1_exps.weight"),
    (r"mlp\.shared_expert\.(\w+)_proj", r"ffn_\1_shexp"),
    (r"mlp\.shared_expert_gate", "ffn_gate_inp_shexp"),
    (r"mlp\.gate\.", "ffn_gate_inp."),
    *DECODER_NAMES,
    (r"post_attention_layernorm", "post_attention_norm"),
    (r"linear_attn\.in_proj_qkv", "attn_qkv"),
    (r"linear_attn\.in_proj_z", "attn_gate"),
    (r"linear_attn\.", "ssm_"),
    (r"in_proj_a", "alpha"),
    (r"in_proj_b", "beta"),
    (r"out_proj", "out"),
    (r"A_log", "a"),
    (r"dt_bias", "dt.bias"),
)
_ZERO_CENTRED = re.compile(r"(?<!ssm)_norm\.weight$")
_MARKERS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_Function = Callable[[np.ndarray], np.ndarray]
_Spec = TypeVar("_Spec", AttentionSpec, DeltaSpec)


def _table(config: QwenConfig) -> WeightTable:
    text = release_table(replace(config, vision=None))
    # llama.cpp uses any head that a file has, so a tied one must not be written.
    return renamed([row for row in text if not row.unused], substituting(_NAMES)) + mmproj_table(config)


def _read_settings(metadata: Settings, tensors: Tensors, beside: Settings) -> Settings:
    has_experts = metadata.text(ARCHITECTURE) == _WITH_EXPERTS
    kind = "qwen3_5_moe" if has_experts else "qwen3_5"
    text = _decoder_settings(metadata, tensors)
    text["model_type"] = f"{kind}_text"
    vision = tower_settings(metadata, tensors)
    if not vision:
        name = WITH_TOWER[kind].replace("ConditionalGeneration", "CausalLM")
        return Settings(text | {"architectures": [name]}, metadata.source)
    top_level = {
        "model_type": kind,
        "architectures": [WITH_TOWER[kind]],
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": text["tie_word_embeddings"],
        **marker_ids(metadata, _MARKERS),
    }
    return Settings({**beside.values, **top_level}, metadata.source)


def _decoder_settings(metadata: Settings, tensors: Tensors) -> dict[str, Any]:
    architecture = metadata.text(ARCHITECTURE)
    source = metadata.source

    def count(key: str) -> int:
        return metadata.integer(f"{architecture}.{key}")

    text = read_counts(metadata, tensors, architecture)
    limits.require_within(limits.LAYERS, text["num_hidden_layers"], "layers", source)
    depth = text["num_hidden_layers"] - metadata.integer(f"{architecture}.nextn_predict_layers", 0, least=0)
    text |= {
        "num_hidden_layers": depth,
        "layer_types": ["linear_attention" if f"blk.{index}.ssm_a" in tensors else FULL for index in range(depth)],
        "head_dim": count("attention.key_length"),
        "num_key_value_heads": count("attention.head_count_kv"),
        "linear_num_key_heads": count("ssm.group_count"),
        "linear_num_value_heads": count("ssm.time_step_rank"),
        "linear_key_head_dim": count("ssm.state_size"),
        "linear_value_head_dim": count("ssm.inner_size") // count("ssm.time_step_rank"),
        "linear_conv_kernel_dim": count("ssm.conv_kernel"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": metadata.number(f"{architecture}.rope.freq_base", 1e4),
            "partial_rotary_factor": count("rope.dimension_count") / count("attention.key_length"),
            "mrope_section": list(metadata.list_of(f"{architecture}.rope.dimension_sections", int, count=4)[:3]),
            "mrope_interleaved": True,
        },
    }
    if architecture == _DENSE:
        return text | {"intermediate_size": matrix_shape(tensors, "blk.0.ffn_up.weight", source)[0]}
    return text | {
        "num_experts": count("expert_count"),
        "num_experts_per_tok": count("expert_used_count"),
        "moe_intermediate_size": stored_shape(tensors, "blk.0.ffn_down_exps.weight", 3, source)[-1],
        "shared_expert_intermediate_size": matrix_shape(tensors, "blk.0.ffn_up_shexp.weight", source)[0],
    }


def _read_tensors(config: QwenConfig, tensors: Tensors) -> Tensors:
    text = config.decoder
    assert text
    unfused: Tensors = {}
    for name, tensor in tensors.items():
        block = re.match(r"blk\.(\d+)\.", name)
        if block and int(block[1]) >= len(text.attention):  # A layer of the draft head.
            unfused[f"mtp.{name}"] = tensor
        else:
            unfused |= _unfused(name, tensor, _first(text, DeltaSpec))
    restored = _with_values(unfused, lambda scale: scale - 1, lambda decay: np.log(-decay))
    return _with_heads_reordered(text, restored, reading=True)


def _first(text: TextConfig, kind: type[_Spec]) -> _Spec:
    """Returns the sizes that all layers of a kind have."""
    for spec in text.attention:
        if isinstance(spec, kind):
            return spec
    raise InputError("This Qwen3.5 has layers of only one kind, and GGUF describes both. Use safetensors.")


def _unfused(name: str, tensor: LazyTensor, spec: DeltaSpec) -> Tensors:
    """Splits the pairs of projections that newer converters join."""
    if "attn_qkv_gate" in name:
        return _split_rows(name, tensor, "attn_qkv_gate", ("attn_qkv", "attn_gate"), spec.channels)
    if "ssm_beta_alpha" in name:
        return _split_rows(name, tensor, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), spec.value_heads)
    return {name: tensor}


def _split_rows(name: str, tensor: LazyTensor, fused: str, pieces: tuple[str, str], first_rows: int) -> Tensors:
    row_numbers = np.split(np.arange(tensor.shape[0]), [first_rows])
    return {name.replace(fused, piece): tensor.with_rows(rows) for piece, rows in zip(pieces, row_numbers, strict=True)}


def _with_values(tensors: Tensors, of_norm: _Function, of_decay: _Function) -> Tensors:
    """Applies one function to the zero-centred norms and the other to the decay rates, in float32."""
    functions = {name: of_norm for name in tensors if _ZERO_CENTRED.search(name)}
    functions |= {name: of_decay for name in tensors if name.endswith("ssm_a")}
    mapped = {name: tensors[name].mapped(function, np.dtype(np.float32)) for name, function in functions.items()}
    return tensors | mapped


def _with_heads_reordered(text: TextConfig, tensors: Tensors, *, reading: bool) -> Tensors:
    """Reorders the value heads of each Gated DeltaNet. A misshapen tensor is left for the checkpoint's check."""
    spec = _first(text, DeltaSpec)
    if spec.value_heads == spec.key_heads:
        return tensors
    heads = spec.value_heads
    grid_shape = (-1, spec.key_heads) if reading else (spec.key_heads, -1)
    head_order = np.arange(heads).reshape(grid_shape).T.ravel()
    value_order = np.arange(heads * spec.value_size).reshape(heads, spec.value_size)[head_order].ravel()
    values_start = spec.channels - len(value_order)
    channel_order = np.concatenate([np.arange(values_start), values_start + value_order])
    row_orders = dict.fromkeys(("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"), head_order)
    row_orders |= {
        "attn_gate.weight": value_order,
        "attn_qkv.weight": channel_order,
        "ssm_conv1d.weight": channel_order,
    }
    # The output projection has the heads along its rows. Cut into a row for each head, it stays quantised as it is.
    output_order = np.arange(spec.hidden_size * heads).reshape(spec.hidden_size, heads)[:, head_order].ravel()

    reordered = dict(tensors)
    for index, layer in enumerate(text.attention):
        if layer != spec:
            continue
        for key, order in row_orders.items():
            name = f"blk.{index}.{key}"
            if name in tensors and tensors[name].shape[0] == len(order):
                reordered[name] = tensors[name].with_rows(order)
        name = f"blk.{index}.ssm_out.weight"
        if name in tensors and tensors[name].size == len(output_order) * spec.value_size:
            by_head = tensors[name].reshaped((len(output_order), spec.value_size))
            reordered[name] = by_head.with_rows(output_order).reshaped(tensors[name].shape)
    return reordered


def _write_text(config: QwenConfig, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    text = config.decoder
    assert text
    tensors = _with_values(tensors, lambda weight: weight + 1, lambda logarithm: -np.exp(logarithm))
    written: Tensors = {}
    for name, tensor in _with_heads_reordered(text, tensors, reading=False).items():
        first_size = tensor.shape[0]
        last_size = tensor.shape[-1]
        if "gate_up_exps" in name:
            halves = tensor.reshaped((2 * first_size, tensor.shape[1] // 2, last_size))
            for half, key in enumerate(("gate", "up")):
                written[name.replace("gate_up", key)] = halves.with_rows(np.arange(half, 2 * first_size, 2))
        else:
            written[name] = tensor.reshaped((first_size, last_size)) if "ssm_conv1d" in name else tensor
    return _text_metadata(text), written


def _text_metadata(text: TextConfig) -> dict[str, Any]:
    attention = _first(text, AttentionSpec)
    delta = _first(text, DeltaSpec)
    recurrent = [layer == delta for layer in text.attention]
    interval = text.attention.index(attention) + 1
    metadata = decoder_metadata(text) | {
        "rope.freq_base": attention.rope_theta,
        "rope.dimension_count": 2 * len(text.rotary_axes),
        "rope.dimension_sections": [text.rotary_axes.count(axis) for axis in range(4)],
        "ssm.conv_kernel": delta.kernel,
        "ssm.state_size": delta.key_size,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.value_size,
        "attention.recurrent_layers": recurrent,
        "full_attention_interval": interval,
    }
    if experts := text.experts:
        metadata |= {
            "expert_count": experts.count,
            "expert_used_count": experts.top_k,
            "expert_feed_forward_length": experts.intermediate_size,
            "expert_shared_feed_forward_length": metadata.pop("feed_forward_length"),
        }
    assumptions = {
        "Gated DeltaNet's keys and values have one size": delta.key_size == delta.value_size,
        "attention layers come at even intervals": all(
            is_recurrent == (number % interval != 0) for number, is_recurrent in enumerate(recurrent, 1)
        ),
        "`mrope_section` gives the three axes their turns to the end": all(
            axis == number % 3 for number, axis in enumerate(text.rotary_axes)
        ),
    }
    for assumption, holds in assumptions.items():
        if not holds:
            log.warning(
                "llama.cpp assumes that %s, so it will refuse this model or run it wrongly. jaxmodels reads it.",
                assumption,
            )
    return metadata


GGUF = GgufFormat(
    _DENSE,
    _table,
    _read_settings,
    _read_tensors,
    _write_text,
    write_towers,
    float32_names=r"ffn_gate_inp|ssm_conv1d|patch_embd|position_embd",
    adapt_table=follow_fusions,
    experts_architecture=_WITH_EXPERTS,
    projector=PROJECTOR,
    ignored=DRAFT_HEAD,
)
