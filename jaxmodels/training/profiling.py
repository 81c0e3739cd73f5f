"""Records a trace of some steps, for XProf, TensorBoard or Perfetto."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxmodels.errors import InputError
from jaxmodels.progress import log


def profiled_steps(text: str | None) -> range:
    """Reads --profile. The steps count from 1, as in the log."""
    if text is None:
        return range(0)
    match = re.fullmatch(r"([1-9]\d*):(\d+)", str(text).strip())
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"--profile is {text!r}. Give the first and the last step to trace, from 1, as in 10:12.")
    return range(int(match[1]), int(match[2]) + 1)


@contextlib.contextmanager
def tracing(folder: Path, shown_as: str) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Python's calls would crowd out the device's work, and slow the host.
    with jax.profiler.trace(folder, profiler_options=options):
        yield
    log.info("Wrote a profile. Open it with `xprof %s`.", shown_as)
