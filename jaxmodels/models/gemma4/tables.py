"""Gemma 4's weight tables."""

import functools
import re
from collections.abc import Collection

from jaxmodels.formats.tensor import TensorSet
from jaxmodels.layers.specs import ConformerSpec, ExpertsSpec
from jaxmodels.models.common.family import NamingScheme
from jaxmodels.models.gemma4.config import AudioConfig, Gemma4Config, Gemma4DecoderConfig, VisionConfig, VisionTower
from jaxmodels.models.tables.extras import range_links
from jaxmodels.models.tables.layers import (
    ExpertsForm,
    conformer_block_table,
    experts_form,
    experts_table,
    gemma_block_table,
    gemma_decoder_table,
    gemma_mlx_table,
    subsampler_table,
)
from jaxmodels.models.tables.links import (
    TRANSPOSED,
    WeightTable,
    in_part,
    layer_norms,
    linear,
    link,
    native,
    norms,
    renamed,
    stacked,
    substituting,
    under,
    unused,
)

_CONFORMER_NAMES = {
    "fflayer_start": "feed_forward1",
    "fflayer_end": "feed_forward2",
    "self_atten": "self_attn",
    "pos_proj": "relative_k_proj.weight",
    "post": "self_attn.post",
    "pre_norm": "norm_pre_attn",
    "post_norm": "norm_post_attn",
    "final_ln": "norm_out",
}
_AUDIO_STACK = "audio_encoder.conformer.stacked_layers.block"
_EXTRA_ROWS = 128
# In a layer with experts, DeepMind calls those `mlp` and the plain MLP `mlp2`, and crosses the norms' numbers.
_orbax_name_with_experts = substituting(
    [
        (r"^(layer_\d+)\.mlp\.", r"\1.mlp2."),
        (r"^(layer_\d+)\.pre_ffw_norm\.", r"\1.pre_ffw2_norm."),
        (r"\.post_mlp_norm\.", ".post_ffw2_norm."),
        (r"\.moe\.pre_norm\.", ".pre_ffw_norm."),
        (r"\.moe\.post_norm\.", ".post_ffw1_norm."),
        (r"\.moe\.router_norm\.scale", ".mlp.router_scale"),
        (r"\.moe\.router\.", ".mlp.router_logits."),
        (r"\.moe\.(experts\.)?", ".mlp."),
    ]
)
# Some quantisers write the experts as vLLM names them.
_name_under_moe = substituting([(r"\.experts\.", ".moe.experts.")])
_unified_module_name = substituting(
    [(r"\.embed_vision\.", ".embed_vision.multimodal_embedder."), (r"\.vision_embedder\.", ".embed_vision.")]
)


def recognise(stored: TensorSet) -> list[NamingScheme[Gemma4Config]]:
    by_module = any(".multimodal_embedder." in name for name in stored.tensors)
    experts = experts_form(stored.tensors)
    table = functools.partial(transformers_table, experts=experts)
    if any(".moe.experts." in name for name in stored.tensors) and stored.format != "orbax":
        return [NamingScheme("safetensors", lambda config: renamed(table(config), _name_under_moe))]
    schemes = [
        NamingScheme("mlx" if experts == "stacked" else "safetensors", module_table if by_module else table),
        NamingScheme("orbax", functools.partial(_orbax_table_of, stored.tensors)),
    ]
    if any(name.startswith(("language_model.", "embed_vision.", "embed_audio.")) for name in stored.tensors):
        schemes.append(NamingScheme("mlx", lambda config: gemma_mlx_table(table(config))))
    return schemes


def transformers_table(config: Gemma4Config, experts: ExpertsForm = "fused") -> WeightTable:
    prefix = "model" if config.text_only else "model.language_model"
    table = _decoder(config.decoder, prefix, experts) if config.decoder else []
    if vision := config.vision:
        encoder = _vision(vision, vision.tower) if vision.tower else _patch_embedder(vision)
        table += in_part("vision", encoder + _to_text("mm", "vision", vision.hidden_size, config.hidden_size))
    if audio := config.audio:
        encoder = _audio(audio, audio.tower) if audio.tower else []
        table += in_part("audio", encoder + _to_text("audio", "audio", audio.output_size, config.hidden_size))
    return table


def module_table(config: Gemma4Config) -> WeightTable:
    """Follows transformers' modules, which for 12B's pictures are named otherwise than its files' tensors."""
    table = transformers_table(config)
    return renamed(table, _unified_module_name) if config.unified else table


