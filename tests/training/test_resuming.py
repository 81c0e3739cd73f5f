"""`--resume` goes on from the folder alone, and may make the run longer or change its rate."""

import collections
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.training.step.compiled_step import CompiledStep
from tests.compatibility import user_program
from tests.support import FIXTURES, assert_same_weights, edit_json, write_rows
from tests.training.rig import TEXT_ROWS, logged, stop_at

LLAMA = FIXTURES / "llama"
USUAL = {"dtype": "float32", "mesh": "data=1", "batch_size": 2, "sequence_length": 64, "lora_rank": 2}


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    """Its paths are relative, and so hold only in this folder."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", TEXT_ROWS)
    usual = USUAL | {"data": "rows.jsonl", "schedule": "constant"}
    return lambda out="run", model=LLAMA, **more: jaxmodels.finetune(model, out=out, **usual | more)


def steps_kept(folder):
    return sorted(int(step.name) for step in Path(folder, "checkpoints").iterdir())


def test_4_steps_extended_to_8_from_the_folder_alone_are_an_unbroken_run(finetune, run, tmp_path, monkeypatch):
    unbroken = finetune("unbroken", steps=8)
    first = finetune(steps=4, save_every=1, keep=1)
    monkeypatch.chdir(tmp_path / "unbroken")
    second = run("finetune", "--resume", tmp_path / "run", "--steps", 8, "--json").json
    assert (first.losses + second["losses"], second["step"], second["finished"]) == (unbroken.losses, 8, True)
    assert_same_weights(jaxmodels.load(tmp_path / "run"), jaxmodels.load(tmp_path / "unbroken"))
    assert steps_kept(tmp_path / "run") == [4, 8]
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert (record["versions"]["jax"], record["settings"]["steps"]) == (jax.__version__, 8)
    assert run("finetune", "--resume", tmp_path / "run", "--json").json["losses"] == []
    assert jaxmodels.finetune(resume=tmp_path / "run").losses == unbroken.losses


def test_an_interrupted_run_keeps_its_validation_and_its_intervals(finetune, monkeypatch):
    settings = {"steps": 8, "validation_split": 0.25, "validate_every": 3}
    unbroken = finetune("unbroken", **settings)
    with monkeypatch.context() as patch:
        stop_at(patch, 4)
        finetune(**settings)
    assert list(jaxmodels.finetune(resume="run").validation_losses) == [6, 8]
    history = jaxmodels.finetune(resume="run")
    assert (history.losses, history.validation_losses) == (unbroken.losses, unbroken.validation_losses)


def test_a_decayed_schedule_goes_on_as_that_of_the_longer_run_and_says_so(finetune, tmp_path, capsys):
    finetune("unbroken", steps=8, schedule="cosine", learning_rate=1e-3)
    finetune(steps=4, schedule="cosine")
    jaxmodels.finetune(resume="run", steps=8, learning_rate=1e-3)
    want, got = ([line["learning_rate"] for line in logged(tmp_path / name)] for name in ("unbroken", "run"))
    assert got[4:] == want[4:]
    assert f"was {got[3]:.3g} at step 4, and goes on at {got[4]:.3g}" in capsys.readouterr().err


def test_more_epochs_skip_no_row_although_the_last_batch_was_padded(finetune, monkeypatch):
    seen, run = collections.Counter(), CompiledStep.run

    def counting(self, state, frozen, batch, *rest):
        seen.update(row.tobytes() for row in batch.tokens if row.any())
        return run(self, state, frozen, batch, *rest)

    monkeypatch.setattr(CompiledStep, "run", counting)
    write_rows(Path("rows.jsonl"), TEXT_ROWS[:7])
    assert finetune(epochs=1, pack=False).step == 4
    for epochs in (2, 2, 3):
        assert jaxmodels.finetune(resume="run", epochs=epochs).step == 4 * epochs
        assert list(seen.values()) == [epochs] * 7


@pytest.mark.parametrize("settings", [{"stream": True}, {"data": ["rows.jsonl"] * 2, "mix": "3,1"}], ids=str)
def test_a_stream_or_a_mixture_is_extended_at_the_same_row(finetune, settings):
    settings = settings | {"validation_data": {"all": "rows.jsonl"}}
    unbroken = finetune("unbroken", steps=8, **settings)
    first = finetune(steps=4, **settings)
    assert first.losses + jaxmodels.finetune(resume="run", steps=8).losses == unbroken.losses


def test_a_run_with_new_tokens_resumes_from_its_folder(finetune):
    finetune(steps=4, add_tokens="<date>")
    assert jaxmodels.finetune(resume="run", steps=5).step == 5
    assert len(jaxmodels.load("run").tokenizer.encode("<date>", start=False)) == 1


def test_a_run_that_stands_on_another_outlives_that_ones_extension(finetune):
    finetune(steps=4, lora_targets="q_proj", save_every=1, keep=1)
    finetune("second", "run", steps=4, lora_targets="o_proj")
    before = jaxmodels.load("second")
    jaxmodels.finetune(resume="run", steps=8)
    assert_same_weights(jaxmodels.load("second"), before)
    # The releases' records name no step.
    edit_json(Path("second/run.json"), lambda record: record.update(base=str(Path("run").absolute())))
    assert_same_weights(jaxmodels.load("second"), before)


def test_the_best_step_has_a_name(finetune, run, monkeypatch):
    losses = iter([9, 5, 1, 4, 3])
    monkeypatch.setattr(CompiledStep, "validate", lambda *_: {"loss": next(losses), "targets": 1.0})
    finetune(steps=8, validation_data=TEXT_ROWS[:1], validate_every=2)
    for best in ("run/checkpoints/best", Path("run/checkpoints/best").absolute().as_uri()):
        assert_same_weights(jaxmodels.load(best), jaxmodels.load("run/checkpoints/4"))
    assert run("export", "--ckpt", "run/checkpoints/best", "--to", "peft", "--out", "a", "--json").json["step"] == 4
    finetune("unscored", steps=4)
    run("inspect", "--ckpt", "unscored/checkpoints/best").assert_refused("no best step")


def test_new_validation_data_keeps_the_step_that_was_best_on_the_old(finetune, monkeypatch):
    losses = iter([9, 1, 5, 4, 3, 2, 1])
    monkeypatch.setattr(CompiledStep, "validate", lambda *_: {"loss": next(losses), "targets": 1.0})
    finetune(steps=4, validation_data=TEXT_ROWS[:1], validate_every=2, keep=1)
    assert jaxmodels.finetune(resume="run", steps=8, validation_data=TEXT_ROWS[1:2]).best_step == 8
    jaxmodels.finetune(resume="run", steps=12, validation_data=TEXT_ROWS[1:2])
    assert steps_kept("run") == [2, 4, 8, 12]


def test_resume_overrides_the_out_of_a_settings_file(finetune, run):
    finetune(steps=4)
    Path("settings.yaml").write_text("out: elsewhere\nsteps: 4")
    assert run("finetune", "--settings", "settings.yaml", "--resume", "run", "--json").json["out"] == "run"


def test_what_cannot_be_resumed_is_refused_and_changes_nothing(finetune, run):
    finetune(steps=4)
    record = Path("run/run.json").read_text()
    for flags, phrase in [
        (("--resume", "run", "--steps", 3), "more --steps"),
        (("--resume", "run", "--steps", 8, "--lora-rank", 4), "lora_rank was 2 and is now 4"),
        (("--resume", "run", "--out", "other"), "leave out --out"),
        (("--resume", LLAMA), "no run's folder"),
        (("--ckpt", LLAMA, "--steps", 8), "needs --data and --out"),
    ]:
        run("finetune", *flags).assert_refused(phrase)
    with pytest.raises(InputError, match=r"steps was 4 and is now 8\. To go on with these, add --resume run"):
        finetune(steps=8)
    assert Path("run/run.json").read_text() == record


def test_what_only_a_program_had_must_be_given_again(finetune):
    own = {"data": TEXT_ROWS, "optimizer": optax.sgd(0.1)}
    finetune(steps=4, schedule=None, save_every=20, **own)
    assert "What follows" not in Path("run/run.json").read_text()
    with pytest.raises(InputError, match="no record of its data and optimizer"):
        jaxmodels.finetune(resume="run", steps=8)
    assert jaxmodels.finetune(resume="run", steps=20, **own).step == 20


def test_another_version_of_a_library_gets_a_notice(finetune, capsys):
    finetune(steps=4)
    edit_json(Path("run/run.json"), lambda record: record["versions"].update(jax="0.4.0"))
    jaxmodels.finetune(resume="run", steps=8)
    assert f"jax 0.4.0 is now {jax.__version__}" in capsys.readouterr().err


@pytest.mark.parametrize("release", ["34ba272", "14bf710"])
def test_a_released_run_needs_only_its_data_again(release, tmp_path, monkeypatch):
    recorded = Path(user_program.__file__).with_name(release)
    shutil.unpack_archive(recorded / "chat.zip", tmp_path / "run")
    with pytest.raises(InputError, match="no record of its data"):
        jaxmodels.finetune(resume=tmp_path / "run")
    finetune = jaxmodels.finetune
    monkeypatch.setattr(
        jaxmodels, "finetune", lambda _, data, out, **__: finetune(resume=out, data=data, mesh="data=1")
    )
    losses = user_program.finetune("chat", tmp_path, tmp_path / "run").losses
    want = json.loads((recorded / "expected.json").read_text())["chat"]["losses"][3:]
    np.testing.assert_allclose(losses, want, rtol=1e-4)
