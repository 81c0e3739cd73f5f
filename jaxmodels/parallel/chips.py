"""The accelerators' published figures. This imports no JAX, since `plan` needs them before it sets JAX up."""

from typing import NamedTuple

_GIB = 1 << 30


class Chip(NamedTuple):
    kinds: tuple[str, ...]
    """Parts of JAX's `device_kind` for it."""
    memory: int
    peak_flops: float
    """Of dense 16-bit matmuls, in a second."""
    bandwidth: float
    """Of its memory, in bytes a second."""


CHIPS = {
    "v4": Chip(("TPU v4",), int(30.74 * _GIB), 275e12, 1.2e12),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), int(15.75 * _GIB), 197e12, 0.82e12),
    "v5p": Chip(("TPU v5", "TPU v5p"), int(95.72 * _GIB), 459e12, 2.77e12),
    "v6e": Chip(("TPU v6",), int(31.25 * _GIB), 918e12, 1.64e12),
    "h200": Chip(("H200",), int(139.8 * _GIB), 989e12, 4.8e12),
    "h100-pcie": Chip(("H100 PCIe",), int(79.1 * _GIB), 756e12, 2.0e12),
    "h100-nvl": Chip(("H100 NVL",), int(93.1 * _GIB), 835e12, 3.9e12),
    "h100": Chip(("H100",), int(79.1 * _GIB), 989e12, 3.35e12),
    "a100": Chip(("A100",), int(79.1 * _GIB), 312e12, 2.04e12),
    "l4": Chip(("L4",), int(22.0 * _GIB), 121e12, 0.30e12),
    "t4": Chip(("T4",), int(14.5 * _GIB), 65e12, 0.32e12),
}


class Gpu(NamedTuple):
    """What XLA's compiler and the estimate of a step's time need to know besides."""

    chip: Chip
    description: str
    compute_capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    gigahertz: float
    threads_per_core: int
    shared_memory_per_block: int
    l2_cache: int
    link_bandwidth: float
    """The bytes that it can send to other GPUs in a second, over NVLink or PCIe."""
    host_bandwidth: float
    """The bytes that its PCIe link carries each way in a second."""

    @property
    def float32_flops(self) -> float:
        return 2e9 * self.cores * self.fpus_per_core * self.gigahertz


GPUS = {
    "h100": Gpu(CHIPS["h100"], "NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 1.98, 2048, 227 << 10, 50 << 20, 450e9, 64e9),
    "a100": Gpu(CHIPS["a100"], "NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 1.41, 2048, 163 << 10, 40 << 20, 300e9, 32e9),
    "l4": Gpu(CHIPS["l4"], "NVIDIA L4", (8, 9), 58, 128, 2.04, 1536, 99 << 10, 48 << 20, 32e9, 32e9),
    "t4": Gpu(CHIPS["t4"], "Tesla T4", (7, 5), 40, 64, 1.59, 1024, 64 << 10, 4 << 20, 16e9, 16e9),
}


def chip_of(device_kind: str) -> Chip | None:
    """Returns the first chip whose name the kind holds as whole words, so that an L40 is not taken for an L4."""
    padded_kind = f" {device_kind.replace('-', ' ')} "
    for chip in CHIPS.values():
        if any(f" {kind} " in padded_kind for kind in chip.kinds):
            return chip
    return None
