"""Weight tables of the shared layers, with the names that transformers gives them, and MLX's for both Gemmas."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from jaxmodels.layers.specs import AttentionSpec, ConformerSpec, ExpertsSpec
from jaxmodels.models.common.config import GemmaDecoderConfig
from jaxmodels.models.tables.links import (
    CONVOLUTION,
    TRANSPOSED,
    WeightTable,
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


def attention_table(spec: AttentionSpec) -> WeightTable:
    hidden_size = spec.hidden_size
    head_dim = spec.head_dim
    query_size = 2 * head_dim if spec.gated else head_dim
    queries = link("q_einsum.w", (spec.heads, hidden_size, query_size), "q_proj.weight", _INTO_HEADS)
    output = link("attn_vec_einsum.w", (spec.heads, head_dim, hidden_size), "o_proj.weight", _OUT_OF_HEADS)
    kv_shape = (spec.kv_heads, hidden_size, head_dim)
    if spec.values_from_keys:
        keys_values = link("k_einsum.w", kv_shape, "k_proj.weight", _INTO_HEADS)
    else:
        keys_values = link("kv_einsum.w", (2, *kv_shape), ["k_proj.weight", "v_proj.weight"], _INTO_HEADS)
    if spec.bias:
        queries = with_bias(queries, (spec.heads, head_dim), "NH -> (NH)")
        output = with_bias(output, (hidden_size,))
        keys_values = with_bias(keys_values, (2, spec.kv_heads, head_dim), "NH -> (NH)")
    table = queries + output
    if spec.norm_eps is not None:
        table += norms(head_dim, query_norm="q_norm")
        keys_values += norms(head_dim, key_norm="k_norm")
    table += unused(keys_values, when=spec.kv_source is not None)
    return under("attn", "self_attn", table)


def feed_forward_table(
    hidden_size: int,
    intermediate_size: int,
    names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
    *,
    bias: bool = False,
) -> WeightTable:
    gate_name, up_name, down_name = (f"{name}.weight" for name in names)
    gating = link("gating_einsum.w", (2, intermediate_size, hidden_size), [gate_name, up_name])
    down = link("linear.w", (intermediate_size, hidden_size), down_name, TRANSPOSED)
    if bias:
        gating = with_bias(gating, (2, intermediate_size))
        down = with_bias(down, (hidden_size,))
    return gating + down


def experts_form(names: Iterable[str]) -> ExpertsForm:
    for name in names:
        if match := re.search(r"\.(switch_\w+\.|experts\.\d)", name):
            return "stacked" if "switch" in match[1] else "apart"
    return "fused"


def experts_table(hidden_size: int, spec: ExpertsSpec, form: ExpertsForm) -> WeightTable:
    if form == "fused":
        gating = link(
            "gating_einsum.w", (spec.count, 2, spec.intermediate_size, hidden_size), "gate_up_proj", "EGFD -> E(GF)D"
        )
        down = link("linear.w", (spec.count, spec.intermediate_size, hidden_size), "down_proj", "EFD -> EDF")
        return [row.replace(stacks=1) for row in gating + down]
    table = []
    for row in feed_forward_table(hidden_size, spec.intermediate_size):
        whole = row.replace(shape=(spec.count, *row.shape), stacks=1)
        per_expert = [
            whole.replace(name=f"{number}.{row.name}", index=(number, *row.index)) for number in range(spec.count)
        ]
        table += per_expert if form == "apart" else joined(row.name, per_expert, new_axis=True)
    return table


def transformer_block_table(
    hidden_size: int,
    heads: int,
    mlp: WeightTable,
    names: Sequence[str] = ("norm1", "attn.qkv.weight", "attn.proj", "norm2"),
) -> WeightTable:
    norm1_name, qkv_name, output_name, norm2_name = names
    qkv_shape = (3, heads, hidden_size // heads)
    qkv = link("attn.qkv.w", (*qkv_shape, hidden_size), qkv_name, "CNHD -> (CNH)D")
    return [
        *layer_norms(hidden_size, norm1=norm1_name, norm2=norm2_name),
        *with_bias(qkv, qkv_shape, "CNH -> (CNH)"),
        *linear("attn_out", output_name, hidden_size, hidden_size),
        *under("mlp", "mlp", mlp),
    ]


def gemma_block_table(spec: AttentionSpec, intermediate_size: int) -> WeightTable:
    return [
        *attention_table(spec),
        *under("mlp", "mlp", feed_forward_table(spec.hidden_size, intermediate_size)),
        *norms(
            spec.hidden_size,
            pre_attention_norm="input_layernorm",
            post_attention_norm="post_attention_layernorm",
            pre_ffw_norm="pre_feedforward_layernorm",
            post_ffw_norm="post_feedforward_layernorm",
        ),
    ]


def gemma_decoder_table(config: GemmaDecoderConfig, prefix: str, in_every_layer: WeightTable) -> WeightTable:
    hidden_size = config.hidden_size
    _, layer_count, per_layer_size = config.per_layer_shape
    embedder = link("input_embedding", (config.vocab_size, hidden_size), "embed_tokens.weight")
    if per_layer_size:
        embedder += [
            *link("per_layer_embeddings", config.per_layer_shape, "embed_tokens_per_layer.weight", "VLP -> V(LP)"),
            *link(
                "per_layer_model_projection.w",
                (hidden_size, layer_count, per_layer_size),
                "per_layer_model_projection.weight",
                "DLP -> (LP)D",
            ),
            *norms(per_layer_size, per_layer_projection_norm="per_layer_projection_norm"),
        ]
        in_every_layer = [
            *in_every_layer,
            *link("per_layer_input_gate.w", (hidden_size, per_layer_size), "per_layer_input_gate.weight", TRANSPOSED),
            *link("per_layer_projection.w", (per_layer_size, hidden_size), "per_layer_projection.weight", TRANSPOSED),
            *norms(hidden_size, post_per_layer_input_norm="post_per_layer_input_norm"),
        ]
    table = under("embedder", "", embedder) + norms(hidden_size, final_norm="norm")
    for index, (spec, intermediate_size) in enumerate(zip(config.attention, config.intermediate_size, strict=True)):
        table += under(f"layer_{index}", f"layers.{index}", gemma_block_table(spec, intermediate_size) + in_every_layer)
    head = link("head.w", (config.vocab_size, hidden_size), "lm_head.weight")
    return in_part("decoder", under("", prefix, table) + unused(head, when=config.tied_head))


def gemma_mlx_table(table: WeightTable) -> WeightTable:
    """Gives a Gemma's table the names and layouts of mlx-vlm, whose convolutions have their inputs last."""
    # The depthwise and pointwise kernels differ only in where their axes of length 1 are, which moves no value.
    table = [row.replace(layout_text="HWIO -> OHWI") if row.layout_text == CONVOLUTION else row for row in table]
    return renamed(table, _gemma_mlx_name)


