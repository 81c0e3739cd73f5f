"""Sapiens2's weight tables. They start from transformers' own module names."""

import itertools
import re
from collections.abc import Callable

from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.models.sapiens2.config import SEGMENTATION, BackboneConfig, HeadConfig, Sapiens2Config, ScaleConfig
from jaxmodels.models.tables.layers import attention_table, feed_forward_table
from jaxmodels.models.tables.links import (
    CONVOLUTION,
    Link,
    WeightTable,
    convolution,
    in_part,
    joined,
    linear,
    link,
    norms,
    renamed,
    stacked,
    substituting,
    under,
)

_TRANSPOSED_CONVOLUTION = "HWIO -> IOHW"
_SCALE_LINEARS = ("block1.layers.0", "block2.layers.0", "proj")
_ORIGINAL_NAMES = substituting(
    [
        (r"^model\.(?!layer)", "backbone."),
        (r"embeddings\.register_tokens", "storage_tokens"),
        (r"embeddings\.patch_embeddings", "patch_embed.projection"),
        (r"embeddings\.", ""),
        (r"model\.layer\.", "blocks."),
        (r"attention\.o_proj", "attn.proj"),
        (r"attention\.([qkv])_proj", r"attn.w\1"),
        (r"attention\.", "attn."),
        (r"layer_scale1\.lambda1", "attn.gamma.weight"),
        (r"mlp\.down_proj", "ffn.w3"),
        (r"\bnorm2\.", "ln2."),
        (r"\bnorm1?\.", "ln1."),
    ]
)


def transformers_table(config: Sapiens2Config) -> WeightTable:
    assert config.vision
    table = in_part("vision", under("vision_encoder", "model" if config.head else "", _backbone(config.vision)))
    if config.head:
        table += in_part("head", _head(config.head))
    return table


def original_table(config: Sapiens2Config) -> WeightTable:
    """Follows what Meta releases, which transformers also writes unless it is told otherwise."""
    table = renamed(renamed(transformers_table(config), _ORIGINAL_NAMES), _original_head_names(config))
    return _fused(table, "ffn.w12", "mlp.gate_proj", "mlp.up_proj")


def _original_head_names(config: Sapiens2Config) -> Callable[[str], str]:
    """Each of Meta's layers is followed by a norm and an activation, which are numbered too."""
    if not config.head:
        return lambda name: name
    rules = [
        (rf"scale_head\.predictor\.{name}", f"decode_head.scale_final_layer.{2 * index + 1}")
        for index, name in enumerate(_SCALE_LINEARS)
    ]
    rules += [(r"scale_head\.", "decode_head.scale_"), (r"input_conv\.convolution", "input_conv.0")]
    rules += [("predictor", predictor_name(config.task))]
    if config.head.shuffles:
        rules += [(r"upsample_layers\.(\d+)\.convolution", r"upsample_blocks.\1.0")]
    rename = substituting([*rules, ("upsample_layers", "deconv_layers")])
    return lambda name: re.sub(r"(\d+)\.convolution", lambda match: str(3 * int(match[1])), rename(name))


def predictor_name(task: str | None) -> str:
    return "conv_seg" if task == SEGMENTATION else f"conv_{task}"


def early_mlx_table(config: Sapiens2Config) -> WeightTable:
    spatial = (CONVOLUTION, _TRANSPOSED_CONVOLUTION)
    return [
        row.replace(layout_text="HWIO -> OHWI") if row.layout_text in spatial else row for row in original_table(config)
    ]


def mlx_table(config: Sapiens2Config) -> WeightTable:
    return _fused(early_mlx_table(config), "attn.wqkv", "attn.wq", "attn.wk", "attn.wv")


def _fused(table: WeightTable, whole: str, *pieces: str) -> WeightTable:
    """Stores each block's `pieces` as the rows of one projection."""
    by_name = {row.name: row for row in table}
    fused = []
    for name in by_name:
        if f"{pieces[0]}." in name:
            rows = [by_name[name.replace(pieces[0], piece)] for piece in pieces]
            fused += joined(name.replace(pieces[0], whole), rows)
    return [row for row in table if not any(f"{piece}." in row.name for piece in pieces)] + fused


def _backbone(config: BackboneConfig) -> WeightTable:
    hidden_size = config.hidden_size
    numbers = itertools.count()
    table = [
        *convolution("patch_embedding", "embeddings.patch_embeddings", (config.patch, config.patch, 3, hidden_size)),
        *link("class_token", (1, 1, hidden_size), "embeddings.cls_token"),
        *link("register_tokens", (1, config.registers, hidden_size), "embeddings.register_tokens"),
        Link("periods", (len(config.periods),), "rope_embed.periods", default=config.periods, keep_dtype=True),
        *norms(hidden_size, final_norm="norm"),
    ]
    for run, (spec, depth) in enumerate(config.runs):
        block = _block(spec, config.intermediate_size)
        blocks = [under("", f"model.layer.{next(numbers)}", block) for _ in range(depth)]
        table += stacked(f"stacked_layers_{run}", blocks)
    return table


def _block(spec: AttentionSpec, intermediate_size: int) -> WeightTable:
    return [
        *renamed(attention_table(spec), lambda name: name.replace("self_attn", "attention")),
        *link("attention_scale", (spec.hidden_size,), "layer_scale1.lambda1"),
        *under("mlp", "mlp", feed_forward_table(spec.hidden_size, intermediate_size, bias=True)),
        *norms(spec.hidden_size, norm1="norm1", norm2="norm2"),
    ]


def _head(config: HeadConfig) -> WeightTable:
    side = 3 if config.shuffles else 1
    hidden_size = config.widths[0]
    table = convolution("classifier", "predictor", (1, 1, config.widths[-1], len(config.classes)))
    if config.shuffles:
        table += convolution("input_conv", "input_conv.convolution", (3, 3, hidden_size, hidden_size))
    for index, (inputs, outputs) in enumerate(itertools.pairwise(config.widths)):
        layer = f"layer_{index}"
        doubling = f"upsample_layers.{index}.convolution"
        if index >= config.doublings:
            mixing = f"conv_layers.{index - config.doublings}.convolution"
            table += convolution(layer, mixing, (side, side, inputs, outputs))
        elif config.shuffles:
            table += convolution(layer, doubling, (3, 3, inputs, 4 * outputs))
        else:
            table += link(f"{layer}.kernel", (4, 4, inputs, outputs), f"{doubling}.weight", _TRANSPOSED_CONVOLUTION)
    table = under("head", "decode_head", table)
    if config.scale:
        table += under("head.scale", "scale_head", _scale(config.scale))
    return table


def _scale(config: ScaleConfig) -> WeightTable:
    table = []
    for index, widths in enumerate(itertools.pairwise(config.widths)):
        table += convolution(f"layer_{index}", f"conv_layers.{index}.convolution", (1, 1, *widths))
    for index, sizes in enumerate(itertools.pairwise(config.sizes)):
        table += linear(f"linear_{index}", f"predictor.{_SCALE_LINEARS[index]}", *sizes)
    return table