def orbax_table(config: Gemma4Config) -> WeightTable:
    """Follows the module's own tree, but for the experts, and the audio layers, which have keys with a slash."""
    table = []
    for row in native(transformers_table(config)):
        if row.variable.startswith(_AUDIO_STACK):
            for layer in range(row.shape[0]):
                name = row.name.replace(_AUDIO_STACK, f"audio_encoder.conformer/stacked_layers_{layer}")
                table.append(row.replace(name=name, index=(layer,)))
        else:
            table.append(row)
    if not config.unified:
        # The release holds two embedding matrices that neither reference reads.
        vision_size = config.vision.hidden_size if config.vision else 0
        audio_size = config.audio.output_size if config.audio else 0
        for medium, size in (("mm", vision_size), ("audio", audio_size)):
            name = f"embedder.{medium}_input_embedding_extra"
            table += unused(link(name, (_EXTRA_ROWS, size), name))
    return renamed(table, _orbax_name_with_experts) if config.decoder and config.decoder.experts else table


def _orbax_table_of(stored: Collection[str], config: Gemma4Config) -> WeightTable:
    """DeepMind's package saves some weights without the `.w` that they have in the release."""

    def as_stored(name: str) -> str:
        bare_name = name.removesuffix(".w")
        return bare_name if bare_name in stored else name

    return renamed(orbax_table(config), as_stored)


def _decoder(text: Gemma4DecoderConfig, prefix: str, experts: ExpertsForm) -> WeightTable:
    in_every_layer = link("skip_scale", (1,), "layer_scalar")
    if text.experts:
        in_every_layer += norms(text.hidden_size, post_mlp_norm="post_feedforward_layernorm_1")
        in_every_layer += under("moe", "", _mixture(text.hidden_size, text.experts, experts))
    return gemma_decoder_table(text, prefix, in_every_layer)


def _mixture(hidden_size: int, spec: ExpertsSpec, form: ExpertsForm) -> WeightTable:
    experts_name = "experts.switch_glu" if form == "stacked" else "experts"
    return [
        *norms(hidden_size, pre_norm="pre_feedforward_layernorm_2", post_norm="post_feedforward_layernorm_2"),
        *link("router_norm.scale", (hidden_size,), "router.scale"),
        *link("router.w", (hidden_size, spec.count), "router.proj.weight", TRANSPOSED),
        *link("per_expert_scale", (spec.count,), "router.per_expert_scale"),
        *under("experts", experts_name, experts_table(hidden_size, spec, form)),
    ]


def _clippable(block: WeightTable, clipped: bool) -> WeightTable:
    """Renames a tower's projections, which transformers wraps in a module that holds their clip ranges."""
    table = []
    for row in block:
        if row.variable.endswith((".w", ".kernel")) and not re.search("pos_proj|depthwise", row.variable):
            row = row.replace(name=row.name.replace(".weight", ".linear.weight"))
            if clipped:
                table += range_links(row)
        table.append(row)
    return table


def _vision(vision: VisionConfig, tower: VisionTower) -> WeightTable:
    hidden_size = vision.hidden_size
    entry = link("input_projection.w", (3 * vision.patch**2, hidden_size), "input_proj.weight", TRANSPOSED)
    entry += link("pos_emb", (vision.position_count, 2, hidden_size), "position_embedding_table", "PAD -> APD")
    block = _clippable(gemma_block_table(tower.attention, tower.intermediate_size), tower.attention.clipped)
    blocks = [under("", f"encoder.layers.{index}", block) for index in range(tower.depth)]
    table = under("entry", "patch_embedder", entry) + stacked("transformer.stacked_layers", blocks)
    if tower.standardize:
        table += link("standardize.bias", (hidden_size,), "std_bias")
        table += link("standardize.scale", (hidden_size,), "std_scale")
    return under("vision_encoder", "model.vision_tower", table)


def _patch_embedder(vision: VisionConfig) -> WeightTable:
    patch_values = 3 * vision.token_side**2
    hidden_size = vision.hidden_size
    table = [
        *layer_norms(patch_values, patch_ln1="patch_ln1"),
        *linear("patch_dense", "patch_dense", patch_values, hidden_size),
        *layer_norms(hidden_size, patch_ln2="patch_ln2", pos_norm="pos_norm"),
        *link("pos_emb", (vision.position_count, 2, hidden_size), "pos_embedding"),
    ]
    return under("vision_encoder", "model.vision_embedder", table)


def _audio(audio: AudioConfig, tower: ConformerSpec) -> WeightTable:
    block = _clippable(conformer_block_table(tower, _CONFORMER_NAMES), tower.clipped)
    table = [
        *subsampler_table(tower, "layer"),
        *stacked("conformer.stacked_layers", [under("", f"layers.{i}", block) for i in range(tower.depth)]),
        *link("output_projection.kernel", (tower.hidden_size, audio.output_size), "output_proj.weight", TRANSPOSED),
        *link("output_projection.bias", (audio.output_size,), "output_proj.bias"),
    ]
    return under("audio_encoder", "model.audio_tower", table)


def _to_text(module: str, stored: str, tower_size: int, text_hidden_size: int) -> WeightTable:
    name = f"model.embed_{stored}.embedding_projection.weight"
    return link(f"embedder.{module}_input_projection.w", (tower_size, text_hidden_size), name, TRANSPOSED)
