"""Model FLOPs, against arithmetic that is written out here."""

import numpy as np
import pytest

from jaxmodels.parallel.chips import CHIPS, chip_of
from jaxmodels.parallel.sharding import Devices
from tests.training.rig import released_step

ONE = Devices.choose("data=1", False, 1)


def flops(step, scored=1.0, **media):
    return step.count_flops(step.objective.largest_row(media, scored)[0])


def test_smollm2_needs_six_flops_for_each_weight_that_a_token_meets():
    step = released_step("smollm2", ONE, batch_size=1, sequence_length=512)
    keys_values, layer, head = 2 * 576 * 192, 3_538_944, 49_152 * 576
    all_pairs, last_pairs = sum(range(1, 513)), sum(range(385, 513))
    weights = 512 * (29 * layer + keys_values) + 128 * (layer - keys_values + head)
    assert flops(step, 0.25) == 6 * weights + 12 * 576 * (29 * all_pairs + last_pairs)


def test_gemma_4s_skipped_layers_and_padding_do_not_count_and_a_frozen_tower_counts_once():
    step = released_step("gemma4", ONE, batch_size=1, lora_rank=16)
    # LoRA needs 4 FLOPs for each of 2.28 billion weights, and the adapters and attention under a tenth more.
    assert 1 < flops(step) / (4 * 2.28e9 * 2048) < 1.1
    assert flops(step) / flops(step, 0.25) == pytest.approx(2.3, abs=0.05)
    row, _ = step.objective.largest_row({"image": 1}, 1.0)
    # The tower has 16 layers of 9.4 million weights, and 2,520 patches that all see each other.
    tower = 16 * 2520 * (2 * 9_437_184 + 4 * 2520 * 768)
    assert step.count_flops(row) - flops(step) == pytest.approx(tower, rel=0.01)
    unused = {"image": np.full_like(row.soft_token_indices["image"], -1)}
    padding = row._replace(
        positions=-np.ones_like(row.positions), targets=-np.ones_like(row.targets), soft_token_indices=unused
    )
    assert step.count_flops(padding) == 0


def test_a_picture_model_counts_no_recomputation():
    step = released_step("sapiens2", ONE, batch_size=1, train="all")
    backbone = 3081 * (6 * 0.394e9 + 24 * 12 * 3081 * 1024)
    assert 1 < flops(step) / backbone < 1.1


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *[("TPU v5 lite", "v5e"), ("TPU v5", "v5p"), ("TPU v5p", "v5p"), ("TPU v6 lite", "v6e")],
        *[("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA H100 PCIe", "h100-pcie"), ("NVIDIA A100-SXM4-40GB", "a100")],
        *[("NVIDIA L4", "l4"), ("Tesla T4", "t4"), ("NVIDIA L40S", None), ("cpu", None)],
    ],
)
def test_a_chip_is_known_by_its_device_kind(kind, name):
    assert chip_of(kind) is CHIPS.get(name)
