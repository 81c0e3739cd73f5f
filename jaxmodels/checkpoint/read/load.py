"""Builds a module without allocating it, then streams each variable's slices to their devices."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, Sharding

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.grouped import grouped_weight
from jaxmodels.checkpoint.read.host_tables import load_table, move_table_to_host
from jaxmodels.checkpoint.read.quantized import check_ranges, quantizing_sources, stored_type
from jaxmodels.checkpoint.read.shipped import file_roundings, shipped_sources
from jaxmodels.checkpoint.read.variables import FLOAT32, VariableSource
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats.tensor import QuantizedTensor
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.embedder import embedder_with_table
from jaxmodels.layers.projection.quantizable import gives_logits, quantizable_weights
from jaxmodels.layers.projection.token_rows import add_token_rows
from jaxmodels.layers.projection.weight_types import GROUP_SIZE, QUANTIZED_TYPES, Int4Weight, array_names
from jaxmodels.layers.specs import CLIP_BOUNDS, LORA_A, LORA_MASK, TOKEN_ROWS, Quant, RangeMode, range_mode_of
from jaxmodels.layers.variables import Frozen, dtype_of, named, named_variables, sharding_of, stays_float32
from jaxmodels.models.common.config import ModelConfig
from jaxmodels.models.common.family import Family
from jaxmodels.parallel.sharding import Devices, bytes_per_device
from jaxmodels.progress import log, progress, without_notices

# For a KV cache and a prompt's activations.
_SPARE_BYTES = 1 << 30


def abstract_module(family: Family, config: ModelConfig) -> Any:
    """Returns a module with shapes only, which the caller may change."""
    return nnx.clone(_traced_module(family.module_class(), config))


@functools.lru_cache(maxsize=32)
def _traced_module(module_class: Callable[..., Any], config: ModelConfig) -> Any:
    return nnx.eval_shape(lambda: module_class(config, rngs=nnx.Rngs(0)))


def load_module(
    checkpoint: Checkpoint,
    parts: Collection[str],
    dtype: np.dtype,
    mesh: Mesh | None,
    quant: Quant,
    overrides: Mapping[str, VariableSource] | None = None,
    *,
    keep_quantized: bool = False,
) -> Any:
    module, sources = module_and_sources(checkpoint, parts, quant, overrides, keep_quantized=keep_quantized)
    announce_weight_types(checkpoint, module, quant, keep_quantized)
    check_ranges(sources, checkpoint.name)
    set_range_mode(module, range_mode_of(quant), sources)
    variables = named_variables(module)
    abstract = {
        name: jax.ShapeDtypeStruct(variable.shape, dtype_of(variable, dtype), sharding=sharding_of(variable, mesh))
        for name, variable in variables.items()
    }
    embedder = embedder_with_table(module)
    if embedder and _crowds_the_chip(abstract, mesh):
        log.info("The weights would leave the device too little memory, so the per-layer table stays on the host.")
        of_table = {f"embedder.{name}": abstract.pop(f"embedder.{name}") for name in embedder.table_arrays}
        load_table(move_table_to_host(embedder, of_table, sources), owner=module)
    for name, array in place(sources, abstract).items():
        variables[name].set_value(array)
    return module


def _crowds_the_chip(abstract: Mapping[str, jax.ShapeDtypeStruct], mesh: Mesh | None) -> bool:
    if mesh and mesh.is_multi_process:  # The hosts must not choose differently, and each chip has a small share.
        return False
    memory = Devices(mesh).memory
    return memory is not None and bytes_per_device(abstract) + _SPARE_BYTES > memory


def place(sources: Mapping[str, VariableSource], abstract: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    arrays = {}
    with progress("Loading", sum(struct.size * struct.dtype.itemsize for struct in abstract.values()), "B") as bar:
        for name, struct in abstract.items():
            arrays[name] = _place(sources[name], struct.dtype, struct.sharding)
            bar.update(arrays[name].nbytes)
    return arrays


def module_and_sources(
    checkpoint: Checkpoint,
    parts: Collection[str],
    quant: Quant = "clamp",
    overrides: Mapping[str, VariableSource] | None = None,
    importance: Mapping[str, np.ndarray] | None = None,
    *,
    keep_quantized: bool = False,
    before_shipping: bool = False,
) -> tuple[Any, dict[str, VariableSource]]:
    """Returns an abstract module, with the checkpoint's ranges, adapters and weight types, and its sources.

    `importance` says for each weight how much its inputs matter, which guides the rounding to four bits. With
    `keep_quantized`, a GGUF or MLX file's quantised weights stay as they are, if they are as narrow as `quant` asks.
    A run with `--ship` has the weights of its file, or `before_shipping` the floats and adapters that it trains.
    """
    sources: dict[str, VariableSource] = dict(checkpoint.variables(parts))
    of_other_parts = {link.variable for link in checkpoint.table if link.part not in parts}
    sources |= {name: source for name, source in (overrides or {}).items() if name not in of_other_parts}
    if checkpoint.ship and not before_shipping:
        with without_notices():  # Those about the file are for whoever trains or writes it.
            roundings = file_roundings(checkpoint, checkpoint.ship, sources)
        sources = shipped_sources(sources, roundings)
    module = abstract_module(checkpoint.family, checkpoint.config(parts))
    for path, einsum in named(module, Einsum).items():
        if f"{path}.clip_input_min" in sources and not einsum.clipped:
            einsum.add_ranges()
        if adapter := sources.get(f"{path}.{LORA_A}"):
            mask = sources.get(f"{path}.{LORA_MASK}")
            einsum.add_lora(adapter.shape[-1], mask.shape if mask else ())
    wanted_type = QUANTIZED_TYPES.get(quant)
    for path, owner, name in quantizable_weights(module):
        if token_rows := sources.get(path + TOKEN_ROWS):
            add_token_rows(owner, name, token_rows.shape)
        axes = owner.input_axes()[name]
        weight_type = owner.usable_type(name, wanted_type)
        grouped = None
        if keep_quantized and not stays_float32(getattr(owner, name)):
            grouped = grouped_weight(sources[path], axes[-1])
        is_narrow_enough = not weight_type or (wanted_type is Int4Weight and isinstance(grouped, Int4Weight))
        if stored := stored_type(path, sources):
            owner.expect_quantized(name, stored)
        elif grouped and is_narrow_enough:
            owner.set_quantized(name, jax.tree.map(_abstract, grouped), exact=True)
            sources |= zip(array_names(type(grouped), path), grouped, strict=True)
        elif weight_type:
            owner.expect_quantized(name, weight_type)
            sources |= quantizing_sources(weight_type, path, sources[path], axes, (importance or {}).get(path))
    _require_same_shapes(module, sources, checkpoint.name)
    return module, sources


def _require_same_shapes(module: nnx.Module, sources: Mapping[str, VariableSource], checkpoint_name: str) -> None:
    in_module = {(name, variable.shape) for name, variable in named_variables(module).items()}
    in_sources = {(name, source.shape) for name, source in sources.items()}
    if differing := sorted({name for name, _ in in_module ^ in_sources}):
        raise InputError(f"{checkpoint_name}: {first_few(differing)} does not fit the model. Quantise it again.")


def _abstract(source: VariableSource) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(source.shape, source.dtype)


def announce_weight_types(checkpoint: Checkpoint, module: nnx.Module, quant: Quant, keep_quantized: bool) -> None:
    """Tells of any weights that are not held as the file or `quant` would lead one to expect."""
    variables = named_variables(module)
    if quant == "int4" and not checkpoint.quantized_type:  # For a stored one, `quantize` has warned already.
        weights = {path: variables[path] for path, _, _ in quantizable_weights(module)}
        if uneven := [path for path, weight in weights.items() if weight.dtype == np.int8 and not gives_logits(weight)]:
            log.warning("The inputs of %s are no multiple of %d, so they are int8.", first_few(uneven), GROUP_SIZE)
    links = [link for link in checkpoint.present if link.variable in variables]
    quantized = {
        link.name: link.variable for link in links if isinstance(checkpoint.tensors[link.name], QuantizedTensor)
    }
    expanded = [name for name, variable in quantized.items() if not isinstance(variables[variable], Frozen)]
    if keep_quantized and quant not in QUANTIZED_TYPES and len(expanded) < len(quantized):
        log.info("%d quantised tensors stay packed, with their exact values.", len(quantized) - len(expanded))
    if expanded:
        reason = ", since they have a type or a shape that cannot stay packed" if keep_quantized else ""
        log.warning("The quantised %s take the memory of floats%s.", first_few(expanded), reason)


def set_range_mode(module: nnx.Module, mode: RangeMode, sources: Mapping[str, VariableSource]) -> None:
    """Sets what clip ranges do. An infinite range has no levels to round to, so its projection only clamps."""
    if mode == "clamp":
        return
    clipped = {path: einsum for path, einsum in named(module, Einsum).items() if einsum.clipped}
    for path, einsum in clipped.items():
        if all(np.isfinite(sources[f"{path}.clip_{bound}"].read(FLOAT32)).all() for bound in CLIP_BOUNDS):
            einsum.range_mode = mode
    if mode == "fake":
        _imitate_int8_weights(module)
    if unbounded := sum(einsum.range_mode != mode for einsum in clipped.values()):
        log.warning("%d projections have infinite ranges, and stay in float. `quantize` calibrates them.", unbounded)
    elif mode == "fake" and not clipped:
        log.warning("This model has no clip ranges, so --quant fake changes nothing. `quantize` calibrates them.")


def _imitate_int8_weights(module: nnx.Module) -> None:
    """Rounds all of a tower's weights, since one without ranges also moves the activations after it to other levels."""
    einsums = named(module, Einsum)
    towers = {path.partition(".")[0] for path, einsum in einsums.items() if einsum.range_mode == "fake"}
    for path, einsum in einsums.items():
        if path.partition(".")[0] in towers and not stays_float32(einsum.variable):
            einsum.imitates_int8_weight = True


def _place(source: VariableSource, dtype: np.dtype, sharding: Sharding) -> jax.Array:
    replicas = defaultdict(list)
    for device, region in sharding.addressable_devices_indices_map(source.shape).items():
        bounds = tuple((span.start, span.stop) for span in region or ())  # Python 3.11 cannot hash a slice.
        replicas[bounds].append(device)
    shards = []
    for bounds, devices in replicas.items():
        values = source.read(dtype, tuple(slice(start, stop) for start, stop in bounds))
        # Waiting keeps the host from holding more than one shard that is on its way to a device.
        shards += jax.block_until_ready([jax.device_put(values, device) for device in devices])
    return jax.make_array_from_single_device_arrays(source.shape, sharding, shards)
