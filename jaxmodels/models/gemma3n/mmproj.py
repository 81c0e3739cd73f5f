"""Gemma 3n's towers in GGUF, as llama.cpp and Ollama store them."""

import re
from dataclasses import replace
from typing import Any

from jaxmodels.models.common.family import Tensors
from jaxmodels.models.common.gguf import GEMMA_TOWER_NAMES, tower_metadata
from jaxmodels.models.gemma3n.config import Gemma3nConfig
from jaxmodels.models.gemma3n.tables import transformers_table
from jaxmodels.models.tables.links import WeightTable, renamed, substituting

# From transformers' names to GGUF's, applied in order. The name of a block's last norm misleads in GGUF.
_TOWER_NAMES = (
    *GEMMA_TOWER_NAMES,
    (r"^model\.vision_tower\.timm_model\.blocks", "v.blk"),
    (r"^model\.vision_tower\.timm_model", "v"),
    (r"_embedding_norm", "_emb_norm"),
    (r"subsample_conv_projection\.conv_(\d)(\.conv)?", r"conv1d.\1"),
    (r"subsample_conv_projection\.input_proj_linear", "pre_encode.out"),
    (r"conformer\.(\d+)\.norm\b", r"blk.\1.layer_pre_norm"),
    (r"conformer", "blk"),
    (r"attention\.pre_attn_norm", "ln1"),
    (r"attention\.post_norm", "ln2"),
    (r"attention\.post", "attn_out"),
    (r"attention\.attn\.([qkv])_proj", r"attn_\1"),
    (r"attention\.attn\.relative_position_embedding\.pos_proj", "linear_pos"),
    (r"attention\.attn\.", ""),
)


def mmproj_table(config: Gemma3nConfig) -> WeightTable:
    """Returns the towers' table, which differs from transformers' only in its names."""
    return renamed(transformers_table(replace(config, decoder=None)), substituting(_TOWER_NAMES))


def write_towers(config: Gemma3nConfig, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Returns the mmproj's metadata and tensors. It copies llama.cpp's converter, though some values mean nothing."""
    metadata: dict[str, Any] = {}
    if any(name.startswith("v.") for name in tensors):
        assert config.vision
        hidden_size = config.vision.tower.hidden_size
        sizes = {"image_size": 768, "patch_size": 3, "block_count": 128, "attention.head_count": 8}
        pixels = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "attention.layer_norm_epsilon": 1e-6}
        metadata |= tower_metadata("vision", "gemma3nv", hidden_size, config.hidden_size, sizes | pixels)
    if any(name.startswith("a.") for name in tensors):
        assert config.audio
        tower = config.audio.tower
        sizes = {"num_mel_bins": tower.mel_bins, "block_count": tower.depth, "attention.head_count": tower.heads}
        audio_keys = sizes | {"attention.layer_norm_epsilon": 1e-5}
        metadata |= tower_metadata("audio", "gemma3na", tower.hidden_size, config.hidden_size, audio_keys)
    for name, tensor in tensors.items():
        if re.search(r"gamma$|stem\.conv\.bias", name):
            tensors[name] = tensor.reshaped((1, tensor.size, 1, 1))
        elif "conv_dw" in name:
            tensors[name] = tensor.reshaped((tensor.shape[0], tensor.shape[-1]))
    return metadata, tensors
