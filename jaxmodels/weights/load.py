"""Builds a module without allocating it, then streams each variable's slices to their devices."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, Sharding

from jaxmodels.errors import InputError, first_few
from jaxmodels.layers.einsum import Einsum
from jaxmodels.layers.specs import ADAPTER, BOUNDS, Quant
from jaxmodels.layers.weights import Constant, Quantizable
from jaxmodels.models.family import Family
from jaxmodels.progress import log, progress
from jaxmodels.sharding import weight_sharding
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.quantized import Int8Source, ScaleSource, check_ranges
from jaxmodels.weights.variables import FLOAT32, Source

Node = TypeVar("Node")


def abstract_module(family: Family, config: Any) -> Any:
    return nnx.eval_shape(lambda: family.module_class()(config, rngs=nnx.Rngs(0)))


def named(module: nnx.Module, kind: type[Node]) -> dict[str, Node]:
    """The module's own submodules or variables of a kind, by their dotted paths."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(module) if isinstance(node, kind)}


def named_variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    return named(module, nnx.Variable)


def load_module(
    checkpoint: Checkpoint,
    parts: Collection[str],
    dtype: np.dtype,
    mesh: Mesh | None,
    quant: Quant,
    overrides: Mapping[str, Source] | None = None,
) -> Any:
    module, sources = plan_module(checkpoint, parts, int8=quant == "int8", overrides=overrides)
    check_ranges(sources, checkpoint.name)
    set_quant(module, quant, sources)
    variables = named_variables(module)
    abstract = {
        name: jax.ShapeDtypeStruct(each.shape, dtype_of(each, dtype), sharding=sharding_of(each, mesh))
        for name, each in variables.items()
    }
    for name, array in place(sources, abstract).items():
        variables[name].set_value(array)
    return module


def place(sources: Mapping[str, Source], abstract: Mapping[str, Any]) -> dict[str, jax.Array]:
    arrays = {}
    with progress("Loading", sum(each.size * each.dtype.itemsize for each in abstract.values()), "B") as bar:
        for name, each in abstract.items():
            arrays[name] = _place(sources[name], each.dtype, each.sharding)
            bar.update(arrays[name].nbytes)
    return arrays


def sharding_of(variable: nnx.Variable, mesh: Mesh | None) -> Sharding:
    return weight_sharding(variable.get_metadata().get("axes", ()), variable.shape, mesh)


def plan_module(
    checkpoint: Checkpoint, parts: Collection[str], *, int8: bool, overrides: Mapping[str, Source] | None = None
) -> tuple[Any, dict[str, Source]]:
    """An abstract module with the checkpoint's ranges, adapters and int8 weights, and each variable's source."""
    sources: dict[str, Source] = dict(checkpoint.variables(parts))
    elsewhere = {link.variable for link in checkpoint.table if link.part not in parts}
    sources |= {name: source for name, source in (overrides or {}).items() if name not in elsewhere}
    module = abstract_module(checkpoint.family, checkpoint.config(parts))
    for path, einsum in named(module, Einsum).items():
        if f"{path}.clip_input_min" in sources and not einsum.clipped:
            einsum.add_ranges()
        if adapter := sources.get(f"{path}.{ADAPTER[0]}"):
            einsum.expect_adapter(adapter.shape[-1])
    for path, owner, name in quantizable_weights(module):
        if f"{path}_scale" in sources:
            owner.expect_int8(name)
        elif int8 and not stays_float32(getattr(owner, name)):
            owner.expect_int8(name)
            sources[path] = rounded = Int8Source(path, sources[path], owner.input_axes()[name])
            sources[f"{path}_scale"] = ScaleSource(rounded, getattr(owner, f"{name}_scale").shape)
    wanted = {(name, variable.shape) for name, variable in named_variables(module).items()}
    if differing := sorted({name for name, _ in wanted ^ {(name, each.shape) for name, each in sources.items()}}):
        raise InputError(f"{checkpoint.name}: {first_few(differing)} does not fit the model. Quantise it again.")
    return module, sources


def set_quant(module: nnx.Module, quant: Quant, sources: Mapping[str, Source]) -> None:
    """Only a finite range has levels to round to, so a projection without one keeps float activations."""
    clipped = {path: einsum for path, einsum in named(module, Einsum).items() if einsum.clipped}
    for path, einsum in clipped.items() if quant != "clamp" else ():
        if all(np.isfinite(sources[f"{path}.clip_{bound}"].read(FLOAT32)).all() for bound in BOUNDS):
            einsum.quant = quant
    if unbounded := sum(einsum.quant != quant for einsum in clipped.values()):
        log.warning("%d projections have infinite ranges, and stay in float. `quantize` calibrates them.", unbounded)
    elif quant == "fake" and not clipped:
        log.warning("This model has no clip ranges, so --quant fake changes nothing. `quantize` calibrates them.")


def is_bounded(einsum: Einsum) -> bool:
    return einsum.clipped and all(np.isfinite(getattr(einsum, f"clip_{bound}")[...]).all() for bound in BOUNDS)


def quantizable_weights(module: nnx.Module) -> Iterator[tuple[str, Quantizable, str]]:
    for path, owner in named(module, Quantizable).items():
        yield from ((f"{path}.{name}", owner, name) for name in owner.input_axes())


def stays_float32(variable: nnx.Variable) -> bool:
    return isinstance(variable, Constant) or bool(variable.get_metadata().get("float32"))


def dtype_of(variable: nnx.Variable, compute: np.dtype) -> np.dtype:
    if variable.dtype == np.int8:
        return variable.dtype
    return FLOAT32 if stays_float32(variable) else compute


def _place(source: Source, dtype: np.dtype, sharding: Sharding) -> jax.Array:
    replicas = defaultdict(list)
    for device, region in sharding.addressable_devices_indices_map(source.shape).items():
        replicas[tuple((part.start, part.stop) for part in region or ())].append(device)
    shards = []
    for bounds, devices in replicas.items():
        values = source.read(dtype, tuple(slice(*pair) for pair in bounds))
        # Waiting keeps the host from holding more than one shard that is on its way to a device.
        shards += jax.block_until_ready([jax.device_put(values, device) for device in devices])
    return jax.make_array_from_single_device_arrays(source.shape, sharding, shards)
