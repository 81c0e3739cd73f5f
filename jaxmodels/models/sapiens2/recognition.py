"""Tells Sapiens2's layouts apart, and reads from the tensors what a config may have wrong or leave out."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxmodels.formats.tensor import LazyTensor, Shape, TensorSet
from jaxmodels.models.common.family import NamingScheme, native_scheme
from jaxmodels.models.sapiens2.config import (
    ARCHITECTURES,
    SEGMENTATION,
    Sapiens2Config,
    default_class_names,
    task_of,
    transformers_form,
    without_head,
)
from jaxmodels.models.sapiens2.tables import (
    early_mlx_table,
    mlx_table,
    original_table,
    predictor_name,
    transformers_table,
)
from jaxmodels.models.tables.links import WeightTable, renamed
from jaxmodels.settings import Settings

_KEY_BIAS = re.compile(r"\.(?P<layer>\d+)\.(?:attn\.wk|attention\.k_proj|attn\.(?P<fused>wqkv))\.bias$")


def recognise(stored: TensorSet) -> list[NamingScheme]:
    tensors = stored.tensors
    if stored.format == "orbax":
        return [replace(native_scheme(original_table), adapt=transformers_form)]
    patch_name = next((name for name in tensors if re.search(r"patch_embed(\.projection|dings)\.weight$", name)), None)
    if patch_name is None:
        return []
    is_mlx = tensors[patch_name].shape[-1] == 3
    if "patch_embeddings" in patch_name:
        table = transformers_table
        prefix = "model."
    elif is_mlx:
        table = mlx_table if any(".wqkv." in name for name in tensors) else early_mlx_table
        prefix = "backbone."
    else:
        table = original_table
        prefix = "backbone."
    has_head = any(name.startswith("decode_head.") for name in tensors)
    # A backbone alone has no prefix, unless its head has been cut off.
    added_prefix = prefix if patch_name.startswith(prefix) and not has_head else ""

    sizes = _stored_head(tensors, is_mlx)

    def adapt(settings: Settings) -> Settings:
        # Of the early MLX configs' heads, only that for segmentation is described in a known way.
        is_undescribed = "backbone_config" in settings and task_of(settings) != SEGMENTATION
        settings = _with_stored_key_heads(transformers_form(settings), tensors)
        if not has_head:
            return without_head(settings)
        return settings.updated(sizes) if is_undescribed else settings

    def prefixed_table(config: Sapiens2Config) -> WeightTable:
        return renamed(table(config), lambda name: added_prefix + name)

    format = "mlx" if is_mlx else "safetensors"
    return [NamingScheme(format, prefixed_table, adapt, ignored=r".*\bmask_token$", sizes=sizes)]


def _stored_head(tensors: Mapping[str, LazyTensor], is_mlx: bool) -> dict[str, Any]:
    """Returns the head's keys of config.json, as its tensors show them."""

    def weight_shapes(layers_pattern: str) -> list[Shape]:
        """Returns the shapes of these layers' weights, in the order of the layers' numbers."""
        pattern = re.compile(rf"(?:{layers_pattern})\.(\d+)\.(?:\w+\.)*weight")
        matches = [match for name in tensors if (match := pattern.fullmatch(name))]
        matches.sort(key=lambda match: int(match[1]))
        return [tensors[match.string].shape for match in matches]

    task_of_bias = {f"decode_head.{predictor_name(task)}.bias": task for task in ARCHITECTURES}
    bias_name = next((name for name in (*task_of_bias, "decode_head.predictor.bias") if name in tensors), None)
    if bias_name is None:
        return {}
    channels = tensors[bias_name].size
    shuffles = any(".input_conv." in name for name in tensors)
    doubling_shapes = weight_shapes(r"decode_head\.(?:deconv_layers|upsample_\w+)")
    if shuffles:
        doubling_channels = [shape[0] // 4 for shape in doubling_shapes]
    else:
        outputs_axis = 0 if is_mlx else 1
        doubling_channels = [shape[outputs_axis] for shape in doubling_shapes]
    mixing_channels = [shape[0] for shape in weight_shapes(r"decode_head\.conv_layers")]
    head: dict[str, Any] = {"upsample_out_channels": doubling_channels, "conv_out_channels": mixing_channels}
    if shuffles:
        head["upsample_kernel_sizes"] = [3] * len(doubling_channels)
        head["conv_kernel_sizes"] = [3] * len(mixing_channels)
        head["use_pixel_shuffle"] = True
    scale_conv_shapes = weight_shapes(r"decode_head\.scale_conv_layers|scale_head\.conv_layers")
    if scale_conv_shapes:
        linear_shapes = weight_shapes(r"decode_head\.scale_final_layer|scale_head\.predictor\.block\d\.layers")
        head["scale_conv_out_channels"] = [shape[0] for shape in scale_conv_shapes]
        head["scale_final_hidden_sizes"] = [shape[0] for shape in linear_shapes[:2]]

    # Meta's names say which head it is. transformers' do not, so there the head's layers must tell.
    if bias_name in task_of_bias:
        task = task_of_bias[bias_name]
    elif scale_conv_shapes:
        task = "pointmap"
    elif shuffles:
        task = "matting" if channels == 4 else "normal"
    else:
        task = "pose" if len(doubling_shapes) == 2 else SEGMENTATION
    labels = {str(number): name for number, name in enumerate(default_class_names(channels, task))}
    return {"architectures": [ARCHITECTURES[task]], "head_config": head, "id2label": labels}


def _with_stored_key_heads(settings: Settings, tensors: Mapping[str, LazyTensor]) -> Settings:
    hidden_size = settings.integer("hidden_size", 1024)
    heads = settings.integer("num_attention_heads", 16)
    counts = list(settings.list_of("num_key_value_heads_per_layer", int))
    for name, tensor in tensors.items():
        match = _KEY_BIAS.search(name)
        if match is None or int(match["layer"]) >= len(counts):
            continue
        keys_size = (tensor.size - hidden_size) // 2 if match["fused"] else tensor.size
        count = keys_size * heads // hidden_size
        if count > 0 and heads % count == 0:
            counts[int(match["layer"])] = count
    return settings.updated({"num_key_value_heads_per_layer": counts})
