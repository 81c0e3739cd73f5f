"""Fingerprints of the user's own functions and optimiser, by which a resume sees that they have changed."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Fingerprint = str | list[float]

_PROBED_STEPS = (0, 1, 10, 100, 1000, 10_000, 100_000)
# Large gradients show clipping, small ones the epsilon, and a change of sign the momentum.
_PROBED_GRADIENTS = (1000.0, -1e-6, 0.01)


def are_alike(first: Fingerprint, second: Fingerprint) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-3, atol=0)


def of_function(function: Callable[..., Any]) -> str:
    """Hashes its code, its constants and the functions beside it that it calls. Comments and layout do not count."""
    return hashlib.sha256("\n".join(_described(function, set())).encode()).hexdigest()[:16]


def of_optimizer(optimizer: optax.GradientTransformation) -> list[float]:
    """Returns its updates of a few weights at some steps, since its settings cannot be read from it."""
    weights = {"w": jnp.array([[1.0, -0.5], [0.25, 2.0]])}

    def updates_at(step: jax.Array) -> list[jax.Array]:
        state = jax.tree.map(lambda leaf: step if _is_count(leaf) else leaf, optimizer.init(weights))
        sizes = []
        for size in _PROBED_GRADIENTS:
            updates, state = optimizer.update({"w": size * weights["w"].T}, state, weights)
            sizes.append(jnp.abs(updates["w"]).sum())
        return sizes

    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        probe = jax.jit(updates_at)
        return np.nan_to_num([probe(jnp.int32(step)) for step in _PROBED_STEPS]).ravel().tolist()


def _is_count(leaf: Any) -> bool:
    return jnp.ndim(leaf) == 0 and jnp.result_type(leaf) == jnp.int32


def _described(value: Any, visited: set[int]) -> Iterator[str]:
    """Lists and other objects that can change are left out, since a reward often keeps its own records in them."""
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _described(item, visited)
    elif isinstance(value, functools.partial):
        yield from _described((value.func, value.args, tuple(sorted(value.keywords.items()))), visited)
    elif callable(value) and id(value) not in visited:
        visited.add(id(value))
        function = inspect.unwrap(getattr(value, "__func__", value))
        function = function if inspect.isfunction(function) else type(function).__call__
        if inspect.isfunction(function):
            yield from _described_function(function, visited)


def _described_function(function: Any, visited: set[int]) -> Iterator[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # It was typed into an interpreter, or is a lambda inside a longer statement.
        tree = ast.parse("")
    is_whole = bool(tree.body) and function.__name__ != "<lambda>"
    yield ast.unparse(tree) if is_whole else repr(list(_operations(function.__code__)))
    counters = {name for node in ast.walk(tree) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    used = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
    used |= inspect.getclosurevars(function).nonlocals
    for name, value in sorted(used.items()):
        is_from_a_library = callable(value) and getattr(value, "__module__", None) != function.__module__
        if name not in counters and not is_from_a_library:
            yield from _described(value, visited)
    keyword_defaults = tuple(sorted((function.__kwdefaults__ or {}).items()))
    yield from _described((function.__defaults__, keyword_defaults), visited)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _operations(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _operations(constant)
        elif isinstance(constant, frozenset):  # Its order differs from one process to the next.
            yield sorted(map(repr, constant))
        else:
            yield constant
