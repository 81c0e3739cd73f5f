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
    Table,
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

    def first(pattern: str) -> re.Match[str] | None:
        return next(filter(None, (re.search(pattern, name) for name in stored.tensors if "mtp." not in name)), None)

    def ends_in(pattern: str, size: int) -> bool | None:
        return (found := first(pattern)) and stored.tensors[found.string].shape[-1:] == (size,)

    decoder = first(_DECODER_NAMES)
    tower = first(TOWER_NAMES)
    if not (decoder or tower):
        return []
    is_mlx = bool(ends_in(r"linear_attn\.conv1d\.weight", 1))
    channels_last = ends_in(r"patch_embed\.proj\.weight", 3)
    form = StoredForm(
        decoder=decoder[1] if decoder else None,
        tower=tower[1] if tower else "vision_tower" if is_mlx else StoredForm.tower,
        experts=experts_form(name for name in stored.tensors if "mtp." not in name),
        ones_added=is_mlx,
        channels_last=is_mlx if channels_last is None else channels_last,
    )
    format = "mlx" if is_mlx or channels_last else "safetensors"
    return [NamingScheme(format, functools.partial(release_table, form=form), ignored=DRAFT_HEAD)]


def release_table(config: QwenConfig, form: StoredForm = _RELEASE) -> Table:
    assert config.decoder
    prefix = form.decoder or ("model" if config.text_only else "model.language_model")
    head = link("head.w", (config.decoder.vocabulary, config.width), "lm_head.weight")
    head = under(
        "", "language_model" if prefix == "language_model.model" else "", unused(head, config.decoder.tied_head)
    )
    return in_part("decoder", under("", prefix, _decoder(config.decoder, form)) + head) + tower_table(config, form)


def tower_table(config: QwenConfig, form: StoredForm = _RELEASE) -> Table:
    tower = _tower(config.vision, config.width, form) if config.vision else []
    return in_part("vision", under("vision_encoder", form.tower, tower))


def _decoder(text: TextConfig, form: StoredForm) -> Table:
    width = text.width
    table = link("embedder.input_embedding", (text.vocabulary, width), "embed_tokens.weight")
    mlp = (
        _mixture(width, text.experts, text.hidden[0], form)
        if text.experts
        else feed_forward_table(width, text.hidden[0])
    )
    rest = under("mlp", "mlp", mlp) + norms(
        width, pre_attention_norm="input_layernorm", pre_ffw_norm="post_attention_layernorm"
    )
    for index, spec in enumerate(text.attention):
        mixer = _delta_net(spec) if isinstance(spec, DeltaSpec) else attention_table(spec)
        table += under(f"layer_{index}", f"layers.{index}", mixer + rest)
    table += norms(width, final_norm="norm")
    if not form.ones_added:
        return table
    return [row.replace(shift=-1.0) if re.search(r"(?<!output)_norm\.scale$", row.variable) else row for row in table]


def _projection(module: str, name: str, inputs: int, outputs: int) -> Table:
    return link(f"{module}.w", (inputs, outputs), f"{name}.weight", TRANSPOSED)


def _delta_net(spec: DeltaSpec) -> Table:
    width = spec.width
    heads = spec.value_heads
    values = spec.value_heads * spec.value_size
    table = [
        *_projection("qkv", "in_proj_qkv", width, spec.channels),
        *link("taps", (spec.kernel, spec.channels), "conv1d.weight", "KF -> F1K"),
        *_projection("rate", "in_proj_b", width, heads),
        *_projection("decay", "in_proj_a", width, heads),
        *link("decay_bias", (heads,), "dt_bias"),
        *(row.replace(keep_dtype=True) for row in link("log_decay_scale", (heads,), "A_log")),
        *_projection("gate", "in_proj_z", width, values),
        *norms(spec.value_size, output_norm="norm"),
        *_projection("output", "out_proj", values, width),
    ]
    return under("attn", "linear_attn", table)


def _mixture(width: int, spec: ExpertsSpec, shared_hidden: int, form: StoredForm) -> Table:
    return [
        *_projection("router", "gate", width, spec.count),
        *under(
            "experts",
            "switch_mlp" if form.experts == "stacked" else "experts",
            experts_table(width, spec, form.experts),
        ),
        *under("shared", "shared_expert", feed_forward_table(width, shared_hidden)),
        *_projection("shared_gate", "shared_expert_gate", width, 1),
    ]


def _tower(vision: VisionConfig, text_width: int, form: StoredForm) -> Table:
    def mlp(inputs: int, hidden: int, outputs: int) -> Table:
        return linear("up", "linear_fc1", inputs, hidden) + linear("down", "linear_fc2", hidden, outputs)

    width = vision.width
    merged = vision.width * vision.merge**2
    block = transformer_block_table(width, vision.heads, mlp(width, vision.hidden, width))
    kernel = (vision.frames, vision.patch, vision.patch, 3, width)
    axes = "OTHWI" if form.channels_last else "OITHW"
    return [
        *convolution("patch_embedding", "patch_embed.proj", kernel, f"THWIO -> {axes}"),
        *link("positions", (vision.table_side**2, width), "pos_embed.weight"),
        *stacked("stacked_layers", [under("", f"blocks.{index}", block) for index in range(vision.depth)]),
        *layer_norms(width, merger_norm="merger.norm"),
        *under("merger", "merger", mlp(merged, merged, text_width)),
    ]


def without_draft_head(settings: Settings) -> Settings:
    """llama.cpp and vLLM look for as many layers of the draft head as the config names."""
    if settings.values.get(_DRAFT_LAYERS):
        settings = settings.updated({_DRAFT_LAYERS: 0})
    if "text_config" in settings:
        settings = settings.updated({"text_config": without_draft_head(settings.section("text_config")).values})
    return settings
