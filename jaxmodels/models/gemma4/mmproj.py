"""Gemma 4's towers in GGUF, as llama.cpp stores them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmodels.formats.tensor import LazyTensor, Shape
from jaxmodels.models.common.family import Tensors
from jaxmodels.models.common.gguf import GEMMA_TOWER_NAMES, as_written, stored_shape, tower_metadata
from jaxmodels.models.gemma4.config import AudioConfig, Gemma4Config, VisionConfig
from jaxmodels.models.gemma4.tables import transformers_table
from jaxmodels.models.tables.links import WeightTable, renamed, substituting
from jaxmodels.progress import log
from jaxmodels.settings import Settings

# From transformers' names to GGUF's, applied in order.
_TOWER_NAMES = (
    (r"\.linear\.weight", ".weight"),
    *GEMMA_TOWER_NAMES,
    (r"^model\.vision_(tower|embedder)", "v"),
    (r"(encoder\.)?layers", "blk"),
    (r"patch_embedder\.input_proj|patch_dense", "patch_embd"),
    (r"patch_embedder\.position_embedding_table|pos_embedding", "position_embd.weight"),
    (r"patch_ln", "patch_norm."),
    (r"pos_norm", "patch_norm.3"),
    (r"input_layernorm", "ln1"),
    (r"pre_feedforward_layernorm|norm_out", "ln2"),
    (r"post_attention_layernorm|norm_post_attn", "attn_post_norm"),
    (r"norm_pre_attn", "attn_pre_norm"),
    (r"post_feedforward_layernorm", "ffn_post_norm"),
    (r"mlp\.(\w+)_proj", r"ffn_\1"),
    (r"self_attn\.(o_proj|post)", "attn_out"),
    (r"self_attn\.relative_k_proj", "attn_k_rel"),
    (r"self_attn\.per_dim_scale", "per_dim_scale.weight"),
    (r"self_attn\.([qkv])(_proj)?", r"attn_\1"),
    (r"subsample_conv_projection\.layer(\d)(\.conv)?", r"conv1d.\1"),
    (r"subsample_conv_projection\.input_proj_linear", "input_projection"),
    (r"output_proj", "pre_encode.out"),
)
_PATCHES = "v.patch_embd.weight"
_POSITIONS = "v.position_embd.weight"
# These run over the values of a patch, which llama.cpp takes one colour after another and we pixel by pixel.
_BY_COLOUR = (_PATCHES, "v.patch_norm.1.weight", "v.patch_norm.1.bias")
# These are stored after their softplus.
_SCALES = "per_dim_scale.weight"
_EPS = "attention.layer_norm_epsilon"

_ShapeOf = Callable[[str, int], Shape]
"""Returns the shape of a module's weight, which must have that rank."""


def mmproj_table(config: Gemma4Config) -> WeightTable:
    table = renamed(transformers_table(replace(config, decoder=None)), substituting(_TOWER_NAMES))
    return [row.replace(layout_text="PAD -> APD") if row.name == _POSITIONS else row for row in table]


def tower_settings(metadata: Settings, tensors: Tensors, beside: Settings) -> dict[str, Any]:
    """Returns the keys of config.json for the towers that there are. What no shape tells stays as it is `beside`."""
    projectors = (metadata.text(f"clip.{part}.projector_type", "") for part in ("vision", "audio"))
    unified = any(projector.startswith("gemma4u") for projector in projectors)
    kind = "gemma4_unified" if unified else "gemma4"
    source = f"The mmproj beside {metadata.source}"

    def shape(name: str, rank: int) -> Shape:
        return stored_shape(tensors, f"{name}.weight", rank, source)

    towers = {}
    if any(name.startswith("v.") for name in tensors):
        towers["vision"] = _vision_settings(metadata)
        towers["vision"] |= _embedder_settings(shape) if unified else _vision_tower_settings(metadata, tensors, shape)
    if any(name.startswith(("a.", "mm.a.")) for name in tensors):
        output_size = shape("mm.a.input_projection", 2)[1]
        if unified:
            towers["audio"] = {"audio_embed_dim": output_size}
        else:
            towers["audio"] = _conformer_settings(metadata, tensors, shape) | {"output_proj_dims": output_size}
    if not towers:
        return {}
    sections = {
        f"{part}_config": {**beside.section(f"{part}_config").values, **values, "model_type": f"{kind}_{part}"}
        for part, values in towers.items()
    }
    return {**sections, "model_type": kind}


