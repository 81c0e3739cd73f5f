"""Adapters, batches, log-probabilities and saving for a user's loop, and their loss and optimiser in `finetune`."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmodels
from tests.support import FIXTURES, SQUARE, assert_same_weights, error, tiny, weights, write_rows
from tests.training.rig import TEXT_ROWS, chat, logged, stop_at

LLAMA = FIXTURES / "llama"


def cross_entropy(module, batch):
    return -jaxmodels.token_logprobs(module, batch).sum() / batch.mask.sum()


def test_a_batch_with_a_picture_gives_the_log_probabilities_of_generating(capfd):
    model = tiny("gemma4")
    reply = model.generate("What?", image=SQUARE, temperature=0, max_new_tokens=1)
    rows = [{"prompt": "What?", "image": SQUARE, "answer": "x", "id": 1}, chat("Other", "Longer reply")]
    batch = model.batch(rows, length=128)
    first = int(batch.mask[0].argmax())
    assert isinstance(batch, jaxmodels.Batch)
    assert batch.tokens[0, : first + 1].tolist() == reply.prompt_token_ids
    batch.targets[0, first] = reply.token_ids[0]
    found = np.asarray(jax.jit(jaxmodels.token_logprobs)(model.module, batch))
    assert found[0, first] == pytest.approx(reply.logprobs[0], abs=1e-5)
    assert ((found < 0) == batch.mask).all()
    model.batch(rows)
    assert capfd.readouterr().err.count("`id` is not used") == 1
    with pytest.raises(jaxmodels.InputError, match="raise `length`"):
        model.batch(rows, length=8)


@pytest.mark.parametrize("options", [{}, {"quant": "int8", "mesh": "fsdp=2"}], ids=str)
def test_trained_adapters_are_saved_loaded_and_exported(tmp_path, options):
    model = jaxmodels.load(LLAMA, dtype="float32", **options)
    with pytest.raises(jaxmodels.InputError, match="still those of"):
        model.save(tmp_path / "saved")
    model.add_lora(2, alpha=6, targets="q_proj,down_proj")
    optimizer, batch = nnx.Optimizer(model.module, optax.adam(1e-2), wrt=nnx.LoRAParam), model.batch(TEXT_ROWS)

    @nnx.jit
    def step(module, optimizer):
        loss, gradients = nnx.value_and_grad(cross_entropy, argnums=nnx.DiffState(0, nnx.LoRAParam))(module, batch)
        optimizer.update(module, gradients)
        return loss

    losses = [step(model.module, optimizer) for _ in range(5)]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "saved")
    assert_same_weights(jaxmodels.load(tmp_path / "saved", dtype="float32"), model)
    adapter = jaxmodels.export(tmp_path / "saved", to="peft", out=tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (2, 6, 4)
    if not options:
        merged = jaxmodels.export(tmp_path / "saved", to="safetensors", out=tmp_path / "merged", dtype="float32")
        got, want = (
            jax.jit(cross_entropy)(each.module, batch) for each in (jaxmodels.load(merged, dtype="float32"), model)
        )
        assert error(got, want) < 1e-5
    for call, phrase in ((lambda: model.add_lora(2), "adapters already"), (lambda: model.save(adapter), "new folder")):
        with pytest.raises(jaxmodels.InputError, match=phrase):
            call()


def test_any_changed_weight_is_saved_and_a_foreign_one_refused(tmp_path):
    model = copy.copy(tiny("llama"))
    model.module = nnx.clone(model.module)
    model.module.final_norm.scale[...] *= 2
    model.save(tmp_path / "saved")
    assert_same_weights(jaxmodels.load(tmp_path / "saved", dtype="float32"), model)
    model.module.layer_0.value_head = nnx.Param(jnp.zeros(3))
    with pytest.raises(jaxmodels.InputError, match="value_head"):
        model.save(tmp_path / "other")


def test_finetune_takes_the_users_loss_and_optimiser(tmp_path, monkeypatch):
    def doubled(module, batch):
        return 2 * (plain := cross_entropy(module, batch)), {"plain": plain}

    # The last batch has a micro-batch of padding alone.
    usual = {"data": TEXT_ROWS, "epochs": 1, "pack": False, "dtype": "float32", "mesh": "fsdp=2", "accumulate": 2}
    own = usual | {"loss": doubled, "optimizer": optax.inject_hyperparams(optax.sgd)(0.05, momentum=0.9)}
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        jaxmodels.finetune(LLAMA, out=tmp_path / "own", **own)
    jaxmodels.finetune(LLAMA, out=tmp_path / "own", **own)
    plain = jaxmodels.finetune(LLAMA, out=tmp_path / "plain", optimizer=optax.sgd(0.1, momentum=0.9), **usual)
    assert [line["plain"] for line in logged(tmp_path / "own")] == pytest.approx(plain.losses, rel=1e-5)
    got, want = (weights(jaxmodels.load(tmp_path / name, dtype="float32")) for name in ("own", "plain"))
    assert max(error(got[name], want[name]) for name in want) < 1e-5
    for changes, phrase in [
        ({"loss": cross_entropy}, "loss was doubled"),
        ({"optimizer": optax.adam(0.1)}, "optimizer was"),
        ({"learning_rate": 1}, "Build it into"),
        ({"loss": jaxmodels.token_logprobs, "out": tmp_path / "new"}, "must return one number"),
    ]:
        with pytest.raises(jaxmodels.InputError, match=phrase):
            jaxmodels.finetune(LLAMA, **own | {"out": tmp_path / "own"} | changes)


def test_evaluate_and_quantize_give_what_the_commands_give(run, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", TEXT_ROWS[:3])
    found = jaxmodels.evaluate(tiny("llama"), "perplexity", data=TEXT_ROWS[:3])
    command = run("eval", "--ckpt", LLAMA, "--dtype", "float32", "--task", "perplexity", "--data", file, "--json").json
    assert (found["perplexity"], len(found["samples"])) == (command["perplexity"], 3)
    layers = jaxmodels.quantize(LLAMA, data=TEXT_ROWS[:3], out=tmp_path / "int8")
    assert (
        layers == run("quantize", "--ckpt", LLAMA, "--data", file, "--out", tmp_path / "again", "--json").json["layers"]
    )
    with pytest.raises(TypeError, match="limt"):
        jaxmodels.evaluate(tiny("llama"), "perplexity", data=file, limt=1)
    with pytest.raises(jaxmodels.InputError, match="is a URL"):
        jaxmodels.export(LLAMA, to="safetensors", out="http://127.0.0.1/merged")
