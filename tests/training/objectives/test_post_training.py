"""DPO, GRPO and distillation as runs: what they hold, log and refuse, and how they resume."""

import json
import math
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.objectives.forward import target_logprobs
from jaxmodels.training.planning.plan import plan_run
from jaxmodels.training.planning.topology import Topology
from jaxmodels.training.reference import PREFIX
from jaxmodels.training.rollouts.generator import RolloutGenerator
from jaxmodels.training.rollouts.rewards import Rollouts, open_reward
from tests.inference.scripted import GEMMA_CALL, marked_model, script, with_markers
from tests.support import FIXTURES, edit_json, edit_tensors, error, tiny, write_rows
from tests.training.rig import (
    MEDIA_ROWS,
    TEXT_ROWS,
    Rig,
    as_preferences,
    logged,
    loss_and_gradients,
    two_hosts,
    wait_for_step,
)

LLAMA, ONE_DEVICE = FIXTURES / "llama", Devices.choose("data=1", False, 1)
USUAL = {"dtype": "float32", "lora_rank": 4, "learning_rate": 1e-2, "mesh": "data=1", "sequence_length": 64}
REWARDS = """
def low_ids(completion_ids, **others):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]
"""
GRPO = {"objective": "grpo", "max_new_tokens": 4, "num_generations": 4}


