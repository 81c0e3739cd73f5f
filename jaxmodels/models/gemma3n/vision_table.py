"""MobileNetV5's weight table, with timm's names."""

import itertools
from collections.abc import Iterator

from jaxmodels.models.gemma3n.mobilenet_spec import (
    EdgeSpec,
    InvertedSpec,
    MobileNetSpec,
    MultiQuerySpec,
    RepeatedBlocks,
)
from jaxmodels.models.tables.links import CONVOLUTION, Link, WeightTable, link, norms, stacked, under


def mobilenet_table(spec: MobileNetSpec) -> WeightTable:
    table = _conv_norm("conv_stem", 3, 3, spec.stem)
    table.append(Link("conv_stem.conv.bias", (spec.stem,), "conv_stem.conv.bias", default=(0.0,)))
    for stage, runs in enumerate(spec.stages):
        names = (f"blocks.{stage}.{number}" for number in itertools.count())
        for number, run in enumerate(runs):
            module = f"stages.{stage}.{number}"
            repeats = [_once(run, names) for _ in range(run.repeats)]
            table += stacked(module, repeats) if run.repeats > 1 else under(module, "", repeats[0])
    fusion = under("ffn", "ffn", _inverted(spec.fusion)) + norms(spec.hidden_size, norm="norm")
    return table + under("msfa", "msfa", fusion)


def _once(run: RepeatedBlocks, names: Iterator[str]) -> WeightTable:
    table = []
    for number, spec in enumerate(run.blocks):
        match spec:
            case EdgeSpec():
                block = _edge(spec)
            case InvertedSpec():
                block = _inverted(spec)
            case MultiQuerySpec():
                block = _attention(spec)
        table += under(f"layers.{number}", next(names), block)
    return table


def _conv(name: str, size: int | None, inputs: int, outputs: int) -> WeightTable:
    """Links a convolution. A size of None means a pointwise one, which is a matrix here."""
    if size is None:
        return link(f"{name}.kernel", (inputs, outputs), f"{name}.weight", "IO -> OI11")
    return link(f"{name}.kernel", (size, size, inputs, outputs), f"{name}.weight", CONVOLUTION)


def _conv_norm(name: str, size: int | None, inputs: int, outputs: int) -> WeightTable:
    return under(name, name, _conv("conv", size, inputs, outputs) + norms(outputs, bn="bn"))


def _edge(spec: EdgeSpec) -> WeightTable:
    return [
        *_conv("conv_exp", spec.kernel, spec.inputs, spec.intermediate_size),
        *norms(spec.intermediate_size, bn1="bn1"),
        *_conv("conv_pwl", None, spec.intermediate_size, spec.outputs),
        *norms(spec.outputs, bn2="bn2"),
    ]


def _inverted(spec: InvertedSpec) -> WeightTable:
    table = _conv_norm("pw_exp", None, spec.inputs, spec.intermediate_size)
    table += _conv_norm("pw_proj", None, spec.intermediate_size, spec.outputs)
    if spec.start_kernel:
        table += _conv_norm("dw_start", spec.start_kernel, 1, spec.inputs)
    if spec.mid_kernel:
        table += _conv_norm("dw_mid", spec.mid_kernel, 1, spec.intermediate_size)
    if spec.layer_scale:
        table += link("layer_scale", (spec.outputs,), "layer_scale.gamma")
    return table


def _attention(spec: MultiQuerySpec) -> WeightTable:
    table = [
        *norms(spec.inputs, norm="norm"),
        *link("query.kernel", (spec.inputs, spec.heads, spec.key_size), "attn.query.proj.weight", "DNH -> (NH)D11"),
        *link(
            "output.kernel", (spec.heads, spec.value_size, spec.outputs), "attn.output.proj.weight", "NHD -> D(NH)11"
        ),
        *link("layer_scale", (spec.outputs,), "layer_scale.gamma"),
    ]
    for name, size in (("key", spec.key_size), ("value", spec.value_size)):
        head = _conv("proj", None, spec.inputs, size)
        if spec.kv_stride > 1:
            head += _conv("down_conv", spec.kernel, 1, spec.inputs) + norms(spec.inputs, norm="norm")
        table += under(name, f"attn.{name}", head)
    return table
