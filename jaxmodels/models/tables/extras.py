"""Links for what may be added to any family's weights: clip ranges, the scales of quantised weights, and adapters."""

from collections.abc import Iterable, Mapping

from jaxmodels.formats.tensor import LazyTensor, Shape
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES, QuantizedWeight, array_names, type_of
from jaxmodels.layers.specs import CLIP_BOUNDS, LORA_MASK, LORA_NAMES
from jaxmodels.models.tables.links import Link, WeightTable


def range_links(weight: Link) -> WeightTable:
    """Links a weight's clip bounds, named as in Gemma 4's checkpoints. Each piece of a split weight has a copy."""
    module, _, leaf = weight.variable.rpartition(".")
    if leaf not in ("w", "kernel") or weight.unused:
        return []
    stored, _, stored_leaf = weight.name.rpartition(".")
    prefix = f"{stored.removesuffix('.linear')}." if stored_leaf == "weight" else f"{stored}.clip_"
    shape = weight.shape[: weight.stacks]
    index = weight.index[: weight.stacks]
    shared = Link("", shape, "", index=index, stacks=weight.stacks, part=weight.part, keep_dtype=True)
    return [shared.replace(variable=f"{module}.clip_{bound}", name=prefix + bound) for bound in CLIP_BOUNDS]


def with_extras(table: WeightTable, variables: Mapping[str, Shape]) -> WeightTable:
    """Adds links for those of `variables` that the table lacks, and gives packed weights the shapes that they have."""
    added = variables.keys() - {link.variable for link in table}
    extras = []
    quantized = set[str]()
    if added:
        for weight in table:
            extras += [link for link in range_links(weight) if link.variable in added]
            for variable, name in _companions(weight, QUANTIZED_TYPES.values()).items():
                if variable in added:
                    quantized.add(weight.variable)
                    extras.append(Link(variable, variables[variable], name, index=weight.index, part=weight.part))
            module, _, leaf = weight.variable.rpartition(".")
            if leaf in ("w", "kernel"):
                adapter = (name for piece in (*LORA_NAMES, LORA_MASK) if (name := f"{module}.{piece}") in added)
                extras += [Link(name, variables[name], name, part=weight.part) for name in adapter]
    shapes = {name: variables[name] for name in quantized & variables.keys()}
    return [each.replace(shape=shapes[each.variable]) if each.variable in shapes else each for each in table] + extras


def stored_extras(table: WeightTable, tensors: Mapping[str, LazyTensor]) -> dict[str, Shape]:
    """Returns the variables that a checkpoint adds. One bound implies all four, and a quantised weight its scales."""
    stray_bounds = {name for name in tensors if name.endswith(("_min", "_max"))} - {link.name for link in table}
    found: dict[str, Shape] = {}
    for weight in (link for link in table if link.name in tensors):
        if stray_bounds and any(link.name in stray_bounds for link in range_links(weight)):
            found |= {link.variable: link.shape for link in range_links(weight)}
        weight_type = type_of(tensors[weight.name].dtype)
        if weight_type and not weight.name.endswith(".weight"):
            for variable, name in ({weight.variable: weight.name} | _companions(weight, [weight_type])).items():
                found[variable] = weight.shape[: len(weight.index)] + (tensors[name].shape if name in tensors else ())
    return found


def _companions(weight: Link, weight_types: Iterable[type[QuantizedWeight]]) -> dict[str, str]:
    """Returns the stored name of each variable that these types keep beside a weight's values, such as its scale."""
    return {
        variable: name
        for each in weight_types
        for variable, name in zip(
            array_names(each, weight.variable)[1:], array_names(each, weight.name)[1:], strict=True
        )
    }
