"""Preprocessing, the towers and the decoder's hidden states, for the user's own `jit`, `grad` and `vmap`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jaxmodels
from jaxmodels import InputError
from jaxmodels.inputs.prompt import user_turn
from tests.support import CLIP, FAMILIES, SQUARE, TALL, VIDEO, WIDE, error, folder_of, recorded, tiny, traced

TOLERANCE = 5e-5
TEXTS = ["Where does the river rise, and where does it end?", "Hi", "One two three."]
SHORT_CLIP = (np.random.default_rng(0).normal(0, 0.1, 4000), 16_000)
PICTURE_PROMPT = [user_turn("What?", image=[WIDE])]


def cases(every, *, in_ci):
    """Each case compiles for seconds."""
    marks = (pytest.mark.slow, pytest.mark.sweep)
    return [pytest.param(each, marks=() if each in in_ci else marks) for each in every]


TOWERS = [
    *(f"{family} {kind}" for family in ("gemma4", "gemma4_unified") for kind in ("image", "audio", "video")),
    *("gemma3n image", "gemma3n audio", "qwen3_5 image", "qwen3_5 video", "sapiens2 image", "unitok image"),
    *(f"{family} text" for family in (*FAMILIES, "gemma4_moe", "unitok")),
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Inputs of each kind that differ in size, and the videos in their count of frames too."""
    short_video = tmp_path_factory.mktemp("video") / "short.gif"
    first = Image.open(TALL).convert("RGB")
    first.save(short_video, save_all=True, append_images=[first.rotate(180)], duration=500)
    return {"image": [SQUARE, WIDE, TALL], "audio": [SHORT_CLIP, CLIP], "video": [short_video, VIDEO], "text": TEXTS}


def own_tokens(features):
    return [np.asarray(values)[np.asarray(mask)] for values, mask in zip(*features, strict=True)]


@pytest.mark.parametrize(
    "case", cases(TOWERS, in_ci=["gemma4 audio", "qwen3_5 video", "sapiens2 image", "unitok text", "llama text"])
)
def test_a_padded_batch_gives_each_input_the_features_that_it_has_alone(case, sources):
    family, kind = case.split()
    model = tiny(family)
    alone = [model.embed(**{kind: source}) for source in sources[kind]]
    features = jax.jit(jaxmodels.features)(model.module, model.preprocess(**{kind: sources[kind]}))
    listed = model.embed(**{kind: sources[kind]})
    assert not np.asarray(features.values)[~np.asarray(features.mask)].any()
    for index, want in enumerate(alone):
        tokens = np.atleast_2d(want)
        assert own_tokens(features)[index].shape == tokens.shape
        assert error(own_tokens(features)[index], tokens) < TOLERANCE
        assert error(features.mean()[index], tokens.mean(axis=0)) < TOLERANCE
        assert error(features.last()[index], tokens[-1]) < TOLERANCE
        np.testing.assert_array_equal(listed[index], want, strict=True)


@pytest.mark.parametrize("case", cases([*TOWERS, "gemma4 prompt", "qwen3_5 prompt"], in_ci=["qwen3_5 image"]))
def test_the_gradients_of_each_input_under_vmap_sum_to_the_batchs(case, sources):
    family, kind = case.split()
    model = tiny(family)
    inputs = model.preprocess(**{kind: (sources | {"prompt": [PICTURE_PROMPT, "Hi"]})[kind]})
    graph, parameters, rest = nnx.split(model.module, nnx.Param, ...)

    def loss(parameters, inputs):
        pooled = jaxmodels.features(nnx.merge(graph, parameters, rest), inputs).mean()
        return (pooled * jnp.cos(jnp.arange(pooled.shape[-1]))).sum()

    whole = jax.jit(jax.grad(loss))(parameters, inputs)
    each = jax.jit(jax.vmap(jax.grad(loss), in_axes=(None, 0)))(parameters, inputs)
    chex.assert_tree_all_finite((whole, each))
    summed = np.concatenate([np.asarray(leaf).sum(axis=0).ravel() for leaf in jax.tree.leaves(each)])
    assert error(summed, np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(whole)])) < 1e-4
    towers = {"audio": "audio_encoder", "text": "text_encoder" if family == "unitok" else "layer_0"}
    reached = whole.get(towers.get(kind, "vision_encoder")) or whole["embedder"]  # 12B has no audio tower.
    assert any(np.any(leaf) for leaf in jax.tree.leaves(reached))


def test_a_gradient_reaches_the_pixels_through_unitoks_codes():
    model = tiny("unitok")
    pictures = model.preprocess(image=SQUARE)

    def similarity(pixels):
        return jaxmodels.features(model.module, pictures.replace(values=pixels)).mean()[0, 0]

    assert np.abs(jax.jit(jax.grad(similarity))(pictures.values)).max() > 1e-6


