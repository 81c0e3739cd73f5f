"""UniTok's weight table."""

from jaxmodels.models.tables.layers import feed_forward_table, transformer_block_table
from jaxmodels.models.tables.links import (
    WeightTable,
    convolution,
    in_part,
    layer_norms,
    linear,
    link,
    stacked,
    under,
    unused,
)
from jaxmodels.models.unitok.config import STEM, QuantizerConfig, TextConfig, TowerConfig, UniTokConfig

_POINTWISE = "IO -> OI11"


def release_table(config: UniTokConfig) -> WeightTable:
    assert config.vision and config.quantizer and config.decoder and config.text
    text = under("text_encoder", "text_encoder", _text(config.text)) + link("logit_scale", (), "logit_scale")
    return [
        *in_part("vision", under("vision_encoder", "", _encoder(config.vision))),
        *in_part("quantizer", under("quantizer", "", _quantizer(config.quantizer))),
        *in_part("decoder", under("decoder", "decoder", _decoder(config.decoder))),
        *in_part("text", text),
    ]


def _conv(module: str, name: str, inputs: int, outputs: int) -> WeightTable:
    return convolution(module, name, (3, 3, inputs, outputs))


def _geglu(hidden_size: int, intermediate_size: int) -> WeightTable:
    mlp = feed_forward_table(hidden_size, intermediate_size, ("w0", "w1", "w2"), bias=True)
    return mlp + layer_norms(hidden_size, norm="norm")


def _vit(config: TowerConfig) -> WeightTable:
    vit = config.transformer
    block = transformer_block_table(vit.hidden_size, vit.heads, _geglu(vit.hidden_size, vit.intermediate_size))
    blocks = [under("", f"blocks.{index}", block) for index in range(vit.depth)]
    return stacked("stacked_layers", blocks) + layer_norms(vit.hidden_size, final_norm="norm")


def _stage(inputs: int, outputs: int, depth: int, resampling: WeightTable) -> WeightTable:
    def block(inputs: int) -> WeightTable:
        return [
            *layer_norms(inputs, pre_norm="pre_norm"),
            *linear("expand", "conv1_1x1", inputs, 4 * outputs, _POINTWISE),
            *_conv("depthwise", "conv2_kxk", 1, 4 * outputs),
            *linear("reduce", "conv3_1x1", 4 * outputs, outputs, _POINTWISE),
        ]

    rest = [under("", str(index), block(outputs)) for index in range(1, depth)]
    return under("first", "0", block(inputs) + resampling) + stacked("stacked_layers", rest)


def _encoder(config: TowerConfig) -> WeightTable:
    outer = config.outer
    inner = config.inner
    hidden_size = config.transformer.hidden_size
    widening = linear("shortcut", "shortcut.expand", outer, inner, _POINTWISE) if inner != outer else []
    convolutions = [
        *_conv("stem_in", "stem.conv1", 3, outer),
        *layer_norms(outer, stem_norm="stem.norm1"),
        *_conv("stem_out", "stem.conv2", outer, outer),
        *under("outer", "stages.0", _stage(outer, outer, config.outer_depth, [])),
        *under("inner", "stages.1", _stage(outer, inner, config.inner_depth, widening)),
        *layer_norms(inner, pool_norm="pool.norm"),
        *_conv("pool", "pool.proj", inner, hidden_size),
    ]
    transformer = link("offset", (1, 1, hidden_size), "pos_embed") + under("transformer", "", _vit(config))
    return under("", STEM, convolutions) + under("", "encoder", transformer)


def _decoder(config: TowerConfig) -> WeightTable:
    def stage(inputs: int, outputs: int, depth: int) -> WeightTable:
        doubling = _conv("up", "up.conv", 4 * outputs, 4 * outputs)
        doubling += _conv("shortcut", "shortcut.conv", inputs, outputs)
        return _stage(inputs, outputs, depth, doubling)

    outer = config.outer
    inner = config.inner
    return [
        *under("transformer", "", _vit(config)),
        *_conv("unpool", "up_conv1.conv", config.transformer.hidden_size, inner),
        *under("inner", "up_conv2", stage(inner, inner, config.inner_depth)),
        *under("outer", "up_conv3", stage(inner, outer, config.outer_depth)),
        *_conv("exit_in", "up_conv4.conv1.conv", outer, outer),
        *layer_norms(outer, exit_norm="up_conv4.norm1"),
        *_conv("exit_out", "up_conv4.conv2", outer, 3),
    ]


def _quantizer(config: QuantizerConfig) -> WeightTable:
    hidden_size = config.hidden_size
    latent = config.latent
    fused = (3, hidden_size // latent, latent)

    def projection(inputs: int, outputs: int) -> WeightTable:
        return [
            *layer_norms(inputs, norm1="norm1", shortcut_norm="norm3"),
            *linear("shortcut", "proj", inputs, outputs),
            *link("attn.qkv.w", (*fused, inputs), "attn.qkv.weight", "CNHD -> (CNH)D"),
            *link("attn.qkv.bias", fused, ["attn.q_bias", "attn.zero_k_bias", "attn.v_bias"], "NH -> (NH)"),
            *linear("attn_out", "attn.proj", outputs, outputs),
            *layer_norms(outputs, norm2="norm2"),
            *under("mlp", "mlp", _geglu(outputs, 2 * outputs)),
        ]

    books = [f"quantizer.codebooks.{k}" for k in range(config.codebooks)]
    shape = (config.codebooks, config.codebook_size)
    return [
        *under("to_latents", "quant_proj", projection(hidden_size, latent)),
        *link("codebooks", (*shape, latent // config.codebooks), [f"{book}.codebook.weight" for book in books]),
        *unused(link("usage", shape, [f"{book}.vocab_usage" for book in books])),
        *under("from_latents", "post_quant_proj", projection(latent, hidden_size)),
        *layer_norms(hidden_size, embedding_norm="fc_norm"),
        *linear("embedding_projection", "projection", hidden_size, config.embedding),
    ]


def _text(config: TextConfig) -> WeightTable:
    text = config.transformer
    hidden_size = config.transformer.hidden_size
    mlp = linear("up", "c_fc", hidden_size, text.intermediate_size)
    mlp += linear("down", "c_proj", text.intermediate_size, hidden_size)
    names = ("ln_1", "attn.in_proj_weight", "attn.out_proj", "ln_2")
    block = transformer_block_table(hidden_size, text.heads, mlp, names)
    return [
        *link("embedder.input_embedding", (config.vocab_size, hidden_size), "token_embedding.weight"),
        *link("positions", (config.max_position_embeddings, hidden_size), "positional_embedding"),
        *stacked("stacked_layers", [under("", f"transformer.resblocks.{index}", block) for index in range(text.depth)]),
        *layer_norms(hidden_size, final_norm="ln_final"),
        *link("projection.w", (hidden_size, config.embedding), "text_projection"),
    ]
