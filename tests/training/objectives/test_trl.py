"""Each objective against TRL's trainer, on the weights and the batch that `record_trl.py` recorded."""

import json
import shutil

import jax
import numpy as np
import pytest

from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.variables import ArraySource
from jaxmodels.checkpoint.write.save import stored_tensors
from jaxmodels.data.batches.preferences import paired
from jaxmodels.data.batches.token_batch import empty_batch
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.rollouts.generator import ScoredReplies, group_advantages
from jaxmodels.training.step.prepare import prepare_step
from tests.support import FIXTURES, edit_tensors, error, recorded
from tests.training.rig import batch_source, loss_and_gradients, objective

CASES = {
    **{kind: {"objective": "dpo", "loss_type": kind, "beta": 0.3, "batch_size": 3} for kind in ("sigmoid", "ipo")},
    "grpo": {"objective": "grpo", "beta": 0.2, "temperature": 0.7, "batch_size": 12},
    **{
        f"distill{beta}": {
            "objective": "distill",
            "teacher": FIXTURES / "llama",
            "beta": beta,
            "temperature": 1.5,
            "batch_size": 12,
        }
        for beta in (0.0, 0.4, 1.0)
    },
}


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    def move(tensors):
        for name, each in tensors.items():
            tensors[name] = each.astype(np.float32) * (1 + 0.1 * np.cos(np.arange(each.size))).astype(
                np.float32
            ).reshape(each.shape)

    edit_tensors(folder := shutil.copytree(FIXTURES / "llama", tmp_path_factory.mktemp("trl") / "moved"), move)
    return open_checkpoint(folder)


def of_case(case):
    return {key.partition("/")[2]: each for key, each in recorded("trl").items() if key.startswith(f"{case}/")}


def sequences(want):
    batch = empty_batch(len(want["ids"]), 128, {})
    for row, (ids, real, scored) in enumerate(zip(want["ids"], want["real"] > 0, want["scored"], strict=True)):
        place = row, slice(real.sum() - 1)
        batch.tokens[place], batch.positions[place] = ids[real][:-1], np.arange(real.sum() - 1)
        batch.targets[place] = np.where(scored, ids, -1)[real][1:]
    return batch


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_gradients_are_trls(moved, case):
    want, settings = of_case(case), CASES[case]
    batch = sequences(want)
    if settings["objective"] == "dpo":
        batch = paired(jax.tree.map(lambda x: x[:3], batch), jax.tree.map(lambda x: x[3:], batch))
    if case == "grpo":
        advantages = group_advantages(want["rewards"].reshape(-1, 4))[0].ravel()
        assert error(advantages, want["advantages"]) < 1e-5
        batch = ScoredReplies(batch, advantages.astype(np.float32))
    compiled = prepare_step(objective("llama", **settings), Devices.choose("data=1", False, 1))
    compiled.model.sources.update(moved.variables(moved.parts))
    loss, gradients = loss_and_gradients(compiled, batch)
    assert loss.total == pytest.approx(want["loss"], rel=1e-4)
    for name in want.keys() & {"margin", "accuracy", "kl"}:
        assert loss.metrics[name] == pytest.approx(want[name], rel=1e-4)
    assert np.linalg.norm(np.concatenate([*map(np.ravel, gradients.values())])) == pytest.approx(want["norm"], rel=1e-4)
    links = [link for link in moved.table if link.name in want]
    stored = stored_tensors(links, {name: ArraySource(each) for name, each in gradients.items()}, None, lambda _: None)
    errors = [error(each.read(), want[name]) for name, each in stored.items()]
    assert len(errors) == 4
    assert max(errors) < 1e-4


def test_preferences_get_trls_tokens_and_targets_up_to_the_end_token():
    want, rows = of_case("sigmoid"), json.loads(str(recorded("trl")["preferences"]))
    data = batch_source(dpo := objective("llama", objective="dpo"), rows).dataset
    examples = [data.example(row)[side] for side in (0, 1) for row in range(len(rows))]
    for example, ids, real, scored in zip(examples, want["ids"], want["real"] > 0, want["scored"] > 0, strict=True):
        assert example.prompt.token_ids == tuple(ids[real])
        assert not (example.scored & ~scored[real]).any()
        # TRL also scores the line break that the template writes after the end token.
        assert dpo.checkpoint.tokenizer.spell(ids[real][scored[real] & ~example.scored]) == "\n"