@pytest.fixture
def settings_of(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    rows, pairs = write_rows(tmp_path / "rows.jsonl", TEXT_ROWS), as_preferences(TEXT_ROWS)
    own = {
        "dpo": {"objective": "dpo", "data": write_rows(tmp_path / "pairs.jsonl", pairs), "lora_dropout": 0.1},
        "grpo": {**GRPO, "data": rows, "reward": f"{tmp_path}/rewards.py:low_ids"},
        "distill": {"objective": "distill", "data": rows, "teacher": LLAMA, "quant": "int8"},
    }
    return lambda name, **more: USUAL | {"out": tmp_path / "run"} | own[name] | more


def flags_of(settings):
    return [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", str(value))]


def started(settings, *flags, **options):
    command = [sys.executable, "-m", "jaxmodels", "finetune", "--ckpt", LLAMA, "--json", *flags_of(settings), *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def test_dpo_starts_at_its_reference_and_learns_the_preference(settings_of, run):
    settings = settings_of("dpo", steps=8, validation_split=0.25)
    found = run("finetune", "--ckpt", LLAMA, *flags_of(settings), "--json").json
    first, *_, last = logged(settings["out"])
    assert (first["loss"], first["margin"]) == (pytest.approx(math.log(2)), 0)
    assert last["margin"] == pytest.approx(last["chosen_reward"] - last["rejected_reward"], abs=1e-5)
    assert last["accuracy"] == last["validation_accuracy"] == found["validation_metrics"]["8"]["accuracy"] == 1
    other = {key: value for key, value in settings.items() if key != "objective"}
    run("finetune", "--ckpt", LLAMA, *flags_of(other)).assert_refused("objective was dpo and is now sft")


def test_a_pair_shares_its_media_and_scores_each_side_as_a_row_of_its_own():
    rig, model = Rig("gemma4", objective="dpo", batch_size=2), tiny("gemma4")
    rows = as_preferences(MEDIA_ROWS)
    alone = [{"prompt": row["prompt"], "answer": row[side]} for row in rows for side in ("chosen", "rejected")]
    want = jax.jit(target_logprobs)(model.module, model.batch(alone)).sum(axis=-1).reshape(-1, 2)
    source = rig.objective.batch_source(rig.dataset, 0)
    got = jax.jit(target_logprobs)(model.module, source.batch(range(4))).sum(axis=-1)
    assert error(got, want[np.array([source[number][0].row for number in range(4)])]) < 1e-5


@pytest.mark.parametrize("settings", [{"objective": "dpo"}, {"objective": "distill", "teacher": LLAMA}], ids=str)
def test_the_reference_holds_a_copy_of_only_what_is_trained(settings):
    def copies(**more):
        compiled = Rig("llama", **settings, **more).compiled(ONE_DEVICE)
        return {name.removeprefix(PREFIX) for name in compiled.abstract_frozen if name.startswith(PREFIX)}, compiled

    assert copies(lora_rank=2)[0] == set()
    held, compiled = copies()
    assert held == compiled.model.trained.keys()


def test_going_on_from_adapters_keeps_them_as_the_reference(settings_of, tmp_path):
    supervised = jaxmodels.finetune(LLAMA, data=TEXT_ROWS, out=tmp_path / "sft", steps=3, **USUAL)
    losses = jaxmodels.finetune(supervised.out, **settings_of("dpo", steps=2, lora_dropout=0)).losses
    assert losses[0] == pytest.approx(math.log(2))
    assert losses[1] < losses[0]


@pytest.mark.slow
def test_lora_dropout_changes_with_the_step_and_not_with_the_mesh():
    def loss(step, mesh="data=1", **settings):
        rig = Rig("llama", lora_rank=2, **settings)
        return float(loss_and_gradients(rig.compiled(Devices.choose(mesh, False, 8)), rig.batch, step)[0].total)

    first = loss(0, lora_dropout=0.5)
    assert len({first, loss(1, lora_dropout=0.5), loss(0)}) == 3
    assert loss(0, "fsdp=2", lora_dropout=0.5) == pytest.approx(first, rel=1e-6)


def test_grpo_raises_the_reward_and_logs_what_it_sampled(settings_of):
    settings = settings_of("grpo", steps=30, validation_split=0.25, learning_rate=3e-2)
    found, lines = jaxmodels.finetune(LLAMA, **settings), logged(settings["out"])
    assert found.validation_metrics[30]["reward"] > found.validation_metrics[0]["reward"] + 0.3
    assert found.validation_losses[30] == -found.validation_metrics[30]["reward"]
    assert lines[0]["kl"] == 0 < lines[-1]["kl"]
    assert 1 <= lines[0]["reply_length"] <= 4
    assert [line["step"] for line in lines if "samples" in line] == [1, 11, 21]
    samples = lines[0]["samples"]
    assert (len({each["row"] for each in samples}), len({each["answer"] for each in samples})) == (1, 4)


def test_a_reward_gets_trls_arguments_and_one_that_fails_loses_no_step(settings_of, capfd):
    seen, results = [], iter([[0.0, 1.0] * 4, [None, 1, 2, 3] * 2, KeyError("size"), [math.inf] * 8, [1], [None] * 8])

    def judge(**arguments):
        seen.append(arguments)
        arguments["log_metric"]("own", 7)
        if isinstance(result := next(results, [1.0] * 8), Exception):
            raise result
        return result

    rows = [{"prompt": "Text?", "size": 1, "answer": "A"}, {"messages": TEXT_ROWS[0]["messages"], "size": 2}]
    settings = settings_of("grpo", steps=30, data=rows, reward=judge, learning_rate=3e-2)
    for phrase in ("raise result\nKeyError", "gave inf for the data, row", "list of 8 numbers", "None for every"):
        with pytest.raises(jaxmodels.InputError, match=f"{phrase}(?s:.*)Step 2 is saved"):
            jaxmodels.finetune(LLAMA, **settings)
    assert [(line["reward"], line["own"]) for line in logged(settings["out"])] == [(0.5, 7), (2, 7)]
    assert len(jaxmodels.finetune(LLAMA, **settings).losses) == 28
    assert "not used" not in capfd.readouterr().err
    given = seen[0]
    text, chat = (given["size"].index(size) for size in (1, 2))
    assert (given["prompts"][text], given["answer"][text], given["answer"][chat]) == ("Text?", "A", "1")
    assert given["prompts"][chat] == TEXT_ROWS[0]["messages"][:1]
    spelt = [tiny("llama").tokenizer.decode(ids) for ids in given["completion_ids"]]
    assert given["completions"][text] == spelt[text]
    assert given["completions"][chat] == [{"role": "assistant", "content": spelt[chat]}]
    assert [each["trainer_state"].global_step for each in seen[:4]] == [0, 1, 2, 2]


def test_a_reward_knows_the_last_step_of_a_run_that_is_counted_in_epochs(settings_of):
    last_steps = []

    def judge(trainer_state, completions):
        last_steps.append(trainer_state.max_steps)
        return [0.0] * len(completions)

    run = jaxmodels.finetune(LLAMA, **settings_of("grpo", epochs=1, data=TEXT_ROWS[:4], reward=judge))
    assert last_steps == [run.step] * 2


def test_a_reward_sees_gemma_4s_thought_and_its_call(settings_of, monkeypatch):
    seen = {}

    def judge(**arguments):
        seen.update(arguments)
        raise KeyError

    written = f"<|channel>thought\nAsk<channel|>{GEMMA_CALL}"
    script(monkeypatch, marked_model("gemma4"), written)
    replies = [marked_model("gemma4").generate("Hi")] * 8
    monkeypatch.setattr(RolloutGenerator, "_replies", lambda *_: replies)
    with pytest.raises(jaxmodels.InputError):
        settings = settings_of("grpo", steps=1, data=[{"prompt": "Tide?"}] * 2, reward=judge, sequence_length=128)
        jaxmodels.finetune(with_markers("gemma4"), **settings)
    assert seen["completions"][0] == written
    assert (seen["replies"][0].reasoning, len(seen["replies"][0].tool_calls)) == ("Ask", 1)


@pytest.mark.parametrize(
    ("reward", "answer", "reply", "want"),
    [
        ("exact-match", "1000", "**1,000.**", 1),
        ("exact-match", "1000", "-1000", 0),
        ("wer", "One two.", "one ten", 0.5),
    ],
)
def test_the_built_in_rewards(reward, answer, reply, want):
    rollouts = Rollouts([SimpleNamespace(answers=[answer])], [SimpleNamespace(answer=reply)], [reply])
    assert open_reward(reward)(rollouts) == [want]


def test_bad_settings_are_refused_before_any_step(settings_of, run, copy_of, tmp_path):
    edit_json(
        (other := copy_of("llama")) / "tokenizer.json",
        lambda values: (vocab := values["model"]["vocab"]).update(a=vocab["b"], b=vocab["a"]),
    )
    (tmp_path / "broken.py").write_text("import absent_module")
    unanswered = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hi"}])
    for name, changes, phrase in [
        ("dpo", {"beta": 0}, "--beta is 0"),
        ("dpo", {"teacher": LLAMA}, "--teacher goes with --objective distill"),
        ("dpo", {"objective": "sft", "beta": 1}, "--beta goes with --objective dpo or grpo or distill"),
        ("dpo", {"lora_rank": 0}, "need --lora-rank"),
        ("dpo", {"ckpt": FIXTURES / "sapiens2"}, "for language models"),
        ("grpo", {"reward": None}, "needs a --reward"),
        ("grpo", {"reward": "accuracy"}, "FILE.py:FUNCTION"),
        ("grpo", {"reward": f"{tmp_path}/rewards.py:other"}, "no function `other`"),
        ("grpo", {"reward": f"{tmp_path}/broken.py:f"}, "absent_module"),
        ("grpo", {"reward": "wer", "data": unanswered}, "which --reward wer needs"),
        ("grpo", {"batch_size": 6}, "multiple of --num-generations, 4"),
        ("grpo", {"max_new_tokens": 64}, "Leave room for a prompt"),
        ("distill", {"teacher": None}, "needs a --teacher"),
        ("distill", {"teacher": other}, "another vocabulary"),
        ("distill", {"beta": 2}, "forward KL"),
    ]:
        settings = {key: each for key, each in settings_of(name, steps=1, **changes).items() if each is not None}
        run("finetune", "--ckpt", LLAMA, *flags_of(settings)).assert_refused(phrase)
        assert not settings["out"].exists()


def test_a_teacher_must_prepare_pictures_as_the_student_does(copy_of, tmp_path):
    edit_json(
        (teacher := copy_of("gemma4")) / "processor_config.json",
        lambda values: values["image_processor"].update(rescale_factor=0.001),
    )
    with pytest.raises(jaxmodels.InputError, match="prepares each image otherwise"):
        settings = {"objective": "distill", "teacher": teacher, "steps": 1}
        jaxmodels.finetune(FIXTURES / "gemma4", data=MEDIA_ROWS, out=tmp_path / "run", **settings)


def test_distillation_moves_the_student_to_its_teacher_which_may_not_change(settings_of, copy_of):
    edit_tensors(teacher := copy_of("llama"), lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].__imul__(3))
    settings = settings_of("distill", steps=20, teacher=teacher)
    losses, lines = jaxmodels.finetune(LLAMA, **settings).losses, logged(settings["out"])
    assert losses[-1] < losses[0] / 3
    assert lines[-1]["agreement"] > lines[0]["agreement"]
    with pytest.raises(jaxmodels.InputError, match="teacher was"):
        jaxmodels.finetune(LLAMA, **settings | {"teacher": LLAMA})


@pytest.mark.parametrize("name", ["dpo", "grpo", "distill"])
def test_plan_traces_each_objective(monkeypatch, name):
    """Under LoRA the reference adds nothing to what stays on a chip."""

    def traced_arguments(step, row, *_):
        return step.trace(row, step.train_step.options).in_avals[0]

    monkeypatch.setattr("jaxmodels.training.planning.plan._compile", traced_arguments)
    checkpoint, chip = open_checkpoint(LLAMA, weights=False), (Topology("v5e", 1), jax.devices()[:1], {})

    def resident(**settings):
        config = TrainingConfig.of(steps=9, lora_rank=2, sequence_length=16, **settings)
        arguments = plan_run(checkpoint, config, *chip, exact=True)
        return sum(each.size for each in jax.tree.leaves(arguments[:2]))

    assert resident(objective=name, teacher=LLAMA if name == "distill" else None) == resident()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "grpo", "distill"])
