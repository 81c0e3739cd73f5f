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
from jaxmodels.models.tables.links import renamed
from jaxmodels.settings import Settings

_KEY_BIAS = re.compile(r"\.(\d+)\.(?:attn\.wk|attention\.k_proj|attn\.(wqkv))\.bias$")


def recognise(stored: TensorSet) -> list[NamingScheme]:
    tensors = stored.tensors
    if stored.format == "orbax":
        return [replace(native_scheme(original_table), adapt=transformers_form)]
    patch = next((name for name in tensors if re.search(r"patch_embed(\.projection|dings)\.weight$", name)), None)
    if patch is None:
        return []
    is_mlx = tensors[patch].shape[-1] == 3
    if "patch_embeddings" in patch:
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
    added = prefix if patch.startswith(prefix) and not has_head else ""

    sizes = _stored_head(tensors, is_mlx)

    def adapt(settings: Settings) -> Settings:
        # Of the early MLX configs' heads, only that for segmentation is described in a known way.
        is_undescribed = "backbone_config" in settings and task_of(settings) != SEGMENTATION
        settings = _with_stored_key_heads(transformers_form(settings), tensors)
        return without_head(settings) if not has_head else settings.updated(sizes) if is_undescribed else settings

    format = "mlx" if is_mlx else "safetensors"
    return [
        NamingScheme(format, lambda config: renamed(table(config), added.__add__), adapt, r".*\bmask_token$", sizes)
    ]


def _stored_head(tensors: Mapping[str, LazyTensor], is_mlx: bool) -> dict[str, Any]:
    """Returns the head's keys of config.json, as its tensors show them."""

    def shapes(layers: str) -> list[Shape]:
        found = (re.fullmatch(rf"(?:{layers})\.(\d+)\.(?:\w+\.)*weight", name) for name in tensors)
        return [tensors[each[0]].shape for each in sorted(filter(None, found), key=lambda each: int(each[1]))]

    names = {f"decode_head.{predictor_name(task)}.bias": task for task in ARCHITECTURES}
    if not (last := next((name for name in (*names, "decode_head.predictor.bias") if name in tensors), None)):
        return {}
    count = tensors[last].size
    shuffles = any(".input_conv." in name for name in tensors)
    doubling = shapes(r"decode_head\.(?:deconv_layers|upsample_\w+)")
    head: dict[str, Any] = {
        "upsample_out_channels": [each[0] // 4 if shuffles else each[0 if is_mlx else 1] for each in doubling],
        "conv_out_channels": [each[0] for each in shapes(r"decode_head\.conv_layers")],
    }
    if shuffles:
        head |= {f"{kind}_kernel_sizes": [3] * len(head[f"{kind}_out_channels"]) for kind in ("upsample", "conv")}
        head["use_pixel_shuffle"] = True
    linears = shapes(r"decode_head\.scale_final_layer|scale_head\.predictor\.block\d\.layers")
    if scaling := shapes(r"decode_head\.scale_conv_layers|scale_head\.conv_layers"):
        head["scale_conv_out_channels"] = [each[0] for each in scaling]
        head["scale_final_hidden_sizes"] = [each[0] for each in linears[:2]]
    # transformers' own names do not say which head it is.
    likely = "pose" if len(doubling) == 2 else SEGMENTATION
    task = names.get(last) or (
        "pointmap" if scaling else ("matting" if count == 4 else "normal") if shuffles else likely
    )
    labels = {str(number): name for number, name in enumerate(default_class_names(count, task))}
    return {"architectures": [ARCHITECTURES[task]], "head_config": head, "id2label": labels}


def _with_stored_key_heads(settings: Settings, tensors: Mapping[str, LazyTensor]) -> Settings:
    hidden_size = settings.integer("hidden_size", 1024)
    heads = settings.integer("num_attention_heads", 16)
    counts = list(settings.list_of("num_key_value_heads_per_layer", int))
    for name, tensor in tensors.items():
        if (match := _KEY_BIAS.search(name)) and int(match[1]) < len(counts):
            count = ((tensor.size - hidden_size) // 2 if match[2] else tensor.size) * heads // hidden_size
            if count > 0 and heads % count == 0:
                counts[int(match[1])] = count
    return settings.updated({"num_key_value_heads_per_layer": counts})
