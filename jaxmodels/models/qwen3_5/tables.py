"""Qwen3.5's weight table, in each of the ways that its writers lay it out."""

import functools
import re
from dataclasses import dataclass

from jaxmodels.formats.tensor import TensorSet
from jaxmodels.layers.specs import DeltaSpec, ExpertsSpec
from jaxmodels.models.common.family import NamingScheme, native_scheme
from jaxmodels.models.qwen3_5.config import QwenConfig, TextConfig, VisionConfig
from jaxmodels.models.tables.layers import (
    ExpertsForm,
    attention_table,
    experts_form,
    experts_table,
    feed_forward_table,
    transformer_block_table,
)
from jaxmodels.models.tables.links import (
    TRANSPOSED,
    WeightTable,
    convolution,
    in_part,
    layer_norms,
    linear,
    link,
    norms,
    stacked,
    under,
    unused,
)
from jaxmodels.settings import Settings

TOWER_NAMES = r"^((model\.)?(language_model\.)?visual|vision_tower)\."
_DECODER_NAMES = r"^(model\.language_model|language_model\.model|model)\.(layers|norm|embed_tokens)\."
DRAFT_HEAD = r"(.*\.)?mtp\."
_DRAFT_LAYERS = "mtp_num_hidden_layers"


@dataclass(frozen=True)
class StoredForm:
    """How one writer names and lays out the tensors. The defaults are the release's."""

    decoder: str | None = None
    tower: str = "model.visual"
    experts: ExpertsForm = "fused"
    ones_added: bool = False
    """Whether the norms that scale by 1 + w are stored as that sum, as MLX stores them."""
    channels_last: bool = False


_RELEASE = StoredForm()


def recognise(stored: TensorSet) -> list[NamingScheme]:
    if stored.format == "orbax":
        return [native_scheme(release_table)]

    names = [name for name in stored.tensors if "mtp." not in name]

    def first_match(pattern: str) -> re.Match[str] | None:
        for name in names:
            if match := re.search(pattern, name):
                return match
        return None

    def last_axis_is(size: int, pattern: str, *, default: bool) -> bool:
        match = first_match(pattern)
        return default if match is None else stored.tensors[match.string].shape[-1:] == (size,)

    decoder = first_match(_DECODER_NAMES)
    tower = first_match(TOWER_NAMES)
    if not (decoder or tower):
        return []
    is_mlx = last_axis_is(1, r"linear_attn\.conv1d\.weight", default=False)
    default_tower = "vision_tower" if is_mlx else StoredForm.tower
    form = StoredForm(
        decoder=decoder[1] if decoder else None,
        tower=tower[1] if tower else default_tower,
        experts=experts_form(names),
        ones_added=is_mlx,
        channels_last=last_axis_is(3, r"patch_embed\.proj\.weight", default=is_mlx),
    )
    format = "mlx" if is_mlx or form.channels_last else "safetensors"
    return [NamingScheme(format, functools.partial(release_table, form=form), ignored=DRAFT_HEAD)]


def release_table(config: QwenConfig, form: StoredForm = _RELEASE) -> WeightTable:
    assert config.decoder
    prefix = form.decoder or ("model" if config.text_only else "model.language_model")
    head = link("head.w", (config.decoder.vocab_size, config.hidden_size), "lm_head.weight")
    head_prefix = "language_model" if prefix == "language_model.model" else ""
    head = under("", head_prefix, unused(head, when=config.decoder.tied_head))
    body = under("", prefix, _decoder(config.decoder, form))
    return in_part("decoder", body + head) + tower_table(config, form)


def tower_table(config: QwenConfig, form: StoredForm = _RELEASE) -> WeightTable:
    tower = _tower(config.vision, config.hidden_size, form) if config.vision else []
    return in_part("vision", under("vision_encoder", form.tower, tower))


