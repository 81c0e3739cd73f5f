"""Keeps compiled programs on disk between runs."""

import contextlib
import os

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxmodels.files import cache_folder


def use_persistent_cache() -> None:
    """Turns on JAX's compilation cache, unless the user has set one up or the disk is read-only.

    Several hosts go without too. Only the first would write to its own disk, and on GPUs, which share out the tuning of
    a program, the others could then wait for a host that is not compiling.
    """
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only the first host finds its programs even in a shared cache, and their collectives then hang.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        folder = cache_folder() / "compiled"
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
