"""GPUs that XLA can compile for on a machine with no GPU and no driver."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

from jaxmodels.errors import InputError
from jaxmodels.parallel.chips import GPUS, Gpu
from jaxmodels.parallel.gpus import memory_share

_MOST_GPUS = 64

# XLA's `GpuTargetConfigProto`. The limits that are written out are the same on every card since Turing.
_TARGET = """
gpu_device_info {{
  threads_per_block_limit: 1024
  threads_per_warp: 32
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {gpu.shared_memory_per_block}
  shared_memory_per_core: {shared_memory_per_core}
  threads_per_core_limit: {gpu.threads_per_core}
  core_count: {gpu.cores}
  fpus_per_core: {gpu.fpus_per_core}
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  memory_bandwidth: {gpu.chip.bandwidth:.0f}
  l2_cache_size: {gpu.l2_cache}
  clock_rate_ghz: {gpu.gigahertz}
  device_memory_size: {gpu.chip.memory}
  cuda_compute_capability {{ major: {gpu.compute_capability[0]} minor: {gpu.compute_capability[1]} }}
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 12 patch: 0 }}
device_description_str: "{gpu.description}"
"""


@dataclass(frozen=True)
class GpuNode:
    generation: str
    chips: int

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Parses a name such as h100-8, or returns None if it names no GPU."""
        generation, _, count = text.lower().partition("-")
        if generation not in GPUS:
            return None
        if not re.fullmatch(r"[1-9]\d*", count) or int(count) > _MOST_GPUS:
            raise InputError(f"--topology is {text}. Give 1 to {_MOST_GPUS} GPUs, as in {generation}-8.")
        return cls(generation, int(count))

    @property
    def gpu(self) -> Gpu:
        return GPUS[self.generation]

    @property
    def memory(self) -> int:
        """What JAX takes of the card."""
        return int(self.gpu.chip.memory * memory_share())

    def devices(self, slices: int = 1) -> list[Any]:
        """Returns stand-in devices to compile for. Call this before JAX is imported, or it would take any GPU."""
        if slices > 1:
            raise InputError(f"--slices is for TPUs. Give all the GPUs in --topology, as in {self.generation}-16.")
        if not any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
            raise InputError(
                "`plan` needs XLA's GPU compiler. Install jaxmodels with its `cuda` extra; it needs no GPU or driver."
            )
        os.environ["JAX_PLATFORMS"] = "cpu"
        from jax.experimental import topologies

        # From Ampere on, the system keeps a kilobyte of each core's shared memory.
        reserved = 1024 if self.gpu.compute_capability >= (8, 0) else 0
        target = _TARGET.format(gpu=self.gpu, shared_memory_per_core=self.gpu.shared_memory_per_block + reserved)
        described = topologies.get_topology_desc(
            self.generation, platform="cuda", target_config=target, topology=f"1x1x{self.chips}"
        )
        return described.devices