def _vision_settings(metadata: Settings) -> dict[str, Any]:
    return {
        "patch_size": metadata.integer("clip.vision.patch_size"),
        "pooling_kernel_size": metadata.integer("clip.vision.projector.scale_factor", 3),
        "rms_norm_eps": as_written(metadata.number(f"clip.vision.{_EPS}", 1e-6)),
    }


def _embedder_settings(shape: _ShapeOf) -> dict[str, Any]:
    _, positions, hidden_size = shape("v.position_embd", 3)
    return {"mm_embed_dim": hidden_size, "output_proj_dims": hidden_size, "mm_posemb_size": positions}


def _vision_tower_settings(metadata: Settings, tensors: Tensors, shape: _ShapeOf) -> dict[str, Any]:
    _, positions, hidden_size = shape("v.position_embd", 3)
    (head_dim,) = shape("v.blk.0.attn_q_norm", 1)
    return {
        "hidden_size": hidden_size,
        "position_embedding_size": positions,
        "num_hidden_layers": metadata.integer("clip.vision.block_count"),
        "intermediate_size": shape("v.blk.0.ffn_up", 2)[0],
        "head_dim": head_dim,
        "num_attention_heads": shape("v.blk.0.attn_q", 2)[0] // head_dim,
        "num_key_value_heads": shape("v.blk.0.attn_k", 2)[0] // head_dim,
        "standardize": "v.std_scale" in tensors,
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
    }


def _conformer_settings(metadata: Settings, tensors: Tensors, shape: _ShapeOf) -> dict[str, Any]:
    """Leaves out the epsilon, which is wrong in early files."""
    hidden_size, kernel = shape("a.blk.0.conv_dw", 2)
    return {
        "hidden_size": hidden_size,
        "conv_kernel_size": kernel,
        "num_hidden_layers": metadata.integer("clip.audio.block_count"),
        "num_attention_heads": metadata.integer("clip.audio.attention.head_count"),
        "subsampling_conv_channels": [shape(f"a.conv1d.{i}", 4)[0] for i in range(2)],
        "use_clipped_linears": "a.blk.0.attn_q.input_max" in tensors,
    }


def read_towers(tensors: Tensors) -> Tensors:
    """Undoes `write_towers`, but for the axes of length 1, which a table ignores."""
    tensors = dict(tensors)
    for name, tensor in tensors.items():
        if name in _BY_COLOUR:
            tensors[name] = _transposed_patches(tensor, (3, -1))
        elif name.endswith(_SCALES):
            tensors[name] = tensor.mapped(lambda values: np.log(np.expm1(values.astype(np.float64))), tensor.dtype)
    return tensors


