"""What is Qwen3.5's alone. Its parity on text, its cache and its padding are tested with the other families'."""

import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmodels
from jaxmodels import InputError
from jaxmodels.data.batches.packing import PackedSequences
from jaxmodels.formats import mlx
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.inputs.prompt import user_turn
from jaxmodels.models.qwen3_5.processor import _padded_count
from jaxmodels.training.objectives.forward import target_logprobs
from tests.models.test_parity import TOLERANCE, assert_reply_matches
from tests.support import (
    FIXTURES,
    LISTINGS,
    QWENS,
    SQUARE,
    TEXT_PROMPT,
    VIDEO,
    WIDE,
    assert_same_weights,
    edit_json,
    edit_tensors,
    error,
    recorded,
    text_only,
    tiny,
    weights,
)
from tests.training.rig import chat, dataset

GREEDY = {"max_new_tokens": 20, "temperature": 0}


def load(folder):
    return jaxmodels.load(folder, dtype="float32")


@pytest.mark.parametrize("family", QWENS)
def test_pictures_and_video_match_transformers(family):
    model, expected = tiny(family), recorded(family)
    assert (
        error(np.concatenate([model.embed(image=each) for each in (SQUARE, WIDE)]), expected["image_features"])
        < TOLERANCE
    )
    assert_reply_matches(model.generate("What do they share?", image=[SQUARE, WIDE], **GREEDY), expected, "media")
    assert_reply_matches(model.generate("What moves?", image=WIDE, video=VIDEO, **GREEDY), expected, "video")


def test_rows_of_a_batch_keep_their_own_places():
    prompts = [[user_turn("What do they share?", image=[SQUARE, WIDE])], TEXT_PROMPT]
    for reply, name in zip(tiny("qwen3_5_moe").generate_batch(prompts, **GREEDY), ("media", "text"), strict=True):
        assert_reply_matches(reply, recorded("qwen3_5_moe"), name)


def test_bfloat16_stays_near_float32():
    replies = [tiny("qwen3_5", dtype).generate("Hi", image=WIDE, max_new_tokens=1) for dtype in ("bfloat16", "float32")]
    assert error(*(reply.logprobs for reply in replies)) < 0.06


def test_the_training_loss_is_what_generation_gives():
    model, data = (
        tiny("qwen3_5_moe"),
        dataset("qwen3_5_moe", [chat("What?", "A", image=[WIDE, SQUARE]), chat("And?", "B", video=[VIDEO])]),
    )
    want = -sum(
        model._runner.session(1).score([each.prompt])[0].logprobs[each.scored[1:]].sum()
        for each in map(data.example, range(2))
    )
    got = -jax.jit(target_logprobs)(model.module, PackedSequences(data, 448, True, 0).batch([0, 1, None])).sum()
    assert error(got, want) < 1e-5


def test_every_reply_is_scored_though_only_the_last_has_a_block_for_thinking():
    example = dataset(
        "qwen3_5", [{"messages": chat("One?", "Yes")["messages"] + chat("Two?", "No")["messages"]}]
    ).example(0)
    scored = np.array(example.prompt.token_ids)[example.scored].tolist()
    assert tiny("qwen3_5").tokenizer.decode(scored) == "YesNo"
    assert scored.count(2) == 2


def test_thinking_can_be_switched(run):
    def prompt(*flags):
        reply = run(
            "generate", "--ckpt", FIXTURES / "qwen3_5", "--prompt", "Hi", "--max-new-tokens", 1, "--json", *flags
        ).json
        return tiny("qwen3_5").tokenizer.decode(reply["prompt_token_ids"])

    assert prompt("--thinking") == "user\nHi\nassistant\n<think>\n"
    assert prompt("--no-thinking") == "user\nHi\nassistant\n<think>\n\n</think>\n\n"
    with pytest.raises(InputError, match="no switch for thinking"):
        tiny("llama").generate("Hi", thinking=True)


def test_picture_sizes_share_few_programs_with_little_padding():
    padded = np.array([_padded_count(tokens) for tokens in range(16, 16_385)])
    assert len(set(padded)) == 21
    assert 1 <= min(ratios := padded / np.arange(16, 16_385)) < max(ratios) <= 1.5


def test_the_listing_is_accounted_for(run):
    report = run("inspect", "--ckpt", LISTINGS / "qwen3.5-122b-a10b-vision.safetensors.tsv", "--json").json
    assert (report["family"], report["parts"], report["tensors"]) == ("qwen3_5", ["vision"], 333)
    assert report["missing"] == report["unexpected"] == report["misshapen"] == []


def take_experts(tensors, layer):
    prefix = f"model.language_model.layers.{layer}.mlp.experts"
    return [
        np.stack([tensors.pop(f"{prefix}.{e}.{kind}_proj.weight") for e in range(8)]) for kind in ("gate", "up", "down")
    ]


