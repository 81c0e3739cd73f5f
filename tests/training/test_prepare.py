"""`plan` reads no values, and must still set up the step that `finetune` runs."""

import pytest

from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.variables import named
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.step.prepare import placeholder_ranges, prepare_step
from tests.training.rig import Rig


def description(compiled):
    arrays = compiled.abstract_state.weights | compiled.abstract_frozen
    modes = {path: each.range_mode for path, each in named(compiled.model.module, Einsum).items()}
    return {name: (each.shape, each.dtype, each.sharding) for name, each in arrays.items()}, modes


@pytest.mark.parametrize(
    ("family", "settings"), [("gemma4", {"quant": "int8", "lora_rank": 2}), ("qwen3_5", {"quant": "fake"})], ids=str
)
def test_placeholder_ranges_give_the_variables_and_modes_of_a_real_run(family, settings):
    rig, devices = Rig(family, **settings), Devices.choose("fsdp=2", False, 8)
    ranges = placeholder_ranges(rig.objective.checkpoint, rig.objective.config)
    arrays, modes = description(prepare_step(rig.objective, devices, overrides=ranges))
    assert (arrays, modes) == description(rig.compiled(devices))
    assert settings["quant"] in modes.values()
