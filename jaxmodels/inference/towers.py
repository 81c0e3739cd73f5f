"""Runs the towers over prepared media."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmodels.errors import InputError
from jaxmodels.inference.compilation import BatchedJit, FlatModule
from jaxmodels.inputs.media import Media
from jaxmodels.layers.costs import working_bytes
from jaxmodels.layers.execution import execution
from jaxmodels.parallel.sharding import ONE_DEVICE, Devices, memory_of
from jaxmodels.progress import progress

# The rest is for the KV cache, the results and fragmentation.
_USABLE_SHARE = 0.5


@functools.partial(BatchedJit, static=1, donate=False)
def _apply(module: Any, _state: None, arrays: list[Array], _: None, method: str) -> tuple[Array, None]:
    return getattr(module, method)(*arrays), None


def default_batch_size(devices: Devices) -> int:
    return devices.batch_shards * execution().frames


def run_frames(
    module: Any, media: Sequence[Media], devices: Devices = ONE_DEVICE, method: str | None = None, batch: int = 0
) -> list[np.ndarray]:
    """Runs a method of the module, by default `encode_KIND`, and returns each input's results [frames, ...].

    Frames of one shape go `batch` at a time and the rest one to a device, so a shape compiles at most twice. The
    default batch shrinks to what the device's memory holds.
    """
    fewest = devices.batch_shards
    most = -(-batch // fewest) * fewest or default_batch_size(devices)
    alike = defaultdict(list)
    for number, item in enumerate(media):
        for frame in zip(*item.arrays, strict=True):
            alike[item.kind, *(array.shape for array in frame)].append((number, frame))
    results: list[list[np.ndarray]] = [[] for _ in media]
    # One batch has no progress to show, and its caller may have a bar of its own.
    count = sum(map(len, alike.values()))
    with progress("Encoding", count, "frame", hidden=count <= most) as bar:
        for (kind, *_), waiting in alike.items():
            name = method or f"encode_{kind}"
            group = most
            if fewest < most <= min(len(waiting), default_batch_size(devices)):
                group = min(most, fewest * _frames_that_fit(module, name, waiting[0][1], devices))
            while waiting:
                size = group if len(waiting) >= group else fewest
                numbers, frames = zip(*waiting[:size], strict=True)
                waiting = waiting[size:]
                arrays = [*map(np.stack, zip(*frames, *frames[-1:] * (size - len(frames)), strict=True))]
                outputs, _ = _apply(devices, FlatModule.of(module), None, arrays, None, name)
                for number, output in zip(numbers, outputs, strict=False):
                    results[number].append(
                        require_finite(output[: media[number].placeholder_count or None], f"{kind} features")
                    )
                bar.update(len(frames))
    return [np.stack(frames) for frames in results]


def _frames_that_fit(module: Any, method: str, frame: Sequence[np.ndarray], devices: Devices) -> int:
    """Returns how many such frames one device has room for beside the weights."""
    memory = memory_of(devices.mesh.local_devices[0] if devices.mesh else jax.local_devices()[0])
    if memory is None:
        return execution().frames
    flat = FlatModule.of(module)
    weights = sum(array.addressable_shards[0].data.nbytes for array in flat.arrays)
    traced = _apply.jitted.trace(flat, None, [array[None] for array in frame], None, method)
    return max(int(_USABLE_SHARE * (memory - weights)) // max(working_bytes(traced.jaxpr.jaxpr), 1), 1)


def require_finite(values: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise not_finite(what)
    return values


def not_finite(what: str) -> InputError:
    return InputError(f"The model gave NaN or infinite {what}. Its weights are probably damaged: fetch them again.")
