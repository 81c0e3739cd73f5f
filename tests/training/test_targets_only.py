"""The last layers and the head run only on the targets, and that changes no loss and no gradient."""

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.data.batches.target_room import target_rooms
from jaxmodels.data.index import Index
from jaxmodels.layers.execution import executing
from jaxmodels.parallel.sharding import Devices
from tests.support import folder_of, tiny
from tests.training.rig import TEXT_ROWS, Rig, assert_same_gradients, batch_source, in_small_chunks, objective

ONE = Devices.choose("data=1", False, 1)
OBJECTIVES = {
    "dpo": {"objective": "dpo"},
    "grpo": {"objective": "grpo", "reward": "exact-match", "max_new_tokens": 4, "num_generations": 2},
    "distill": {"objective": "distill", "teacher": folder_of("llama")},
}


def with_room(batch, room):
    if hasattr(batch, "sequences"):
        return batch._replace(sequences=with_room(batch.sequences, room))
    return batch.with_target_places(room)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4", {"lora_rank": 2, "lora_dropout": 0.3}),
        ("llama", {}),
        *(("llama", {"lora_rank": 2, **settings}) for settings in OBJECTIVES.values()),
        pytest.param("gemma3n", {"lora_rank": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", {"lora_rank": 2}, marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("objective", "sft"),
)
def test_the_gradients_are_those_of_a_pass_over_every_token(monkeypatch, family, settings):
    rig = Rig(family, TEXT_ROWS, train="decoder", batch_size=2, sequence_length=160, **settings)
    batch = jax.tree.map(np.copy, rig.batch)
    sequences = getattr(batch, "sequences", batch)
    sequences.targets[1] = -1
    assert sequences.target_places.shape[-1] <= 80
    want = rig.gradients(ONE, batch=with_room(batch, 160))
    in_small_chunks(monkeypatch)
    assert_same_gradients(rig.gradients(ONE, batch=batch), want, 1e-4)


def test_token_logprobs_follows_changed_targets_in_one_program():
    model, traces = tiny("gemma4"), []
    batch = model.batch(TEXT_ROWS[:2], length=64).with_target_places(16)

    @jax.jit
    def logprobs(module, batch):
        traces.append(batch)
        with executing(loss_tokens=32):
            return jaxmodels.token_logprobs(module, batch)

    everywhere = jax.jit(lambda module: jax.nn.log_softmax(module(batch.tokens, batch.positions)))(model.module)
    for scored in (batch.mask, batch.positions >= 0, np.zeros_like(batch.mask)):
        targets = np.where(scored, np.roll(batch.tokens, -1, axis=1), -1)
        want = np.where(scored, np.take_along_axis(everywhere, targets[..., None], axis=-1)[..., 0], 0)
        np.testing.assert_allclose(logprobs(model.module, batch._replace(targets=targets)), want, atol=1e-4)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("counts", "batch_size", "rooms"),
    [
        ([480, 500, 510], 8, [512]),
        ([2048] * 9 + [30], 8, [2048]),
        ([*range(100, 500), 2000], 8, [512, 2048]),
        ([100] * 6 + [2000] * 4, 1, [112, 2048]),
        ([100] * 6 + [2000] * 4, 32, [2048]),
        ([0], 8, [16]),
    ],
)
def test_a_second_size_is_compiled_only_where_it_pays(counts, batch_size, rooms):
    assert target_rooms(np.array(counts), 2048, batch_size) == rooms


def test_every_host_finds_the_same_room_for_a_batch():
    rows = [*TEXT_ROWS * 4, {"text": "one two " * 200}]
    source = batch_source(objective("llama", sequence_length=128, pack=False), rows)
    rooms = set()
    for first in range(0, source.per_epoch, 2):
        whole, *parts = (source.batch([first, first + 1], local) for local in (None, [0], [1]))
        assert np.take_along_axis(whole.mask, whole.target_places, axis=1).sum() == whole.mask.sum()
        assert {part.target_places.shape[1] for part in parts} == {whole.target_places.shape[1]}
        rooms.add(whole.target_places.shape[1])
    assert len(rooms) == 2


def test_an_index_keeps_its_counts_of_targets():
    dataset = batch_source(objective("llama"), TEXT_ROWS).dataset
    counts = [dataset.example(row).scored.sum() for row in range(len(dataset))]
    assert Index.from_bytes(dataset.index.to_bytes()).most_targets.tolist() == counts
