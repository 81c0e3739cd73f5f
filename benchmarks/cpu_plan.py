"""Compiles a LoRA step with full remat as `plan` does, but for simulated CPUs. It is a rough guide with no libtpu.

python -m benchmarks.cpu_plan MODEL SLICE [QUANT]
"""

import dataclasses
import json
import sys

import jax

from jaxmodels.checkpoint.read.opening import open_without_weights
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.planning.plan import plan_run
from jaxmodels.training.planning.topology import Topology


def main(model: str, slice_name: str, quant: str = "clamp") -> None:
    topology = Topology.parse(slice_name)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", topology.chips)
    checkpoint = open_without_weights(model, None, None, None, blank=False)
    media = {"image": 1, "audio": 1}
    config = TrainingConfig.of(
        lora_rank=16, steps=1000, sequence_length=2048, mesh="fsdp=-1", remat="full", quant=quant
    )
    plan = plan_run(checkpoint, config, topology, jax.devices(), media)
    print(json.dumps(dataclasses.asdict(plan)))


if __name__ == "__main__":
    main(*sys.argv[1:])