def test_after_kill_9_the_losses_are_those_of_an_unbroken_run(settings_of, tmp_path, name):
    settings = settings_of(name, steps=40, save_every=5)
    unbroken = jaxmodels.finetune(LLAMA, **settings | {"out": tmp_path / "unbroken"})
    with started(settings) as process:
        wait_for_step(process, settings["out"], 17)
        process.kill()
    assert 0 < len(jaxmodels.finetune(LLAMA, **settings).losses) < 40
    assert [line["loss"] for line in logged(settings["out"])] == unbroken.losses


@pytest.mark.slow
def test_grpo_samples_alike_under_pmap_and_on_two_hosts(settings_of, tmp_path, monkeypatch):
    settings = settings_of("grpo", steps=3, validation_split=0.25)
    want = jaxmodels.finetune(LLAMA, **settings)
    pmapped = jaxmodels.finetune(LLAMA, **settings | {"out": tmp_path / "pmap", "mesh": None, "pmap": True})
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    cluster, spread = two_hosts(), settings | {"out": tmp_path / "hosts", "mesh": "fsdp=2,tensor=2"}
    hosts = [started(spread, *cluster, "--process-id", str(number)) for number in range(2)]
    outputs = [host.communicate(timeout=300) for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    for losses in (pmapped.losses, json.loads(outputs[0][0])["losses"]):
        np.testing.assert_allclose(losses, want.losses, atol=1e-5)
    assert [line["reward"] for line in logged(spread["out"])] == [line["reward"] for line in logged(settings["out"])]