def test_fused_experts_and_a_draft_head_as_in_the_release(copy_of):
    def fuse(tensors):
        for layer in range(2):
            (gate, up, down), prefix = take_experts(tensors, layer), f"model.language_model.layers.{layer}.mlp.experts"
            tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{prefix}.down_proj": down}
        tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = up[0]

    edit_tensors(folder := copy_of("qwen3_5_moe"), fuse)
    assert_same_weights(load(folder), tiny("qwen3_5_moe"))


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_a_text_only_export(copy_of, prefix):
    model = load(text_only(copy_of("qwen3_5_moe"), prefix))
    np.testing.assert_equal(
        weights(model), {k: v for k, v in weights(tiny("qwen3_5_moe")).items() if "vision" not in k}
    )


@pytest.mark.parametrize("bits", [None, 8])
def test_an_mlx_export_whose_norms_have_the_one_added(run, copy_of, bits):
    file = (folder := copy_of("qwen3_5_moe")) / "model.safetensors"
    tensors, exported = {name: each.astype("f") for name, each in load_file(file).items()}, {}
    for layer in range(2):
        for kind, stack in zip(("gate", "up", "down"), take_experts(tensors, layer), strict=True):
            tensors[f"model.language_model.layers.{layer}.mlp.switch_mlp.{kind}_proj.weight"] = stack
    for name, each in tensors.items():
        each = each + 1 if re.search(r"(layernorm|language_model\.norm|[qk]_norm)\.weight", name) else each
        each = np.ascontiguousarray(
            np.moveaxis(each, 1, -1) if re.search("conv1d|patch_embed.proj.weight", name) else each
        )
        name = name.replace("model.language_model", "language_model.model").replace("model.visual", "vision_tower")
        name = name.replace("lm_head", "language_model.lm_head")
        if bits and re.search("switch_mlp|embed_tokens|q_proj", name):
            whole = LazyTensor(each.shape, each.dtype, name, lambda start, stop, each=each: each[start:stop])
            exported |= {piece: tensor.read() for piece, tensor in mlx.packed(name, whole, bits, 32).items()}
        else:
            exported[name] = each
    save_file(exported, file)
    assert run("inspect", "--ckpt", folder, "--json").json["format"] == "mlx"
    floats = jaxmodels.load(folder, dtype="float32", quant="clamp")
    got, want = weights(floats), weights(tiny("qwen3_5_moe"))
    assert max(error(got[name], want[name]) for name in want) <= (0.01 if bits else 0)
    if bits:
        logits = jax.jit(lambda module: module(np.arange(8)[None]))
        assert error(logits(load(folder).module), logits(floats.module)) < 1e-5


def test_embed_opens_only_the_shards_with_the_tower(run, copy_of, tmp_path):
    tensors = load_file((folder := copy_of("qwen3_5")) / "model.safetensors")
    files = {
        name: "tower.safetensors" if "visual" in name or "embed_tokens" in name else "absent.safetensors"
        for name in tensors
    }
    save_file({name: each for name, each in tensors.items() if files[name][0] == "t"}, folder / "tower.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for source in (folder, folder / "tower.safetensors"):
        assert (
            run("embed", "--ckpt", source, "--image", WIDE, "--out", tmp_path / "x.npy", "--dtype", "float32").status
            == 0
        )
        np.testing.assert_equal(np.load(tmp_path / "x.npy"), tiny("qwen3_5").embed(image=WIDE))
    run("generate", "--ckpt", folder, "--prompt", "Hi").assert_refused("absent.safetensors")


def test_a_checkpoint_without_processor_files_is_written_with_the_released_settings(run, copy_of, tmp_path):
    ((folder := copy_of("qwen3_5")) / "processor_config.json").unlink()
    assert run("convert", "--ckpt", folder, "--to", "safetensors", "--out", tmp_path / "out").status == 0
    assert json.loads((tmp_path / "out/preprocessor_config.json").read_text())["size"]["shortest_edge"] == 65_536


def test_int8_covers_the_experts_and_spares_the_router(run, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT_PROMPT)
    flags = ("--data", tmp_path / "text.txt", "--out", tmp_path / "int8", "--dtype", "float32", "--json")
    assert "layer_0.mlp.experts.linear[0]" in {
        layer["layer"] for layer in run("quantize", "--ckpt", FIXTURES / "qwen3_5_moe", *flags).json["layers"]
    }
    model, expected = load(tmp_path / "int8"), recorded("qwen3_5_moe")
    assert [weights(model)[f"layer_0.mlp.{name}.w"].dtype for name in ("experts.linear", "router")] == [
        np.int8,
        np.float32,
    ]
    assert error(jax.jit(lambda module: module(expected["token_ids"]))(model.module), expected["logits"]) < 0.1


def test_a_tower_of_another_width_and_a_sliver_of_a_picture(run, copy_of):
    edit_json(
        (folder := copy_of("qwen3_5")) / "config.json",
        lambda values: values["vision_config"].update(out_hidden_size=64),
    )
    run("inspect", "--ckpt", folder).assert_refused("out_hidden_size", "decoder's width")
    with pytest.raises(InputError, match="over 200 to 1"):
        tiny("qwen3_5").embed(image=np.zeros((2, 500)))