def _decoder(text: TextConfig, form: StoredForm) -> WeightTable:
    hidden_size = text.hidden_size
    table = link("embedder.input_embedding", (text.vocab_size, hidden_size), "embed_tokens.weight")
    if text.experts:
        mlp = _mixture(hidden_size, text.experts, text.intermediate_size[0], form)
    else:
        mlp = feed_forward_table(hidden_size, text.intermediate_size[0])
    in_every_layer = under("mlp", "mlp", mlp)
    in_every_layer += norms(hidden_size, pre_attention_norm="input_layernorm", pre_ffw_norm="post_attention_layernorm")
    for index, spec in enumerate(text.attention):
        mixer = _delta_net(spec) if isinstance(spec, DeltaSpec) else attention_table(spec)
        table += under(f"layer_{index}", f"layers.{index}", mixer + in_every_layer)
    table += norms(hidden_size, final_norm="norm")
    if not form.ones_added:
        return table
    return [row.replace(shift=-1.0) if re.search(r"(?<!output)_norm\.scale$", row.variable) else row for row in table]


def _projection(module: str, name: str, inputs: int, outputs: int) -> WeightTable:
    return link(f"{module}.w", (inputs, outputs), f"{name}.weight", TRANSPOSED)


def _delta_net(spec: DeltaSpec) -> WeightTable:
    hidden_size = spec.hidden_size
    heads = spec.value_heads
    values_size = spec.value_heads * spec.value_size
    table = [
        *_projection("qkv", "in_proj_qkv", hidden_size, spec.channels),
        *link("taps", (spec.kernel, spec.channels), "conv1d.weight", "KF -> F1K"),
        *_projection("rate", "in_proj_b", hidden_size, heads),
        *_projection("decay", "in_proj_a", hidden_size, heads),
        *link("decay_bias", (heads,), "dt_bias"),
        *(row.replace(keep_dtype=True) for row in link("log_decay_scale", (heads,), "A_log")),
        *_projection("gate", "in_proj_z", hidden_size, values_size),
        *norms(spec.value_size, output_norm="norm"),
        *_projection("output", "out_proj", values_size, hidden_size),
    ]
    return under("attn", "linear_attn", table)


def _mixture(hidden_size: int, spec: ExpertsSpec, shared_intermediate_size: int, form: StoredForm) -> WeightTable:
    experts_name = "switch_mlp" if form.experts == "stacked" else "experts"
    return [
        *_projection("router", "gate", hidden_size, spec.count),
        *under("experts", experts_name, experts_table(hidden_size, spec, form.experts)),
        *under("shared", "shared_expert", feed_forward_table(hidden_size, shared_intermediate_size)),
        *_projection("shared_gate", "shared_expert_gate", hidden_size, 1),
    ]


def _tower(vision: VisionConfig, text_hidden_size: int, form: StoredForm) -> WeightTable:
    def mlp(inputs: int, intermediate_size: int, outputs: int) -> WeightTable:
        up = linear("up", "linear_fc1", inputs, intermediate_size)
        return up + linear("down", "linear_fc2", intermediate_size, outputs)

    hidden_size = vision.hidden_size
    merged_size = vision.hidden_size * vision.merge**2
    block = transformer_block_table(hidden_size, vision.heads, mlp(hidden_size, vision.intermediate_size, hidden_size))
    kernel_shape = (vision.frames, vision.patch, vision.patch, 3, hidden_size)
    axes = "OTHWI" if form.channels_last else "OITHW"
    return [
        *convolution("patch_embedding", "patch_embed.proj", kernel_shape, f"THWIO -> {axes}"),
        *link("positions", (vision.positions_side**2, hidden_size), "pos_embed.weight"),
        *stacked("stacked_layers", [under("", f"blocks.{index}", block) for index in range(vision.depth)]),
        *layer_norms(hidden_size, merger_norm="merger.norm"),
        *under("merger", "merger", mlp(merged_size, merged_size, text_hidden_size)),
    ]


def without_draft_head(settings: Settings) -> Settings:
    """llama.cpp and vLLM look for as many layers of the draft head as the config names."""
    if settings.values.get(_DRAFT_LAYERS):
        settings = settings.updated({_DRAFT_LAYERS: 0})
    if "text_config" in settings:
        settings = settings.updated({"text_config": without_draft_head(settings.section("text_config")).values})
    return settings
