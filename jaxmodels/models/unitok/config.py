"""UniTok's sizes. The release has no config, so they are read from its shapes; the keys are this project's own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.models.common.config import ModelConfig
from jaxmodels.settings import Settings

PATCH = 16
"""How many pixels lie along the side of a token."""
STEM = "encoder.patch_embed.backbone"

_AXES = {
    "hidden_size": ("fc_norm.bias", 0),
    "intermediate_size": ("encoder.blocks.0.mlp.w0.bias", 0),
    "outer_channels": (f"{STEM}.stem.conv1.bias", 0),
    "inner_channels": (f"{STEM}.pool.norm.bias", 0),
    "latent_size": ("quant_proj.proj.bias", 0),
    "codebook_size": ("quantizer.codebooks.0.codebook.weight", 0),
    "embedding_size": ("projection.bias", 0),
    "text_vocab_size": ("text_encoder.token_embedding.weight", 0),
    "text_context": ("text_encoder.positional_embedding", 0),
    "text_hidden_size": ("text_encoder.positional_embedding", -1),
    "text_intermediate_size": ("text_encoder.transformer.resblocks.0.mlp.c_fc.bias", 0),
}
_COUNTS = {
    f"{STEM}.stages.0": "encoder_outer_layers",
    f"{STEM}.stages.1": "encoder_inner_layers",
    "encoder.blocks": "encoder_layers",
    "quantizer.codebooks": "num_codebooks",
    "decoder.blocks": "decoder_layers",
    "decoder.up_conv2": "decoder_inner_layers",
    "decoder.up_conv3": "decoder_outer_layers",
    "text_encoder.transformer.resblocks": "text_layers",
}
_NUMBERED = re.compile(rf"({'|'.join(_COUNTS)})\.(\d{{1,3}})\.")


@dataclass(frozen=True)
class TransformerConfig:
    hidden_size: int
    intermediate_size: int
    heads: int
    depth: int


@dataclass(frozen=True)
class TowerConfig:
    """The encoder or the decoder: two convolutional stages, of which the outer is nearer the pixels, and a ViT."""

    transformer: TransformerConfig
    outer: int
    """The outer stage's channels."""
    outer_depth: int
    inner: int
    """The inner stage's channels."""
    inner_depth: int


@dataclass(frozen=True)
class QuantizerConfig:
    hidden_size: int
    latent: int
    codebooks: int
    codebook_size: int
    embedding: int


@dataclass(frozen=True)
class TextConfig:
    transformer: TransformerConfig
    vocab_size: int
    max_position_embeddings: int
    embedding: int


@dataclass(frozen=True)
class UniTokConfig(ModelConfig):
    vision: TowerConfig | None
    quantizer: QuantizerConfig | None
    decoder: TowerConfig | None
    text: TextConfig | None
    image_size: int


def sizes_from_shapes(tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    if not any(name.startswith(("quant_proj.", "post_quant_proj.")) for name in tensors):
        return {}
    sizes = {}
    for key, (name, axis) in _AXES.items():
        if name in tensors:
            shape = tensors[name].shape
            sizes[key] = shape[axis] if shape else 0
    for name in tensors:
        if match := _NUMBERED.match(name):
            key = _COUNTS[match[1]]
            sizes[key] = max(sizes.get(key, 0), int(match[2]) + 1)
    return sizes


def read_config(settings: Settings) -> UniTokConfig:
    def multiple(key: str, unit: int) -> int:
        value = settings.integer(key)
        if value % unit:
            settings.refuse(key, f"a multiple of {unit}")
        return value

    def transformer(prefix: str, depth_key: str) -> TransformerConfig:
        head_dim = settings.integer("head_size", 64)
        hidden_size = multiple(f"{prefix}hidden_size", head_dim)
        intermediate_size = settings.integer(f"{prefix}intermediate_size")
        return TransformerConfig(hidden_size, intermediate_size, hidden_size // head_dim, settings.integer(depth_key))

    def tower(side: str) -> TowerConfig:
        return TowerConfig(
            transformer("", f"{side}_layers"),
            outer=settings.integer("outer_channels"),
            outer_depth=settings.integer(f"{side}_outer_layers"),
            inner=settings.integer("inner_channels"),
            inner_depth=settings.integer(f"{side}_inner_layers"),
        )

    codebooks = settings.integer("num_codebooks")
    embedding = settings.integer("embedding_size")
    latent = multiple("latent_size", codebooks)
    codebook_size = settings.integer("codebook_size")
    vocab_size = settings.integer("text_vocab_size")
    max_position_embeddings = settings.integer("text_context", least=2)
    return UniTokConfig(
        tower("encoder"),
        QuantizerConfig(multiple("hidden_size", latent), latent, codebooks, codebook_size, embedding),
        tower("decoder"),
        TextConfig(transformer("text_", "text_layers"), vocab_size, max_position_embeddings, embedding),
        multiple("image_size", PATCH),
    )
