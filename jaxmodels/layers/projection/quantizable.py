"""The base class of modules whose weights can be of any weight type."""

from collections.abc import Iterator

import jax
from flax import nnx

from jaxmodels.layers.projection.weight_types import (
    GROUP_SIZE,
    FloatWeight,
    GroupedWeight,
    Int8Weight,
    QuantizedWeight,
    Weight,
    array_names,
)
from jaxmodels.layers.variables import Frozen, named, stays_float32


class Quantizable(nnx.Module):
    """Holds each array of a weight as a variable of its own, so that the module's paths are the checkpoint's."""

    def input_axes(self) -> dict[str, tuple[int, ...]]:
        """Returns the input axes of each quantisable weight. They count from the end, so that they survive stacking."""
        raise NotImplementedError

    def weight_type(self, name: str) -> type[Weight]:
        return getattr(self, name).get_metadata().get("weight_type", FloatWeight)

    def weight(self, name: str) -> Weight:
        weight_type = self.weight_type(name)
        return weight_type(*(getattr(self, array_name)[...] for array_name in array_names(weight_type, name)))

    def usable_type(self, name: str, wanted: type[QuantizedWeight] | None) -> type[QuantizedWeight] | None:
        """Returns the type to which a float weight is rounded: the `wanted` one, int8 where that cannot be, or None."""
        variable = getattr(self, name)
        if wanted is None or stays_float32(variable):
            return None
        has_whole_groups = variable.shape[self.input_axes()[name][-1]] % GROUP_SIZE == 0
        return wanted if has_whole_groups and not gives_logits(variable) else Int8Weight

    def set_quantized(self, name: str, weight: QuantizedWeight | GroupedWeight, *, exact: bool = False) -> None:
        """An `exact` weight's scales keep their dtype, and any other's take the compute dtype."""
        axes = getattr(self, name).get_metadata().get("axes", ())
        for array_name, array in zip(array_names(type(weight), name), weight, strict=True):
            keeps_dtype = exact or array_name == name
            setattr(self, array_name, Frozen(array, axes=axes, weight_type=type(weight), exact=keeps_dtype))

    def expect_quantized(self, name: str, weight_type: type[QuantizedWeight]) -> None:
        """Prepares an abstract module to be loaded with a weight of this type."""
        specs = weight_type.array_specs(getattr(self, name).shape, self.input_axes()[name])
        self.set_quantized(name, weight_type(*(jax.ShapeDtypeStruct(*spec) for spec in specs)))


def gives_logits(weight: nnx.Variable) -> bool:
    """Tells whether it is the token embedding matrix or the head, in which four bits would cost the most."""
    return weight.get_metadata().get("axes") == ("vocab", None)


def quantizable_weights(module: nnx.Module) -> Iterator[tuple[str, Quantizable, str]]:
    """Yields each quantisable weight's path, the module that owns it, and its name there."""
    for path, owner in named(module, Quantizable).items():
        for name in owner.input_axes():
            yield f"{path}.{name}", owner, name