@pytest.mark.parametrize("family", cases(FAMILIES, in_ci=["llama"]))
def test_hidden_states_are_those_of_transformers(family):
    module, trace = tiny(family).module, traced(family)
    ids = trace["decoder/ids"]
    *layers, _ = (f"decoder/{name}" for name in trace["decoder/layers"])
    for depth, name in enumerate(layers, 1):
        states = jaxmodels.hidden_states(module, ids, layer=depth)
        rows = trace[f"{name}/rows"]
        in_first_stream = rows < len(ids)  # Gemma 3n has four.
        assert in_first_stream.any()
        assert error(np.asarray(states)[rows[in_first_stream]], trace[name][in_first_stream]) < TOLERANCE
    embeddings = module.embedder.embed(ids, module.dtype)
    assert error(jaxmodels.hidden_states(module, ids, layer=0), embeddings) < TOLERANCE
    logits = module.logits(jaxmodels.hidden_states(module, recorded(family)["token_ids"]))
    assert error(logits, recorded(family)["logits"]) < TOLERANCE
    with pytest.raises(InputError, match=f"up to {len(layers) + 1} or -1"):
        jaxmodels.hidden_states(module, ids, layer=len(layers) + 2)


@pytest.mark.parametrize("family", cases(["gemma3n", "gemma4", "gemma4_unified", "qwen3_5"], in_ci=["qwen3_5"]))
def test_a_module_takes_a_batch_with_media_and_gives_transformers_log_probabilities(family):
    model, expected = tiny(family), recorded(family)
    clips = [CLIP] if "audio" in model.parts else []
    batch = model.preprocess(prompt=["Hi", [user_turn("What do they share?", image=[SQUARE, WIDE], audio=clips)]])
    prompt = expected["media.prompt_token_ids"]
    assert batch.tokens[1, batch.positions[1] >= 0].tolist() == prompt.tolist()
    logits = jax.jit(lambda module, batch: module(batch))(model.module, batch)
    logprobs = jax.nn.log_softmax(logits[1, len(prompt) - 1])
    assert logprobs[expected["media.token_ids"][0]] == pytest.approx(expected["media.logprobs"][0], abs=TOLERANCE)


def test_every_token_of_a_text_is_read_and_all_but_the_first_are_targets():
    model = tiny("llama")
    batch = model.preprocess(text=TEXTS, length=48)
    for row, text in enumerate(TEXTS):
        ids = model.tokenizer.encode(text)
        assert batch.tokens[row, batch.positions[row] >= 0].tolist() == ids
        assert batch.targets[row, batch.mask[row]].tolist() == ids[1:]
    logits = jax.jit(jax.vmap(model.module))(batch)
    want = np.take_along_axis(jax.nn.log_softmax(logits), batch.targets[..., None], axis=-1)[..., 0] * batch.mask
    each = jax.jit(jax.vmap(jaxmodels.token_logprobs, in_axes=(None, 0)))(model.module, batch)
    assert error(each, want) < TOLERANCE


def test_a_conversation_that_ends_with_a_reply_awaits_no_other():
    model = tiny("llama")
    question = [{"role": "user", "content": "Hi"}]
    batch = model.preprocess(prompt=[question, [*question, {"role": "assistant", "content": "Hello"}]])
    asked, answered = (model.tokenizer.spell(batch.tokens[row, batch.positions[row] >= 0]) for row in range(2))
    assert answered.startswith(f"{asked}Hello")
    assert answered.count("assistant") == asked.count("assistant") == 1
    np.testing.assert_equal(model.preprocess(prompt=question).tokens, model.preprocess(prompt="Hi").tokens)


@pytest.mark.parametrize("family", ["gemma3n", "gemma4", "qwen3_5"])
def test_a_placeholder_without_its_medium_is_refused_where_it_can_be_seen(family):
    model = tiny(family)
    module, batch = model.module, model.preprocess(prompt=[PICTURE_PROMPT])
    marker = model.tokenizer.token(module.config.placeholder_ids[0])
    without_towers = jaxmodels.load(folder_of(family), parts=["decoder"])
    for call in (
        lambda: module(batch.tokens),
        lambda: without_towers.module(jnp.asarray(batch.tokens), batch.positions),
        lambda: jax.jit(lambda module: module(batch.tokens.tolist()))(module),
        lambda: jaxmodels.hidden_states(module, batch.tokens),
        lambda: jaxmodels.token_logprobs(module, batch._replace(media={}, soft_token_indices={})),
        lambda: model.embed(text=f"Look: {marker}"),
        lambda: model.preprocess(text=[marker]),
        lambda: model.batch([{"text": f"Look: {marker}"}]),
    ):
        with pytest.raises(InputError, match="a placeholder for a picture"):
            call()
    with pytest.raises(InputError, match="no vision tower"):
        without_towers.module(batch)
    assert jax.eval_shape(module, batch.tokens).shape[:2] == batch.tokens.shape


