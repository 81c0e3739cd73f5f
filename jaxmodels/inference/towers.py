"""Runs the towers over prepared media."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.errors import InputError
from jaxmodels.inference.compilation import BatchedJit, FlatModule, next_power_of_two
from jaxmodels.inputs.media import Media
from jaxmodels.layers.costs import working_bytes
from jaxmodels.layers.execution import execution
from jaxmodels.parallel.sharding import ONE_DEVICE, Devices, bytes_per_device
from jaxmodels.progress import progress

# The rest is for the KV cache, the results and fragmentation.
_USABLE_SHARE = 0.5
_SHORTEST_TEXT = 32


class _Frame(NamedTuple):
    medium_index: int
    arrays: tuple[np.ndarray, ...]


@functools.partial(BatchedJit, static=1, donate=False)
def _apply(module: nnx.Module, _state: None, arrays: list[Array], _: None, method: str) -> tuple[Array, None]:
    return getattr(module, method)(*arrays), None


def default_batch_size(devices: Devices) -> int:
    return devices.batch_shards * execution().frames


def tokens_as_media(token_ids: Sequence[int]) -> Media:
    """Pads a text to a power of two, as the one frame that a language model's `encode_text` takes."""
    count = len(token_ids)
    padding = (0, next_power_of_two(count, _SHORTEST_TEXT) - count)
    tokens = np.pad(np.array(token_ids, np.int32), padding)
    positions = np.pad(np.arange(count, dtype=np.int32), padding, constant_values=-1)
    return Media("text", (tokens[None], positions[None]), soft_tokens=count, placeholder_count=count)


def run_frames(
    module: nnx.Module,
    media: Sequence[Media],
    devices: Devices = ONE_DEVICE,
    method: str | None = None,
    batch: int = 0,
    *,
    quiet: bool = False,
) -> list[np.ndarray]:
    """Runs a method of the module, by default `encode_KIND`, and returns each input's results [frames, ...].

    Frames of one shape go `batch` at a time and the rest one to a device, so a shape compiles at most twice. The
    default batch shrinks to what the device's memory holds.
    """
    shards = devices.batch_shards
    largest_batch = math.ceil(batch / shards) * shards if batch else default_batch_size(devices)
    frames_by_shape = defaultdict(list)
    for index, medium in enumerate(media):
        for arrays in zip(*medium.arrays, strict=True):
            shapes = tuple(array.shape for array in arrays)
            frames_by_shape[medium.kind, shapes].append(_Frame(index, arrays))
    results: list[list[np.ndarray]] = [[] for _ in media]
    count = sum(len(frames) for frames in frames_by_shape.values())
    # One batch has no progress to show, and its caller may have a bar of its own.
    with progress("Encoding", count, "frame", hidden=quiet or count <= largest_batch) as bar:
        for (kind, _), waiting in frames_by_shape.items():
            method_name = method or f"encode_{kind}"
            full_batch = largest_batch
            if shards < largest_batch <= min(len(waiting), default_batch_size(devices)):
                frames_per_device = _frames_that_fit(module, method_name, waiting[0].arrays, devices)
                full_batch = min(largest_batch, shards * frames_per_device)
            while waiting:
                size = full_batch if len(waiting) >= full_batch else shards
                frames = waiting[:size]
                waiting = waiting[size:]
                outputs, _ = _apply(devices, FlatModule.of(module), None, _stacked(frames, size), None, method_name)
                for frame, output in zip(frames, outputs, strict=False):
                    length = media[frame.medium_index].placeholder_count or None
                    results[frame.medium_index].append(require_finite(output[:length], f"{kind} features"))
                bar.update(len(frames))
    return [np.stack(outputs) for outputs in results]


def _stacked(frames: list[_Frame], size: int) -> list[np.ndarray]:
    """Stacks each of the frames' arrays into a batch of this size, which copies of the last frame fill up."""
    padded = frames + [frames[-1]] * (size - len(frames))
    return [np.stack(arrays) for arrays in zip(*(frame.arrays for frame in padded), strict=True)]


def _frames_that_fit(module: nnx.Module, method: str, frame: Sequence[np.ndarray], devices: Devices) -> int:
    """Returns how many such frames one device has room for beside the weights."""
    memory = devices.memory
    if memory is None:
        return execution().frames
    flat = FlatModule.of(module)
    usable_bytes = int(_USABLE_SHARE * (memory - bytes_per_device(flat.arrays)))
    traced = _apply.jitted.trace(flat, None, [array[None] for array in frame], None, method)
    bytes_per_frame = max(working_bytes(traced.jaxpr.jaxpr), 1)
    return max(usable_bytes // bytes_per_frame, 1)


def require_finite(values: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise not_finite(what)
    return values


def not_finite(what: str) -> InputError:
    return InputError(f"The model gave NaN or infinite {what}. Its weights are probably damaged: fetch them again.")
