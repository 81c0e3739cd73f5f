"""Finding the clip ranges that a tower lacks."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.checkpoint.read.variables import ArraySource, VariableSource
from jaxmodels.inference.towers import run_frames
from jaxmodels.inputs.media import TOWER_OF, TOWERS, Media
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.specs import CLIP_BOUNDS
from jaxmodels.layers.variables import named
from jaxmodels.progress import log
from jaxmodels.quantization.observe import Observer


def _extremes(einsum: Einsum, x: Array) -> tuple[Array, Array]:
    """Measures the extremes in the order of CLIP_BOUNDS, with minima negated so that `maximum` combines all four."""
    y = einsum.before_output_range(x)
    return einsum(x), jnp.stack([-x.min(), x.max(), -y.min(), y.max()])


def range_holders(module: nnx.Module, tower: str) -> dict[str, Einsum]:
    """Returns the tower's projections that have clip ranges, or all of them if it was not designed with any."""
    einsums = {path: einsum for path, einsum in named(module, Einsum).items() if path.startswith(f"{tower}_encoder.")}
    designed = {path: einsum for path, einsum in einsums.items() if einsum.clipped}
    return designed or einsums


def calibrate(module: nnx.Module, media: Iterable[Media]) -> list[str]:
    """Sets every absent or infinite bound in the towers to the extreme seen, and gives those projections' paths.

    Decoders get none: their outliers would ruin one static range.
    """
    lacking = {
        tower: [path for path, einsum in range_holders(module, tower).items() if not einsum.has_finite_ranges]
        for tower in TOWERS
    }
    observer = Observer(module, [path for paths in lacking.values() for path in paths], _extremes, np.maximum)
    if any(lacking.values()):
        for item in media:
            if lacking[TOWER_OF[item.kind]]:
                run_frames(observer.module, [item])
    einsums = named(module, Einsum)
    calibrated = {}
    for path, layer, extremes in observer.results():
        einsum = einsums[path]
        calibrated[path] = einsum
        if not einsum.clipped:
            einsum.add_ranges()
        for bound, seen in zip(CLIP_BOUNDS, extremes * [-1, 1, -1, 1], strict=True):
            variable = getattr(einsum, f"clip_{bound}")
            values = np.array(variable[...])
            if not np.isfinite(values[layer]):
                values[layer] = seen
            variable.set_value(jnp.asarray(values))
    for tower, paths in lacking.items():
        if paths and paths[0] not in calibrated:
            log.warning(
                "The data has nothing for the %s tower, so it gets no ranges and its activations stay float.", tower
            )
    return list(calibrated)


def range_sources(module: nnx.Module, paths: Iterable[str]) -> dict[str, VariableSource]:
    einsums = named(module, Einsum)
    names = [(path, f"clip_{bound}") for path in paths for bound in CLIP_BOUNDS]
    return {f"{path}.{name}": ArraySource(np.array(getattr(einsums[path], name)[...])) for path, name in names}