def test_embed_pools_a_list_in_its_order_and_in_batches():
    model = tiny("llama")
    tokens = model.embed(text=TEXTS)
    assert [len(each) for each in tokens] == [len(model.tokenizer.encode(text)) for text in TEXTS]
    assert error(model.embed(text=TEXTS * 7, pool="last", batch_size=2), [each[-1] for each in tokens] * 7) < TOLERANCE
    np.testing.assert_array_equal(model.embed(text=TEXTS[1], pool="mean"), tokens[1].mean(axis=0), strict=True)


def test_a_stack_of_pictures_is_a_list_and_a_clips_pair_is_not():
    stack = np.stack([np.asarray(Image.open(SQUARE).convert("RGB"))] * 2)
    pictures = tiny("sapiens2").preprocess(image=stack)
    np.testing.assert_equal(pictures.values[1:], tiny("sapiens2").preprocess(image=SQUARE).values)
    assert jax.eval_shape(tiny("sapiens2").module, pictures).shape[0] == 2
    assert len(tiny("gemma4").preprocess(audio=SHORT_CLIP).values) == 1
    assert len(tiny("gemma4").preprocess(audio=(CLIP, CLIP)).values) == 2
    assert len(tiny("gemma4").preprocess(audio=iter([CLIP] * 3)).values) == 3


def test_inputs_may_share_a_picture_that_pillow_has_not_read_yet(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (600, 600, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "noise.png")
    with Image.open(tmp_path / "noise.png") as picture:
        shared = tiny("sapiens2").preprocess(image=[picture] * 4)
    np.testing.assert_equal(shared.values, tiny("sapiens2").preprocess(image=[pixels] * 4).values)


def test_bad_inputs_are_refused_with_their_place():
    gemma, llama = tiny("gemma4"), tiny("llama")
    pictures = gemma.preprocess(image=SQUARE)
    tower_alone = jaxmodels.load(folder_of("gemma4"), parts=["vision"])
    for call, phrase in [
        (lambda: gemma.embed(image=[SQUARE, "absent.png"]), r"image\[1\]: The image absent.png does not exist"),
        (lambda: gemma.embed(image=[]), "is empty"),
        (lambda: gemma.embed(text=["Hi", 3]), r"text\[1\]: .* Give a string"),
        (lambda: gemma.embed(text="Hi", pool="max"), "mean or last"),
        (lambda: gemma.preprocess(image=SQUARE, text="Hi"), "exactly one"),
        (lambda: gemma.preprocess(image=SQUARE, length=8), "Leave it out"),
        (lambda: llama.preprocess(text=TEXTS, length=8), r"text\[0\]: .* `length` is 8"),
        (lambda: llama.embed(text="a " * 2000), "context is 1024"),
        (lambda: llama.module([[5, 320]]), r"token at \[0, 1\] is 320"),
        (lambda: llama.module(np.zeros((1, 4))), "Give ids"),
        (lambda: gemma.module(pictures), "jaxmodels.features"),
        (lambda: jaxmodels.features(gemma, pictures), "`module`"),
        (lambda: jaxmodels.features(gemma.module, pictures.values), "model.preprocess"),
        (lambda: jaxmodels.features(llama.module, pictures), "no vision tower"),
        (lambda: jaxmodels.features(tower_alone.module, gemma.preprocess(text="Hi")), "decoder part was not loaded"),
        (lambda: tower_alone.embed(text="Hi"), "decoder part was not loaded"),
    ]:
        with pytest.raises(InputError, match=phrase):
            call()


def test_the_command_embeds_a_text_a_file_of_them_and_a_folder_of_clips(run, tmp_path):
    llama = ("embed", "--ckpt", folder_of("llama"), "--dtype", "float32", "--out", out := tmp_path / "x.npy")
    assert run(*llama, "--text", TEXTS[0]).status == 0
    np.testing.assert_array_equal(np.load(out), tiny("llama").embed(text=TEXTS[0]), strict=True)
    (texts := tmp_path / "texts.txt").write_text("".join(f"{text}\r\n" for text in (*TEXTS, " ", "")))
    run(*llama, "--texts", texts).assert_refused("--pool")
    assert run(*llama, "--texts", texts, "--pool", "last", "--json").json["shape"] == [3, 48]
    np.testing.assert_array_equal(np.load(out), tiny("llama").embed(text=TEXTS, pool="last"))
    texts.write_text("One\n\nThree\n")
    run(*llama, "--texts", texts, "--pool", "last").assert_refused("line 2")
    texts.write_text("One\n" + "long " * 2000)
    run(*llama, "--texts", texts, "--pool", "last").assert_refused("texts.txt, line 2", "context")
    run(*llama, "--texts", texts.rename(tmp_path / "rows.jsonl"), "--pool", "last").assert_refused("has rows")
    (clips := tmp_path / "clips").mkdir()
    (clips / "a.flac").write_bytes(CLIP.read_bytes())
    gemma = ("embed", "--ckpt", folder_of("gemma4"), "--dtype", "float32", "--pool", "mean")
    assert run(*gemma, "--audio", clips, "--out", tmp_path / "out").status == 0
    assert error(np.load(tmp_path / "out/a.npy"), recorded("gemma4")["audio_features"].mean(axis=0)) < TOLERANCE
