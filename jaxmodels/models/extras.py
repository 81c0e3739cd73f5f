"""Links for what may be added to any family's weights: clip ranges, the scales of int8 weights, and adapters."""

from collections.abc import Mapping

from jaxmodels.formats.tensor import LazyTensor, Shape
from jaxmodels.layers.specs import ADAPTER, BOUNDS
from jaxmodels.models.table import Link, Table


def range_links(weight: Link) -> Table:
    """Named as Gemma 4 names them, in Orbax or in transformers. A split weight gives each piece a copy."""
    module, _, leaf = weight.variable.rpartition(".")
    if leaf not in ("w", "kernel") or weight.dead:
        return []
    stored, _, stored_leaf = weight.name.rpartition(".")
    prefix = f"{stored.removesuffix('.linear')}." if stored_leaf == "weight" else f"{stored}.clip_"
    shape, index = weight.shape[: weight.stacks], weight.index[: weight.stacks]
    shared = Link("", shape, "", index=index, stacks=weight.stacks, part=weight.part, exact=True)
    return [shared.but(variable=f"{module}.clip_{bound}", name=prefix + bound) for bound in BOUNDS]


def with_extras(table: Table, variables: Mapping[str, Shape]) -> Table:
    """Adds links for those of `variables` that the table lacks."""
    added = variables.keys() - {link.variable for link in table}
    extras = []
    for weight in table if added else ():
        extras += [link for link in range_links(weight) if link.variable in added]
        if (scales := f"{weight.variable}_scale") in added:
            extras.append(Link(scales, variables[scales], f"{weight.name}_scale", index=weight.index, part=weight.part))
        module, _, leaf = weight.variable.rpartition(".")
        if leaf in ("w", "kernel"):
            adapter = (name for piece in ADAPTER if (name := f"{module}.{piece}") in added)
            extras += [Link(name, variables[name], name, part=weight.part) for name in adapter]
    return table + extras


def stored_extras(table: Table, tensors: Mapping[str, LazyTensor]) -> dict[str, Shape]:
    """The variables that a checkpoint adds. One bound implies all four, and an int8 weight its scales."""
    stray_bounds = {name for name in tensors if name.endswith(("_min", "_max"))} - {link.name for link in table}
    found: dict[str, Shape] = {}
    for weight in (link for link in table if link.name in tensors):
        if stray_bounds and any(link.name in stray_bounds for link in range_links(weight)):
            found |= {link.variable: link.shape for link in range_links(weight)}
        if tensors[weight.name].dtype == "int8" and not weight.name.endswith(".weight"):
            scales = tensors.get(f"{weight.name}_scale")
            found[f"{weight.variable}_scale"] = weight.shape[: len(weight.index)] + (scales.shape if scales else ())
    return found