def conformer_block_table(spec: ConformerSpec, names: Mapping[str, str]) -> WeightTable:
    """Links one conformer block. The families store it under different names, which `names` gives."""
    hidden_size = spec.hidden_size
    heads = (spec.heads, spec.head_dim)

    def dense(module: str, name: str, shape: tuple[int, ...], layout: str = TRANSPOSED) -> WeightTable:
        return link(f"{module}.kernel", shape, f"{name}.weight", layout)

    feed_forward = [
        *dense("ffn_layer1", "ffw_layer_1", (hidden_size, 4 * hidden_size)),
        *dense("ffn_layer2", "ffw_layer_2", (4 * hidden_size, hidden_size)),
        *norms(hidden_size, pre_layer_norm="pre_layer_norm", post_layer_norm="post_layer_norm"),
    ]
    attention = [
        *dense("query", "q_proj", (hidden_size, hidden_size)),
        *dense("key", "k_proj", (hidden_size, hidden_size)),
        *dense("value", "v_proj", (hidden_size, hidden_size)),
        *link("per_dim_scale", (spec.head_dim,), "per_dim_scale"),
        *link("relative_position_embedding.pos_proj.kernel", (hidden_size, *heads), names["pos_proj"], "DNH -> (NH)D"),
    ]
    around_attention = [
        *under("self_atten", names["self_atten"], attention),
        *dense("post", names["post"], (*heads, hidden_size), _OUT_OF_HEADS),
        *norms(hidden_size, pre_norm=names["pre_norm"], post_norm=names["post_norm"]),
    ]
    light_conv = [
        *dense("linear_start", "linear_start", (hidden_size, 2 * hidden_size)),
        *dense("linear_end", "linear_end", (hidden_size, hidden_size)),
        *link("depthwise_conv1d.kernel", (spec.kernel, 1, hidden_size), "depthwise_conv1d.weight", "KIO -> OIK"),
        *norms(hidden_size, ln="pre_layer_norm", conv_norm="conv_norm"),
    ]
    return [
        *under("fflayer_start", names["fflayer_start"], feed_forward),
        *under("trans_atten", "", around_attention),
        *under("lconv", "lconv1d", light_conv),
        *under("fflayer_end", names["fflayer_end"], feed_forward),
        *norms(hidden_size, final_ln=names["final_ln"]),
    ]


def subsampler_table(spec: ConformerSpec, conv_prefix: str) -> WeightTable:
    channels = (1, *spec.subsampling_channels)
    shape = (spec.subsampled_bins, channels[-1], spec.hidden_size)
    table = link("input_proj.kernel", shape, "input_proj_linear.weight", "MCD -> D(MC)")
    for i in range(2):
        name = f"{conv_prefix}{i}"
        table += link(f"subsampling_{i}.kernel", (3, 3, *channels[i : i + 2]), f"{name}.conv.weight", CONVOLUTION)
        table += norms(channels[i + 1], **{f"norm_{i}": f"{name}.norm"})
    return under("feature", "subsample_conv_projection", table)
