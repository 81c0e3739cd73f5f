import json

import jax
import numpy as np
import pytest

import jaxmodels
from tests.support import CLIP, FIXTURES, SQUARE, error, swept, tiny, weights, write_rows
from tests.training.rig import TEXT_ROWS

IDS = np.arange(5, 17)[None]


def logits(model):
    return jax.jit(lambda module: module(IDS))(model.module)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    out, rows = tmp_path_factory.mktemp("int4") / "model", [{"prompt": "Hi"}]
    return out, jaxmodels.quantize(FIXTURES / "gemma4", data=rows, out=out, bits=4, dtype="float32")


def test_a_stored_checkpoint_holds_packed_weights(stored, run, caplog):
    out, report = stored
    model = jaxmodels.load(out, dtype="float32")
    assert "no multiple of 32" not in caplog.text
    held = weights(model)
    assert (held["layer_0.attn.q_einsum.w"].dtype, held["layer_0.attn.q_einsum.w"].shape) == (np.uint8, (4, 16, 12))
    # The token table, and a weight whose 40 inputs are no whole groups.
    assert held["embedder.input_embedding"].dtype == held["layer_0.mlp.linear.w"].dtype == np.int8
    errors = {each["layer"]: each["error"] for each in report}
    assert errors["layer_0.mlp.linear"] < 0.02 < errors["layer_0.attn.q_einsum"] < 0.15
    assert json.loads((out / "jaxmodels.json").read_text()) == {"format_version": 2}
    assert run("inspect", "--ckpt", out, "--json").json["misshapen"] == []
    assert error(model.embed(image=SQUARE), tiny("gemma4").embed(image=SQUARE)) < 0.1
    assert error(model.embed(audio=CLIP), tiny("gemma4").embed(audio=CLIP)) < 0.3


@pytest.mark.slow
def test_lora_trains_on_packed_weights_and_merges_into_floats(stored, run, tmp_path):
    settings = {
        "steps": 3,
        "lora_rank": 2,
        "learning_rate": 0.02,
        "dtype": "float32",
        "batch_size": 2,
        "mesh": "data=1",
    }
    losses = jaxmodels.finetune(stored[0], data=TEXT_ROWS[:2], out=tmp_path / "run", **settings).losses
    assert losses[-1] < losses[0]
    trained = jaxmodels.load(tmp_path / "run", dtype="float32")
    assert weights(trained)["layer_0.attn.q_einsum.w"].dtype == np.uint8
    assert (
        run(
            "export",
            "--ckpt",
            tmp_path / "run",
            "--to",
            "safetensors",
            "--out",
            tmp_path / "merged",
            "--dtype",
            "float32",
        ).status
        == 0
    )
    # A CPU multiplies the int8 weights among them by activations of 16 bits.
    assert error(logits(jaxmodels.load(tmp_path / "merged", dtype="float32")), logits(trained)) < 5e-4


def test_quantize_names_the_weights_that_become_int8(run, tmp_path):
    flags = ("--data", write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}]), "--out", tmp_path / "out")
    assert "no multiple of 32" in run("quantize", "--ckpt", FIXTURES / "llama", "--bits", 4, *flags).err


def test_a_peft_adapter_applies_to_a_4_bit_base(stored):
    packed, exact = (
        jaxmodels.load(base, dtype="float32", adapter=FIXTURES / "peft") for base in (stored[0], FIXTURES / "gemma4")
    )
    held, want = weights(packed), weights(exact)
    assert held["layer_0.attn.q_einsum.w"].dtype == np.uint8
    adapters = [name for name in want if ".lora_" in name]
    assert adapters and all(np.array_equal(held[name], want[name]) for name in adapters)


@pytest.mark.slow
@pytest.mark.parametrize("family", swept(["qwen3_5_moe", "gemma3n"], but=["qwen3_5_moe"]))
def test_decoding_on_a_mesh_follows_one_device(family):
    def reply(**devices):
        model = jaxmodels.load(FIXTURES / family, dtype="float32", quant="int4", parts=["decoder"], **devices)
        return model.generate("Hi", max_new_tokens=4, temperature=0).logprobs

    assert error(reply(mesh="fsdp=2,tensor=2"), reply()) < 1e-4


def test_what_cannot_be_made_4_bit_is_refused(run, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", TEXT_ROWS)
    train = ("--data", data, "--out", tmp_path / "run", "--steps", 1)
    with pytest.raises(jaxmodels.InputError, match="int8 already"):
        jaxmodels.load(FIXTURES / "format_1/int8", quant="int4")
    run("finetune", "--ckpt", FIXTURES / "llama", "--quant", "int4", *train).assert_refused("--lora-rank")
    with pytest.raises(jaxmodels.InputError, match="4 or 8"):
        jaxmodels.quantize(FIXTURES / "llama", data=data, out=tmp_path / "out", bits=2)