def write_towers(config: Gemma4Config, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    metadata: dict[str, Any] = {}
    if _PATCHES in tensors:
        assert config.vision
        metadata |= _vision_metadata(config.vision, config.hidden_size)
    if "mm.a.input_projection.weight" in tensors:
        assert config.audio
        metadata |= _audio_metadata(config.audio, config.hidden_size)
    for name, tensor in tensors.items():
        if name in _BY_COLOUR:
            tensors[name] = _transposed_patches(tensor, (-1, 3))
        elif name.endswith(_SCALES):
            tensors[name] = tensor.mapped(lambda values: np.logaddexp(0, values), tensor.dtype)
        elif "conv_dw" in name:
            tensors[name] = tensor.reshaped((tensor.shape[0], tensor.shape[-1]))
        elif not tensor.shape:
            tensors[name] = tensor.reshaped((1,))
    vision = config.vision
    if _PATCHES in tensors and vision and vision.tower:
        tensors[_PATCHES] = tensors[_PATCHES].reshaped((vision.hidden_size, 3, vision.patch, vision.patch))
    return metadata, tensors


def _vision_metadata(vision: VisionConfig, text_hidden_size: int) -> dict[str, Any]:
    tower = vision.tower
    values = {
        "image_size": 224,  # Unused, but required.
        "patch_size": vision.patch,
        "projector.scale_factor": vision.pool,
        "feed_forward_length": tower.intermediate_size if tower else 0,
        "block_count": tower.depth if tower else 0,
        "attention.head_count": tower.attention.heads if tower else 0,
        _EPS: vision.norm_eps,
        "image_mean": [0.0] * 3,
        "image_std": [1.0] * 3,
    }
    if tower:
        spec = tower.attention
        assumed = {
            "head_dim": (spec.head_dim, spec.hidden_size / spec.heads),
            "num_key_value_heads": (spec.kv_heads, spec.heads),
            "rope_theta": (spec.rope_theta, 100),
        }
        _warn_if_unusual("vision", assumed)
    # Without `use_gelu`, llama.cpp takes a rougher approximation of GELU.
    projector = "gemma4v" if tower else "gemma4uv"
    return tower_metadata("vision", projector, vision.hidden_size, text_hidden_size, values) | {"use_gelu": True}


def _audio_metadata(audio: AudioConfig, text_hidden_size: int) -> dict[str, Any]:
    tower = audio.tower
    if tower is None:
        assumed = {"audio_embed_dim": (audio.output_size, 640), "rms_norm_eps": (audio.norm_eps, 1e-6)}
        _warn_if_unusual("audio", assumed)
        values = {"feed_forward_length": 0, "block_count": 0, "attention.head_count": 0, "num_mel_bins": 128}
        return tower_metadata("audio", "gemma4ua", audio.output_size, text_hidden_size, values | {_EPS: audio.norm_eps})
    assumed = {
        "attention_context_left": (tower.span + 1, 13),
        "attention_logit_cap": (tower.logit_cap, 50),
        "conv_kernel_size": (tower.kernel, 5),
        "gradient_clipping": (tower.activation_limit, 1e10),
        "residual_weight": (tower.residual_weight, 0.5),
        "rms_norm_eps": (audio.norm_eps, 1e-6),
    }
    _warn_if_unusual("audio", assumed)
    values = {"block_count": tower.depth, "attention.head_count": tower.heads, "num_mel_bins": tower.mel_bins}
    return tower_metadata("audio", "gemma4a", tower.hidden_size, text_hidden_size, values | {_EPS: audio.norm_eps})


def _warn_if_unusual(part: str, actual_and_assumed: dict[str, tuple[float, float]]) -> None:
    for key, (actual, assumed) in actual_and_assumed.items():
        if actual != assumed:
            log.warning(
                "llama.cpp assumes that `%s_config.%s` is %g, and not this model's %g. jaxmodels runs the file rightly "
                "with its config.json.",
                part,
                key,
                assumed,
                actual,
            )


def _transposed_patches(tensor: LazyTensor, grid: tuple[int, int]) -> LazyTensor:
    """Views each patch's values as this grid of colours and pixels, and transposes it."""
    if len(tensor.shape) == 1:
        return _transposed_patches(tensor.reshaped((1, tensor.size)), grid).reshaped(tensor.shape)
    matrix = tensor.reshaped((tensor.shape[0], math.prod(tensor.shape[1:])))
    if matrix.shape[1] % 3:
        return matrix  # The table reports its shape.
    return matrix.mapped(lambda rows: rows.reshape(len(rows), *grid).swapaxes(1, 2), matrix.dtype)
