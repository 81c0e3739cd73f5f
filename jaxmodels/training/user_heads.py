"""The heads that a user adds to a module, as attributes of their own: their arrays are saved, and put back."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import abstract_module
from jaxmodels.errors import InputError, first_few
from jaxmodels.inference.runner import Runner
from jaxmodels.progress import log

HeadArrays = dict[str, dict[str, np.ndarray]]
"""Each head's arrays, by their paths in the module."""


def stored_heads(checkpoint: Checkpoint) -> HeadArrays:
    return {
        name: {path: tensor.read() for path, tensor in tensors.items()}
        for name, tensors in checkpoint.user_heads.items()
    }


def heads_to_save(runner: Runner, as_loaded: nnx.Module) -> HeadArrays:
    """Returns the module's heads, and those of its checkpoint that have not been put back.

    `as_loaded` is the module as `load` builds it.
    """
    heads: HeadArrays = {}
    for keys, leaf in nnx.to_flat_state(nnx.state(runner.module)):
        name = str(keys[0])
        if name not in vars(as_loaded):
            heads.setdefault(name, {})[_path(keys)] = _stored_form(_path(keys), _value_of(leaf))
    if heads:
        _require_free_names(runner.checkpoint, heads)
    carried = {name: arrays for name, arrays in stored_heads(runner.checkpoint).items() if name not in heads}
    if carried:
        log.info("Copying from %s the heads that were not put back: %s.", runner.checkpoint.name, first_few(carried))
    return heads | carried


def load_head(runner: Runner, name: str, like: Any) -> Any:
    """Adds a copy of `like` to the module, with the stored arrays in place of its own."""
    checkpoint = runner.checkpoint
    if name not in checkpoint.user_heads:
        cure = f"Give {' or '.join(checkpoint.user_heads)}" if checkpoint.user_heads else "`model.save` stores one"
        raise InputError(f"{checkpoint.name} has no head `{name}`. {cure}.")
    _require_free_names(checkpoint, [name])  # An adapter may have brought an output head since.
    stored = {path: tensor.read() for path, tensor in checkpoint.user_heads[name].items()}
    # In a dictionary, a lone variable or array is handled as a module is.
    graph, state = nnx.split({name: like})
    leaves = nnx.to_flat_state(state)
    wanted = {_path(keys): np.shape(_without_keys(_value_of(leaf))) for keys, leaf in leaves}
    _require_same_shapes(name, {path: array.shape for path, array in stored.items()}, wanted)
    filled = [(keys, _filled(leaf, stored[_path(keys)])) for keys, leaf in leaves]
    head = nnx.merge(graph, nnx.from_flat_state(filled))[name]
    setattr(runner.module, name, nnx.data(head))
    return head


def _require_free_names(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Looks at the whole model, since a part that is not loaded now may be loaded later."""
    whole = abstract_module(checkpoint.family, checkpoint.config(checkpoint.parts))
    if taken := [name for name in names if hasattr(whole, name)]:
        raise InputError(
            f"The model has a `{taken[0]}` of its own, which your head would replace. Give yours another attribute of "
            "the module, such as `classifier`."
        )


def _require_same_shapes(name: str, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    def described(shapes: Mapping[str, Any], others: Mapping[str, Any]) -> str:
        differing = [f"{path} {list(shape)}" for path, shape in shapes.items() if others.get(path) != shape]
        return first_few(differing) or "nothing"

    if stored != wanted:
        raise InputError(
            f"The saved head `{name}` has {described(stored, wanted)} where this one has {described(wanted, stored)}. "
            "Build it as it was when it was saved."
        )


def _path(keys: tuple[Any, ...]) -> str:
    return ".".join(map(str, keys))


def _value_of(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf


def _is_key(value: Any) -> bool:
    """Tells whether this is a random key, such as a dropout layer holds, which NumPy has no dtype for."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _without_keys(value: Any) -> Any:
    return jax.random.key_data(value) if _is_key(value) else value


def _stored_form(path: str, value: Any) -> np.ndarray:
    if not isinstance(value, jax.Array | np.ndarray | np.number | int | float) or not np.size(value):
        raise InputError(f"{path} holds a {type(value).__name__} that cannot be saved. Give it one array, with values.")
    array = np.asarray(_without_keys(value))
    if np.isnan(array).any():
        raise InputError(f"{path} holds NaN, so nothing is saved. Try a lower learning rate.")
    return array


def _filled(leaf: Any, stored: np.ndarray) -> Any:
    # It is committed to no device, so that it goes with weights on any mesh.
    value = jnp.asarray(stored)
    if _is_key(old := _value_of(leaf)):
        value = jax.random.wrap_key_data(value, dtype=old.dtype)
    return leaf.replace(value) if isinstance(leaf, nnx.Variable) else value
