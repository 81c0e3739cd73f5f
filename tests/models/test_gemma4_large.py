"""What 12B, 26B-A4B and 31B add to Gemma 4. `test_parity.py` compares them with transformers."""

import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import traverse_util

import jaxmodels
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.layers.execution import executing
from jaxmodels.models.gemma4 import GEMMA4
from jaxmodels.settings import Settings
from jaxmodels.training.objectives.forward import target_logprobs
from tests.support import FIXTURES, SQUARE, WIDE, assert_same_weights, edit_json, edit_tensors, error, tiny
from tests.training.rig import TEXT_ROWS, batch_source, chat, logged, objective


@pytest.mark.parametrize(
    ("name", "tensors", "values", "parts"),
    [
        ("gemma4-31b", 1188, 31_273_088_876, {"decoder", "vision"}),
        ("gemma4-26b-a4b", 1013, 25_805_936_206, {"decoder", "vision"}),
        ("gemma4-12b", 677, 11_959_730_224, {"decoder", "vision", "audio"}),
    ],
)
def test_each_size_has_the_tensors_of_its_release(name, tensors, values, parts):
    config = GEMMA4.read_config(Settings.read(releases()[name].config))
    links = [link for link in GEMMA4.schemes["safetensors"].table(config) if not link.unused]
    assert (len(links), sum(np.prod(link.stored_shape) for link in links)) == (tensors, values)
    assert {link.part for link in links} == parts


def test_both_spellings_of_the_global_key_heads():
    new = json.loads((FIXTURES / "gemma4_moe/config.json").read_text())
    old = {key: value for key, value in new["text_config"].items() if key != "per_layer_config"}
    old |= {"global_head_dim": 24, "num_global_key_value_heads": 1}

    def key_heads(text):
        return [spec.kv_heads for spec in GEMMA4.read_config(Settings({**new, "text_config": text})).decoder.attention]

    assert key_heads(old) == key_heads(new["text_config"]) == [2, 2, 1]
    assert key_heads(old | {"attention_k_eq_v": False}) == [2, 2, 2]


@pytest.mark.parametrize(("key", "value"), [("use_bidirectional_attention", "all"), ("top_k_experts", 9)])
def test_a_config_that_cannot_run_is_refused_by_its_key(run, copy_of, key, value):
    edit_json((folder := copy_of("gemma4_moe")) / "config.json", lambda each: each["text_config"].update({key: value}))
    run("inspect", "--ckpt", folder).assert_refused(f"text_config.{key}")


def test_packed_training_rows_score_what_a_chunked_prefill_does():
    """The second picture of the first row lies across the end of a chunk."""
    rows = [chat("Both?", "Yes.", image=[SQUARE, WIDE]), chat("This?", "Wide.", image=[WIDE])]
    source = batch_source(objective("gemma4_moe", sequence_length=256, batch_size=1), rows)
    batch, model = source.batch(range(1)), tiny("gemma4_moe")
    trained = jax.jit(target_logprobs)(model.module, batch)[batch.mask]

    examples = [source.dataset.example(number) for number in range(2)]
    scores = model._runner.session(2).score([each.prompt for each in examples])
    prefilled = [each.logprobs[example.scored[1:]] for each, example in zip(scores, examples, strict=True)]
    assert error(np.sort(trained), np.sort(np.concatenate(prefilled))) < 1e-5


def test_a_picture_longer_than_a_chunk_is_prefilled_whole():
    runner = tiny("gemma4_unified")._runner
    prompt = runner.prompt("What is this?", request={"image": SQUARE})
    want = runner.session(1).score([prompt])[0].logprobs
    with executing(prefill_tokens=32):
        assert error(runner.session(1).score([prompt])[0].logprobs, want) < 1e-5


def test_the_experts_have_deepminds_names_with_or_without_w(run, tmp_path):
    assert run("convert", "--ckpt", FIXTURES / "gemma4_moe", "--to", "orbax", "--out", tmp_path / "first").status == 0
    with ocp.StandardCheckpointer() as checkpointer:
        flat = traverse_util.flatten_dict(checkpointer.restore(tmp_path / "first"), sep=".")
        checkpointer.save(
            tmp_path / "bare",
            traverse_util.unflatten_dict(
                {name.removesuffix(".w") if ".mlp" in name else name: each for name, each in flat.items()}, sep="."
            ),
        )
    layer = tiny("gemma4_moe").module.layer_2
    for name, variable in {
        "attn.k_einsum.w": layer.attn.k_einsum.w,
        "mlp.gating_einsum.w": layer.moe.experts.gating_einsum.w,
        "mlp.router_logits.w": layer.moe.router.w,
        "mlp.router_scale": layer.moe.router_norm.scale,
        "mlp.per_expert_scale": layer.moe.per_expert_scale,
        "mlp2.linear.w": layer.mlp.linear.w,
        "pre_ffw_norm.scale": layer.moe.pre_norm.scale,
        "pre_ffw2_norm.scale": layer.pre_ffw_norm.scale,
        "post_ffw1_norm.scale": layer.moe.post_norm.scale,
        "post_ffw2_norm.scale": layer.post_mlp_norm.scale,
        "post_ffw_norm.scale": layer.post_ffw_norm.scale,
    }.items():
        np.testing.assert_array_equal(flat[f"layer_2.{name}"].astype(np.float32), variable[...])
    bare = jaxmodels.load(tmp_path / "bare", config=FIXTURES / "gemma4_moe/config.json", dtype="float32")
    assert_same_weights(bare, tiny("gemma4_moe"))


def test_12b_opens_under_the_names_of_transformers_modules(copy_of):
    def as_in_memory(tensors):
        for name in [name for name in tensors if "vision" in name]:
            new = name.replace("embed_vision", "embed_vision.multimodal_embedder").replace(
                "vision_embedder", "embed_vision"
            )
            tensors[new] = tensors.pop(name)

    edit_tensors(folder := copy_of("gemma4_unified"), as_in_memory)
    assert_same_weights(jaxmodels.load(folder, dtype="float32"), tiny("gemma4_unified"))


def test_12b_makes_a_token_of_every_640_samples_and_cuts_no_clip():
    prepare = tiny("gemma4_unified")._runner.prepare_media
    assert [prepare("audio", (np.zeros(count), 16_000)).placeholder_count for count in (1, 640, 641, 496_000)] == [
        1,
        1,
        2,
        775,
    ]


@pytest.mark.slow
def test_load_balancing_adds_to_the_loss_and_evens_the_load(tmp_path):
    settings = {"lora_rank": 4, "lora_targets": "router", "learning_rate": 0.03, "dtype": "float32", "batch_size": 1}
    jaxmodels.finetune(
        FIXTURES / "gemma4_moe", data=TEXT_ROWS[:1], out=tmp_path / "run", steps=8, load_balancing=5, **settings
    )
    first, *_, last = logged(tmp_path / "run")
    assert first["loss"] == pytest.approx(first["cross_entropy"] + 5 * first["load_balancing_loss"])
    assert last["load_balancing_loss"] < 3.005 < first["load_balancing_loss"]  # An even load gives k, which is 3.
    with pytest.raises(jaxmodels.InputError, match="no experts"):
        jaxmodels.finetune(FIXTURES / "gemma4", data=TEXT_ROWS, out=tmp_path / "no", steps=1, load_balancing=1)
