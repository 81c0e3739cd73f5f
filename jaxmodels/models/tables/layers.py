"""Weight tables of the shared layers, with the names that transformers gives them, and MLX's for both Gemmas."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from jaxmodels.layers.specs import AttentionSpec, ConformerSpec, ExpertsSpec
from jaxmodels.models.common.config import GemmaDecoderConfig
from jaxmodels.models.tables.links import (
    CONVOLUTION,
    TRANSPOSED,
    Table,
    in_part,
    joined,
    layer_norms,
    linear,
    link,
    norms,
    renamed,
    substituting,
    under,
    unused,
    with_bias,
)

ExpertsForm = Literal["fused", "apart", "stacked"]
"""Releases fuse all the experts' gates and values, quantisers keep each expert apart, and MLX stacks them."""

_INTO_HEADS = "NDH -> (NH)D"
_OUT_OF_HEADS = "NHD -> D(NH)"
_gemma_mlx_name = substituting(
    [
        (r"^model\.(?=vision_|audio_tower|embed_(vision|audio))", ""),
        (r"^model\.(language_model\.)?", "language_model.model."),
        (r"^lm_head\.", "language_model.lm_head."),
    ]
)


def attention_table(spec: AttentionSpec) -> Table:
    width = spec.width
    size = spec.head_size
    own = link("q_einsum.w", (spec.heads, width, size * (1 + spec.gated)), "q_proj.weight", _INTO_HEADS)
    out = link("attn_vec_einsum.w", (spec.heads, size, width), "o_proj.weight", _OUT_OF_HEADS)
    shared = link("kv_einsum.w", (2, spec.kv_heads, width, size), ["k_proj.weight", "v_proj.weight"], _INTO_HEADS)
    if spec.values_from_keys:
        shared = link("k_einsum.w", (spec.kv_heads, width, size), "k_proj.weight", _INTO_HEADS)
    if spec.bias:
        own = with_bias(own, (spec.heads, size), "NH -> (NH)")
        out = with_bias(out, (width,))
        shared = with_bias(shared, (2, spec.kv_heads, size), "NH -> (NH)")
    own += out
    if spec.norm_eps is not None:
        own += norms(size, query_norm="q_norm")
        shared += norms(size, key_norm="k_norm")
    return under("attn", "self_attn", own + unused(shared, when=spec.kv_source is not None))


def feed_forward_table(
    width: int, hidden: int, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"), *, bias: bool = False
) -> Table:
    *first, last = (f"{name}.weight" for name in names)
    gating = link("gating_einsum.w", (2, hidden, width), first)
    down = link("linear.w", (hidden, width), last, TRANSPOSED)
    return with_bias(gating, (2, hidden)) + with_bias(down, (width,)) if bias else gating + down


def experts_form(names: Iterable[str]) -> ExpertsForm:
    found = next(filter(None, (re.search(r"\.(switch_\w+\.|experts\.\d)", name) for name in names)), None)
    return "fused" if found is None else "stacked" if "switch" in found[1] else "apart"


def experts_table(width: int, spec: ExpertsSpec, form: ExpertsForm) -> Table:
    if form == "fused":
        gating = link("gating_einsum.w", (spec.count, 2, spec.hidden, width), "gate_up_proj", "EGFD -> E(GF)D")
        down = link("linear.w", (spec.count, spec.hidden, width), "down_proj", "EFD -> EDF")
        return [row.replace(stacks=1) for row in gating + down]
    table = []
    for row in feed_forward_table(width, spec.hidden):
        whole = row.replace(shape=(spec.count, *row.shape), stacks=1)
        each = [whole.replace(name=f"{number}.{row.name}", index=(number, *row.index)) for number in range(spec.count)]
        table += each if form == "apart" else joined(row.name, each, new_axis=True)
    return table


