"""TPU slices that the compiler can describe on a machine with no TPU."""

import os
import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

from jaxmodels.errors import InputError


class Chip(NamedTuple):
    accelerator: str
    memory: int


_GIB = 1 << 30
_CHIPS = {"v5e": Chip("v5litepod", int(15.75 * _GIB)), "v6e": Chip("v6e", int(31.25 * _GIB))}
_GRIDS = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}


@dataclass(frozen=True)
class Topology:
    generation: str
    chips: int

    @classmethod
    def parse(cls, text: str) -> "Topology":
        match = re.fullmatch(rf"({'|'.join(_CHIPS)})-(\d+)", text)
        if not match or int(match[2]) not in _GRIDS:
            sizes = ", ".join(map(str, _GRIDS))
            raise InputError(f"--topology is {text}. Give {' or '.join(_CHIPS)} with {sizes} chips, as in v5e-8.")
        return cls(match[1], int(match[2]))

    @property
    def memory(self) -> int:
        return _CHIPS[self.generation].memory

    def devices(self) -> list[Any]:
        """Stand-ins to compile for. Call this before JAX is imported."""
        if find_spec("libtpu") is None:
            raise InputError("`plan` needs the TPU compiler. Install jaxmodels with its `tpu` extra; it needs no TPU.")
        # Without these, libtpu and JAX go looking for a cloud metadata server.
        os.environ.update(
            JAX_PLATFORMS="cpu",
            TPU_SKIP_MDS_QUERY="1",
            TPU_ACCELERATOR_TYPE=f"{_CHIPS[self.generation].accelerator}-8",
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_WORKER_ID="0",
            TPU_LOG_DIR="disabled",
            ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        )
        if "jax" in sys.modules:
            raise InputError("`plan` must set up JAX itself. Run it as a command, in a process of its own.")
        from jax.experimental import topologies

        # The smallest slice that the compiler describes is one host's four chips.
        name = f"{self.generation}:{_GRIDS[max(self.chips, 4)]}"
        return topologies.get_topology_desc(name, platform="tpu").devices[: self.chips]
