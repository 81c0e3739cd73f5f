"""TPU slices that the compiler can describe on a machine with no TPU."""

import itertools
import math
import os
import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

from jaxmodels.errors import InputError
from jaxmodels.parallel.chips import CHIPS, GPUS


class _TpuGeneration(NamedTuple):
    accelerator: str
    """The generation's name in Google Cloud."""
    cores: int
    """Google counts a slice in cores. Chips of two are wired in three dimensions, and run as one device."""
    largest_slice: int


_GENERATIONS = {
    "v4": _TpuGeneration("v4", 2, 2048),
    "v5e": _TpuGeneration("v5litepod", 1, 256),
    "v5p": _TpuGeneration("v5p", 2, 8960),
    "v6e": _TpuGeneration("v6e", 1, 256),
}
_CHIPS_PER_HOST = 4
# The smallest slice that the compiler describes is one host's four chips.
_FLAT_GRIDS = {1: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_SMALL_SOLID_GRIDS = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4"}
_CUBE_SIDE = 4


@dataclass(frozen=True)
class Topology:
    generation: str
    chips: int
    """The number of chips in one slice."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses a name as Google gives it, such as v5e-8, v5litepod-8, or v4-32 for 16 chips."""
        if match := re.fullmatch(rf"({'|'.join(_GENERATIONS)})-([1-9]\d*)", text.replace("v5litepod", "v5e")):
            chip = _GENERATIONS[match[1]]
            chips, spare_cores = divmod(int(match[2]), chip.cores)
            topology = cls(match[1], chips)
            if not spare_cores and chips <= chip.largest_slice and topology.grid:
                return topology
        raise InputError(
            f"--topology is {text}. Give v5e or v6e with {', '.join(map(str, _FLAT_GRIDS))} chips, as in v5e-8; or v4 "
            f"or v5p with 8, 16, 32, 64 or a multiple of 128 cores, as in v4-32; or GPUs ({', '.join(GPUS)}), as in "
            "h100-8."
        )

    @property
    def memory(self) -> int:
        return CHIPS[self.generation].memory

    @property
    def hosts(self) -> int:
        if _GENERATIONS[self.generation].cores == 1 and self.chips <= 8:  # These are sold as one larger host.
            return 1
        return self.chips // _CHIPS_PER_HOST

    @property
    def grid(self) -> str | None:
        """How the chips are wired, if there is such a slice. A large one is the most compact box of whole cubes."""
        if _GENERATIONS[self.generation].cores == 1:
            return _FLAT_GRIDS.get(self.chips)
        cubes, spare = divmod(self.chips, _CUBE_SIDE**3)
        if spare:
            return _SMALL_SOLID_GRIDS.get(self.chips)
        factors = [factor for factor in range(1, cubes + 1) if cubes % factor == 0]
        boxes = (box for box in itertools.combinations_with_replacement(factors, 3) if math.prod(box) == cubes)
        return "x".join(str(_CUBE_SIDE * side) for side in min(boxes, key=sum))

    def devices(self, slices: int = 1) -> list[Any]:
        """Returns stand-in devices to compile for. Call this before JAX is imported."""
        if find_spec("libtpu") is None:
            raise InputError("`plan` needs the TPU compiler. Install jaxmodels with its `tpu` extra; it needs no TPU.")
        if slices > 1 and self.chips < _CHIPS_PER_HOST:
            raise InputError(f"--slices needs slices of {_CHIPS_PER_HOST} chips or more. Give a larger --topology.")
        # Without these, libtpu and JAX go looking for a cloud metadata server.
        os.environ.update(
            JAX_PLATFORMS="cpu",
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE=f"{_GENERATIONS[self.generation].accelerator}-8",
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_WORKER_ID="0",
            TPU_LOG_DIR="disabled",
            ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        )
        if "jax" in sys.modules:
            raise InputError("`plan` must set up JAX itself. Run it as a command, in a process of its own.")
        return self.described_devices(slices)

    def described_devices(self, slices: int) -> list[Any]:
        """Asks the compiler for the devices, in a process that `devices` has set up."""
        from jax.experimental import topologies

        options: dict[str, Any] = {}
        if _GENERATIONS[self.generation].cores == 2:
            options["chip_config_name"] = "megacore"
        if slices > 1:
            options["num_slices"] = slices
        described = topologies.get_topology_desc(f"{self.generation}:{self.grid}", platform="tpu", **options)
        return described.devices[: self.chips * slices]
