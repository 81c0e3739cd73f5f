"""Qwen3.5's vision tower in GGUF, where llama.cpp takes it for Qwen3-VL's."""

from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.models.common.family import Tensors
from jaxmodels.models.common.gguf import matrix_shape, tower_metadata
from jaxmodels.models.qwen3_5.config import QwenConfig
from jaxmodels.models.qwen3_5.tables import tower_table
from jaxmodels.models.tables.links import CONVOLUTION, WeightTable, renamed, substituting
from jaxmodels.settings import Settings

PROJECTOR = "qwen3vl_merger"
_NAMES = (
    (r"^model\.visual", "v"),
    (r"v\.merger\.linear_fc1", "mm.0"),
    (r"v\.merger\.linear_fc2", "mm.2"),
    (r"merger\.norm", "post_ln"),
    (r"patch_embed\.proj", "patch_embd"),
    (r"pos_embed", "position_embd"),
    (r"blocks", "blk"),
    (r"norm([12])", r"ln\1"),
    (r"attn\.qkv", "attn_qkv"),
    (r"attn\.proj", "attn_out"),
    (r"mlp\.linear_fc1", "ffn_up"),
    (r"mlp\.linear_fc2", "ffn_down"),
)
# llama.cpp has no convolution over time, so each of a patch's two frames has a kernel of its own.
_KERNELS = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def mmproj_table(config: QwenConfig) -> WeightTable:
    table = renamed(tower_table(config), substituting(_NAMES))
    kernels = [row for row in table if row.name == _KERNELS[0]]
    table = [row for row in table if row.name != _KERNELS[0]]
    for kernel in kernels:
        for frame, name in enumerate(_KERNELS):
            table.append(kernel.replace(name=name, index=(frame,), layout_text=CONVOLUTION))
    return table


def tower_settings(metadata: Settings, tensors: Tensors) -> dict[str, Any]:
    """Returns the `vision_config`, which is empty if there is no mmproj."""
    if "clip.has_vision_encoder" not in metadata:
        return {}
    for key, value in _PIXELS.items():
        metadata.require_one_of(f"clip.vision.{key}", value)
    intermediate_size, hidden_size = matrix_shape(tensors, "v.blk.0.ffn_up.weight", metadata.source)
    return {
        "depth": metadata.integer("clip.vision.block_count"),
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_heads": metadata.integer("clip.vision.attention.head_count"),
        "num_position_embeddings": matrix_shape(tensors, "v.position_embd.weight", metadata.source)[0],
        "out_hidden_size": metadata.integer("clip.vision.projection_dim"),
        "patch_size": metadata.integer("clip.vision.patch_size"),
        "spatial_merge_size": metadata.integer("clip.vision.spatial_merge_size", 2),
    }


def write_towers(config: QwenConfig, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    vision = config.vision
    assert vision
    if (vision.frames, vision.merge, vision.rope_theta) != (len(_KERNELS), 2, 1e4):
        raise InputError(
            "GGUF holds only a tower with the released `temporal_patch_size`, `spatial_merge_size` and `rope_theta` "
            "(2, 2 and 10000). Use safetensors."
        )
    sizes = {
        "image_size": vision.positions_side * vision.patch,
        "patch_size": vision.patch,
        "feed_forward_length": vision.intermediate_size,
        "block_count": vision.depth,
        "attention.head_count": vision.heads,
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": vision.merge,
        "is_deepstack_layers": [False] * vision.depth,
    }
    metadata = tower_metadata("vision", PROJECTOR, vision.hidden_size, config.hidden_size, sizes | _PIXELS)
    # For a file with one tower, llama.cpp's converter writes this key without the tower's prefix.
    metadata["projector_type"] = metadata.pop("vision.projector_type")
    return metadata | {"use_gelu": True}, tensors
