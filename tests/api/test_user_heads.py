"""A head that the user has added is saved and put back, and nothing drops it in silence."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmodels
from jaxmodels import InputError
from tests.support import FIXTURES, assert_same_weights, error, tiny, weights
from tests.training.rig import TEXT_ROWS

LLAMA = FIXTURES / "llama"


class Classifier(nnx.Module):
    """It has every kind of state: weights in two dtypes, statistics, a random key, a list and a plain array."""

    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.norm = nnx.BatchNorm(48, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(48, 3, param_dtype=jnp.bfloat16, rngs=rngs)])
        self.prior = jnp.array([seed, 0, -jnp.inf])

    def __call__(self, x):
        return self.layers[0](self.dropout(self.norm(x))) + self.prior


def load(folder, **options):
    return jaxmodels.load(folder, dtype="float32", **options)


def with_linear_head(model):
    model.module.classifier = nnx.Linear(48, 3, rngs=nnx.Rngs(1))
    return model


def test_heads_come_back_with_all_their_state(tmp_path, capfd):
    model, x = load(LLAMA), np.random.default_rng(0).normal(size=(4, 48))
    model.module.classifier = Classifier(1)
    model.module.temperature = nnx.Param(jnp.array(2.5))
    model.module.classifier(x)
    model.save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/jaxmodels.json").read_text()) == {"format_version": 3}
    again = load(tmp_path / "saved")
    assert "load_head('classifier'" in capfd.readouterr().err
    assert_same_weights(again, tiny("llama"))
    assert again.saved_heads["temperature"] == {"temperature": 2.5}
    for name, like, phrase in [
        ("other", nnx.Param(0.0), "Give classifier or temperature"),
        ("temperature", nnx.Param(jnp.zeros(2)), r"has temperature \[\] where this one has temperature \[2\]"),
    ]:
        with pytest.raises(InputError, match=phrase):
            again.load_head(name, like)
    head = again.load_head("classifier", Classifier(2))
    assert head is again.module.classifier
    assert head.layers[0].kernel.dtype == jnp.bfloat16
    np.testing.assert_array_equal(head(x), model.module.classifier(x))
    np.testing.assert_array_equal(head.norm.mean[...], model.module.classifier.norm.mean[...])
    again.save(tmp_path / "again")  # The temperature has not been put back.
    like = nnx.Param(jnp.zeros(()))
    assert (load(tmp_path / "again").load_head("temperature", like)[...], like[...]) == (2.5, 0)


def test_a_head_is_saved_with_adapters_and_each_command_says_that_it_leaves_it_out(run, tmp_path):
    model = with_linear_head(load(LLAMA))
    model.add_lora(2)
    model.save(saved := tmp_path / "saved")
    again = load(saved)
    again.load_head("classifier", nnx.Linear(48, 3, rngs=nnx.Rngs(2)))
    assert_same_weights(again, model)
    with_linear_head(load(LLAMA)).save(frozen := tmp_path / "frozen")
    for number, command in enumerate(
        [
            ("export", "--ckpt", saved, "--to", "peft"),
            ("export", "--ckpt", frozen, "--to", "safetensors"),
            ("convert", "--ckpt", frozen, "--to", "orbax"),
        ]
    ):
        outcome = run(*command, "--out", tmp_path / str(number))
        assert outcome.status == 0
        assert "The head `classifier` is left out" in outcome.err
    assert_same_weights(load(tmp_path / "1"), tiny("llama"))


@pytest.mark.slow
@pytest.mark.sweep
def test_finetune_and_quantize_say_that_they_leave_a_head_out(tmp_path, capfd):
    with_linear_head(load(LLAMA)).save(saved := tmp_path / "saved")
    jaxmodels.finetune(saved, data=TEXT_ROWS, out=tmp_path / "run", steps=1, lora_rank=2)
    assert "`classifier` is left out of the run" in capfd.readouterr().err
    assert load(tmp_path / "run").saved_heads == {}
    jaxmodels.quantize(saved, data=TEXT_ROWS[:2], out=tmp_path / "int8")
    assert "`classifier` is left out of the quantised model" in capfd.readouterr().err


def test_a_head_that_could_not_come_back_is_refused(tmp_path):
    backbone = load(FIXTURES / "sapiens2", parts=["vision"])
    backbone.module.head = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    replaced = load(LLAMA)
    replaced.module.final_norm = nnx.Linear(48, 3, rngs=nnx.Rngs(0))
    broken = with_linear_head(load(LLAMA))
    broken.module.classifier.bias[...] *= np.nan
    for model, phrase in [(backbone, "`head` of its own"), (replaced, "a new attribute"), (broken, "bias holds NaN")]:
        with pytest.raises(InputError, match=phrase):
            model.save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_head_on_one_device_goes_with_weights_on_a_mesh(tmp_path):
    model = with_linear_head(load(LLAMA, mesh="fsdp=2,tensor=2"))
    batch = model.preprocess(text=["One two three.", "Hi"])

    def classify(module):
        return module.classifier(jaxmodels.features(module, batch).last())

    traced = jax.jit(classify).trace(model.module)
    assert "sharding_constraint" in str(traced.jaxpr)
    want = model.module.classifier(tiny("llama").embed(text=["One two three.", "Hi"], pool="last"))
    model.save(tmp_path / "saved")
    again = load(tmp_path / "saved", mesh="fsdp=2,tensor=2")
    again.load_head("classifier", nnx.Linear(48, 3, rngs=nnx.Rngs(2)))
    assert error(jax.jit(classify)(again.module), want) < 5e-5
    np.testing.assert_equal(weights(again), weights(model))
