"""Making weights, and holding them in int8."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.sharding import Axes


def random_weight(shape: tuple[int, ...], axes: Axes, fan_in: int, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(rngs.params.normal(shape) * fan_in**-0.5, axes=axes)


def keep_float32(*modules: nnx.Module) -> None:
    """Spares their weights the cast to the compute dtype."""
    for _, node in nnx.iter_graph(modules):
        if isinstance(node, nnx.Param):
            node.set_metadata(float32=True)


class Constant(nnx.Variable):
    """A number that stays float32 and is never trained."""


class Frozen(nnx.Variable):
    """An int8 weight or its scales, which training leaves alone."""


class Quantizable(nnx.Module):
    """A module whose weight `name` may be int8, with its scales beside it in `name_scale`."""

    def input_axes(self) -> dict[str, tuple[int, ...]]:
        """For each such weight, the axes that one scale spans, counted from the end so that they survive stacking."""
        raise NotImplementedError

    def scales(self, name: str) -> Array | None:
        variable = getattr(self, f"{name}_scale", None)
        return None if variable is None else variable[...]

    def set_int8(self, name: str, values: Array | jax.ShapeDtypeStruct, scales: Array | jax.ShapeDtypeStruct) -> None:
        axes = getattr(self, name).get_metadata().get("axes", ())
        setattr(self, name, Frozen(values, axes=axes))
        setattr(self, f"{name}_scale", Frozen(scales, axes=axes))

    def expect_int8(self, name: str) -> None:
        """Readies an abstract module for loading."""
        shape, spanned = getattr(self, name).shape, self.input_axes()[name]
        scales = [1 if axis - len(shape) in spanned else size for axis, size in enumerate(shape)]
        self.set_int8(name, jax.ShapeDtypeStruct(shape, jnp.int8), jax.ShapeDtypeStruct(scales, jnp.float32))