def transformer_block_table(
    width: int, heads: int, mlp: Table, names: Sequence[str] = ("norm1", "attn.qkv.weight", "attn.proj", "norm2")
) -> Table:
    fused = (3, heads, width // heads)
    return [
        *layer_norms(width, norm1=names[0], norm2=names[3]),
        *with_bias(link("attn.qkv.w", (*fused, width), names[1], "CNHD -> (CNH)D"), fused, "CNH -> (CNH)"),
        *linear("attn_out", names[2], width, width),
        *under("mlp", "mlp", mlp),
    ]


def gemma_block_table(spec: AttentionSpec, hidden: int) -> Table:
    return [
        *attention_table(spec),
        *under("mlp", "mlp", feed_forward_table(spec.width, hidden)),
        *norms(
            spec.width,
            pre_attention_norm="input_layernorm",
            post_attention_norm="post_attention_layernorm",
            pre_ffw_norm="pre_feedforward_layernorm",
            post_ffw_norm="post_feedforward_layernorm",
        ),
    ]


def gemma_decoder_table(config: GemmaDecoderConfig, prefix: str, in_every_layer: Table) -> Table:
    width = config.width
    _, layers, size = config.per_layer_shape
    embedder = link("input_embedding", (config.vocabulary, width), "embed_tokens.weight")
    if size:
        embedder += [
            *link("per_layer_embeddings", config.per_layer_shape, "embed_tokens_per_layer.weight", "VLP -> V(LP)"),
            *link(
                "per_layer_model_projection.w",
                (width, layers, size),
                "per_layer_model_projection.weight",
                "DLP -> (LP)D",
            ),
            *norms(size, per_layer_projection_norm="per_layer_projection_norm"),
        ]
        in_every_layer = [
            *in_every_layer,
            *link("per_layer_input_gate.w", (width, size), "per_layer_input_gate.weight", TRANSPOSED),
            *link("per_layer_projection.w", (size, width), "per_layer_projection.weight", TRANSPOSED),
            *norms(width, post_per_layer_input_norm="post_per_layer_input_norm"),
        ]
    table = under("embedder", "", embedder) + norms(width, final_norm="norm")
    for index, (spec, hidden) in enumerate(zip(config.attention, config.hidden, strict=True)):
        table += under(f"layer_{index}", f"layers.{index}", gemma_block_table(spec, hidden) + in_every_layer)
    head = link("head.w", (config.vocabulary, width), "lm_head.weight")
    return in_part("decoder", under("", prefix, table) + unused(head, when=config.tied_head))


def gemma_mlx_table(table: Table) -> Table:
    """Gives a Gemma's table the names and layouts of mlx-vlm, whose convolutions have their inputs last."""
    # The depthwise and pointwise kernels differ only in where their axes of length 1 are, which moves no value.
    table = [row.replace(layout_text="HWIO -> OHWI") if row.layout_text == CONVOLUTION else row for row in table]
    return renamed(table, _gemma_mlx_name)


def conformer_block_table(spec: ConformerSpec, names: Mapping[str, str]) -> Table:
    """Links one conformer block. The families store it under different names, which `names` gives."""
    width = spec.width
    heads = (spec.heads, spec.head_size)

    def dense(module: str, name: str, shape: tuple[int, ...], layout: str = TRANSPOSED) -> Table:
        return link(f"{module}.kernel", shape, f"{name}.weight", layout)

    feed_forward = [
        *dense("ffn_layer1", "ffw_layer_1", (width, 4 * width)),
        *dense("ffn_layer2", "ffw_layer_2", (4 * width, width)),
        *norms(width, pre_layer_norm="pre_layer_norm", post_layer_norm="post_layer_norm"),
    ]
    attention = [
        *dense("query", "q_proj", (width, width)),
        *dense("key", "k_proj", (width, width)),
        *dense("value", "v_proj", (width, width)),
        *link("per_dim_scale", (spec.head_size,), "per_dim_scale"),
        *link("relative_position_embedding.pos_proj.kernel", (width, *heads), names["pos_proj"], "DNH -> (NH)D"),
    ]
    around_attention = [
        *under("self_atten", names["self_atten"], attention),
        *dense("post", names["post"], (*heads, width), _OUT_OF_HEADS),
        *norms(width, pre_norm=names["pre_norm"], post_norm=names["post_norm"]),
    ]
    light_conv = [
        *dense("linear_start", "linear_start", (width, 2 * width)),
        *dense("linear_end", "linear_end", (width, width)),
        *link("depthwise_conv1d.kernel", (spec.kernel, 1, width), "depthwise_conv1d.weight", "KIO -> OIK"),
        *norms(width, ln="pre_layer_norm", conv_norm="conv_norm"),
    ]
    return [
        *under("fflayer_start", names["fflayer_start"], feed_forward),
        *under("trans_atten", "", around_attention),
        *under("lconv", "lconv1d", light_conv),
        *under("fflayer_end", names["fflayer_end"], feed_forward),
        *norms(width, final_ln=names["final_ln"]),
    ]


def subsampler_table(spec: ConformerSpec, conv_prefix: str) -> Table:
    channels = (1, *spec.subsampling_channels)
    shape = (spec.subsampled_bins, channels[-1], spec.width)
    table = link("input_proj.kernel", shape, "input_proj_linear.weight", "MCD -> D(MC)")
    for i in range(2):
        name = f"{conv_prefix}{i}"
        table += link(f"subsampling_{i}.kernel", (3, 3, *channels[i : i + 2]), f"{name}.conv.weight", CONVOLUTION)
        table += norms(channels[i + 1], **{f"norm_{i}": f"{name}.norm"})
    return under("feature", "subsample_conv_projection", table)
