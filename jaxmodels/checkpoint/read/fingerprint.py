"""Short digests that tell one model's weights from another's. Runs store them, so they must never change."""

import hashlib
import zlib
from multiprocessing.pool import ThreadPool

from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.progress import elapsed_time

_READ_WHOLE_BYTES = 1 << 30
_MAX_TENSORS = 4096
_SAMPLE_VALUES = 256
_THREADS = 16


def fingerprints_of(tensors: dict[str, LazyTensor], stored_format: str) -> dict[str, str]:
    """Returns both digests, under the keys that a run's record has for them."""
    with elapsed_time("Fingerprinting the weights"):
        return {
            "model": quick_fingerprint(tensors, stored_format),
            "weights": weights_fingerprint(tensors, stored_format),
        }


def weights_fingerprint(tensors: dict[str, LazyTensor], stored_format: str) -> str:
    """Hashes every value of a small model, or the start, middle and end of each tensor of a large one.

    Training or merging an adapter moves all of a projection's values, and a fused tensor holds up to three.
    """
    reads_whole = sum(tensor.nbytes for tensor in tensors.values()) <= _READ_WHOLE_BYTES

    def digest_of(name: str) -> bytes:
        tensor = tensors[name]
        length = tensor.size if reads_whole else min(tensor.size, _SAMPLE_VALUES)
        starts = sorted({0, (tensor.size - length) // 2, tensor.size - length})
        return hashlib.sha256(b"".join(tensor.read_flat(start, start + length).tobytes() for start in starts)).digest()

    # Only an export with a tensor for each expert has more. Picking by hash leaves out no one kind of tensor.
    names = sorted(sorted(tensors), key=lambda name: zlib.crc32(name.encode()))[:_MAX_TENSORS]
    # Streamed safetensors wait on the network. Other formats decode large chunks, which threads would multiply.
    with ThreadPool(_THREADS if stored_format == "safetensors" else 1) as pool:
        digests = pool.map(digest_of, () if stored_format == "blank" else names)
    return hashlib.sha256(_shapes(tensors) + b"".join(digests)).hexdigest()[:16]


def quick_fingerprint(tensors: dict[str, LazyTensor], stored_format: str) -> str:
    """Hashes the first values of a few tensors. A run whose record lacks `weights` has only this fingerprint."""
    names = sorted(tensors)
    digest = hashlib.sha256(_shapes(tensors))
    if stored_format != "blank":
        stride = max(len(names) // 16, 1)
        for name in names[::stride]:
            tensor = tensors[name]
            digest.update(tensor.read_flat(0, min(tensor.size, _SAMPLE_VALUES)).tobytes())
    return digest.hexdigest()[:16]


def _shapes(tensors: dict[str, LazyTensor]) -> bytes:
    return repr([(name, tensors[name].shape) for name in sorted(tensors)]).encode()
