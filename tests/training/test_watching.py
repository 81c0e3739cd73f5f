"""Callbacks, early stopping, and what is generated at each validation."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.training.step.compiled_step import CompiledStep
from tests.support import FIXTURES, weights
from tests.training.rig import TEXT_ROWS, logged, stop_at

USUAL = {"data": TEXT_ROWS, "dtype": "float32", "mesh": "data=1", "batch_size": 2, "sequence_length": 64}


@pytest.fixture
def finetune(tmp_path):
    usual = USUAL | {"steps": 8, "lora_rank": 2}
    return lambda out="run", **more: jaxmodels.finetune(FIXTURES / "llama", out=tmp_path / out, **usual | more)


def test_a_callback_sees_each_step_with_its_own_weights_and_can_stop_the_run(finetune, tmp_path):
    seen = {}

    def watch(step):
        step.metrics["own"] = jnp.float32(step.number)
        seen[step.number] = step.metrics["loss"], weights(step.model)
        if step.number == 5:
            seen["reply"] = step.model.generate("Hi", max_new_tokens=4, temperature=0)
            step.stop()

    run = finetune(callbacks=[watch], save_every=3)
    assert (run.step, run.finished, run.stopped_early) == (5, True, True)
    assert [seen[number][0] for number in range(1, 6)] == run.losses == finetune("plain").losses[:5]
    assert [line["own"] for line in logged(tmp_path / "run")] == [1, 2, 3, 4, 5]
    np.testing.assert_equal(seen[3][1], weights(jaxmodels.load(tmp_path / "run/checkpoints/3", dtype="float32")))
    saved = jaxmodels.load(run.out, dtype="float32").generate("Hi", max_new_tokens=4, temperature=0)
    np.testing.assert_allclose(seen["reply"].logprobs, saved.logprobs, rtol=1e-5)
    assert finetune(save_every=3) == run
    assert finetune(resume=run.out).step == 8


def test_a_callback_that_raises_loses_no_step(finetune):
    def fail(step):
        return 1 / (step.number - 3)

    with pytest.raises(ZeroDivisionError):
        finetune(callbacks=fail)
    assert finetune().losses == finetune("plain").losses[3:]


def test_early_stopping_counts_validations_across_a_resume(finetune, monkeypatch):
    losses = iter([9, 5, 6, 1, 2, 3, 4, 5, 6, 7, 8])
    monkeypatch.setattr(CompiledStep, "validate", lambda *_: {"loss": next(losses), "targets": 1.0})
    settings = {"steps": 14, "validation_data": TEXT_ROWS[:1], "validate_every": 2, "stop_early": 2}
    with monkeypatch.context() as patch:
        stop_at(patch, 9)
        assert not finetune(**settings).finished
    run = finetune(**settings)
    assert (run.step, run.best_step, run.finished, run.stopped_early) == (10, 6, True, True)
    assert finetune(**settings | {"resume": run.out, "steps": 20, "stop_early": 0}).step == 20
    assert sorted(int(step.name) for step in Path(run.out, "checkpoints").iterdir()) == [6, 10, 20]


def test_early_stopping_that_could_never_act_gets_a_notice(finetune, capsys):
    finetune(validation_data=TEXT_ROWS[:1], validate_every=4, stop_early=1)
    assert "--stop-early 1 cannot act in 8 steps" in capsys.readouterr().err


def test_a_metric_gets_the_step_and_replies_of_the_length_asked_for(finetune):
    def tokens(completion_ids, trainer_state):
        return [len(ids) + 10 * trainer_state.global_step + 100 * trainer_state.max_steps for ids in completion_ids]

    run = finetune(validation_data=TEXT_ROWS[:1], validation_metric=tokens, max_new_tokens=3)
    assert run.validation_metrics == {0: {"tokens": 803}, 8: {"tokens": 883}}


def test_sample_replies_are_those_of_the_steps_checkpoint(finetune, tmp_path, capsys):
    run = finetune(validation_data=TEXT_ROWS[:3], validate_every=4, sample_replies=2)
    lines = logged(tmp_path / "run")
    assert [line["step"] for line in lines if "validation_samples" in line] == [4, 8]
    model = jaxmodels.load(run.out, dtype="float32")
    for row, sample in zip(TEXT_ROWS[:2], lines[-1]["validation_samples"], strict=True):
        reply = model.generate(row["messages"][:1], temperature=0, max_new_tokens=256)
        assert (sample["reply"], sample["answers"]) == (reply.text, [row["messages"][1]["content"]])
    assert "Step 8 replies to the data, row 2" in capsys.readouterr().err


def test_a_tasks_metric_on_the_held_out_share_is_what_eval_gives_for_the_steps_checkpoint(finetune, tmp_path):
    prompts = []

    def length(completions, **columns):
        prompts[:] = columns["prompts"]
        return [len(messages[0]["content"]) for messages in completions]

    run = finetune(validation_split=0.25, validate_every=4, validation_task="exact-match", validation_metric=length)
    held_out = [row for row in TEXT_ROWS if row["messages"][:1] in prompts]
    assert (len(held_out), list(run.validation_metrics)) == (3, [0, 4, 8])
    model = jaxmodels.load(run.out, dtype="float32")
    want = jaxmodels.evaluate(model, "exact-match", data=held_out, metric=length)["metrics"]
    assert run.validation_metrics[8] == {name: metric["value"] for name, metric in want.items()}
    assert logged(tmp_path / "run")[0]["initial_validation_length"] == run.validation_metrics[0]["length"] > 0


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"stop_early": 2}, "--stop-early needs rows to score"),
        ({"sample_replies": 2}, "--sample-replies needs rows to score"),
        ({"validation_split": 0.25, "validation_task": "bleu"}, "--validation-task is 'bleu'"),
        ({"validation_data": [{"prompt": "Hi", "answer": "No JSON"}], "validation_task": "json"}, "JSON"),
        ({"report_to": "comet"}, "--report-to is 'comet'. Give wandb or mlflow"),
        ({"callbacks": ["print"]}, "Give functions of a step"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(finetune, tmp_path, settings, phrase):
    with pytest.raises(InputError, match=phrase):
        finetune(**settings)
    assert not (tmp_path / "run").exists()
