"""Links for what may be added to any family's weights: clip ranges, quantisation scales, adapters and new tokens."""

from collections.abc import Iterable, Mapping

from jaxmodels.formats.tensor import LazyTensor, Shape
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES, QuantizedWeight, array_names, type_of
from jaxmodels.layers.specs import CLIP_BOUNDS, LORA_MASK, LORA_NAMES, token_row_names
from jaxmodels.models.tables.links import Link, WeightTable

_PROJECTION_WEIGHTS = ("w", "kernel")


def range_links(weight: Link) -> WeightTable:
    """Links a weight's clip bounds, named as in Gemma 4's checkpoints. Each piece of a split weight has a copy."""
    module, _, leaf = weight.variable.rpartition(".")
    if leaf not in _PROJECTION_WEIGHTS or weight.unused:
        return []
    stored, _, stored_leaf = weight.name.rpartition(".")
    prefix = f"{stored.removesuffix('.linear')}." if stored_leaf == "weight" else f"{stored}.clip_"
    shape = weight.shape[: weight.stacks]
    index = weight.index[: weight.stacks]
    shared = Link("", shape, "", index=index, stacks=weight.stacks, part=weight.part, keep_dtype=True)
    return [shared.replace(variable=f"{module}.clip_{bound}", name=prefix + bound) for bound in CLIP_BOUNDS]


def with_extras(table: WeightTable, variables: Mapping[str, Shape]) -> WeightTable:
    """Adds links for those of `variables` that the table lacks, and gives quantised weights their stored shapes."""
    added = variables.keys() - {link.variable for link in table}
    if not added:
        return list(table)
    extras = []
    quantized_shapes: dict[str, Shape] = {}
    for weight in table:
        extras += [link for link in range_links(weight) if link.variable in added]
        for variable, name in _companions(weight, QUANTIZED_TYPES.values()).items():
            if variable in added:
                extras.append(Link(variable, variables[variable], name, index=weight.index, part=weight.part))
                if weight.variable in variables:
                    quantized_shapes[weight.variable] = variables[weight.variable]
        token_names = token_row_names(weight.variable)
        extras += [Link(name, variables[name], name, part=weight.part) for name in token_names if name in added]
        module, _, leaf = weight.variable.rpartition(".")
        if leaf in _PROJECTION_WEIGHTS:
            adapter_names = [f"{module}.{lora_name}" for lora_name in (*LORA_NAMES, LORA_MASK)]
            extras += [Link(name, variables[name], name, part=weight.part) for name in adapter_names if name in added]
    reshaped = [
        link.replace(shape=quantized_shapes[link.variable]) if link.variable in quantized_shapes else link
        for link in table
    ]
    return reshaped + extras


def stored_extras(table: WeightTable, tensors: Mapping[str, LazyTensor]) -> dict[str, Shape]:
    """Returns the variables that a checkpoint adds. One bound implies all four, and a quantised weight its scales."""
    stray_bounds = {name for name in tensors if name.endswith(("_min", "_max"))} - {link.name for link in table}
    extras: dict[str, Shape] = {}
    for weight in table:
        if weight.name not in tensors:
            continue
        if stray_bounds and any(link.name in stray_bounds for link in range_links(weight)):
            extras |= {link.variable: link.shape for link in range_links(weight)}
        weight_type = type_of(tensors[weight.name].dtype)
        if weight_type and not weight.name.endswith(".weight"):
            stored_names = {weight.variable: weight.name} | _companions(weight, [weight_type])
            for variable, name in stored_names.items():
                stored_shape = tensors[name].shape if name in tensors else ()
                extras[variable] = weight.shape[: len(weight.index)] + stored_shape
    return extras


def _companions(weight: Link, weight_types: Iterable[type[QuantizedWeight]]) -> dict[str, str]:
    """Returns the stored name of each variable that these types keep beside a weight's values, such as its scale."""
    stored_names: dict[str, str] = {}
    for weight_type in weight_types:
        variables = array_names(weight_type, weight.variable)[1:]
        names = array_names(weight_type, weight.name)[1:]
        stored_names.update(zip(variables, names, strict=True))
    return stored_names
