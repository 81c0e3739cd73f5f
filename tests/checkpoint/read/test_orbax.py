"""Trees that Orbax itself and DeepMind's package write, here and behind a URL."""

import io
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import sentencepiece

import jaxmodels
from jaxmodels.evaluation.suite import BUNDLED
from jaxmodels.inputs.text.template import ChatTemplate
from jaxmodels.models.gemma3n import GEMMA3N
from tests.support import FIXTURES, SQUARE, assert_same_weights, edit_json, edit_tensors, error, tiny

NATIVE, CONFIG = FIXTURES / "format_1/orbax", FIXTURES / "gemma4/config.json"


def load(source, **options):
    return jaxmodels.load(source, dtype="float32", config=CONFIG, **options)


@pytest.fixture
def tree():
    with ocp.StandardCheckpointer() as checkpointer:
        return jax.tree.map(np.asarray, checkpointer.restore(NATIVE))


def save(path, tree, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, tree)
    return path


@pytest.mark.parametrize("options", [{"use_zarr3": True}, {"use_ocdbt": False}])
def test_other_stores_and_bounds_saved_as_scalars(tmp_path, tree, options):
    if options.get("use_zarr3"):
        tree = jax.tree.map(lambda leaf: leaf if leaf.ndim else float(leaf), tree)
    assert_same_weights(load(save(tmp_path / "tree", tree, **options)), tiny("gemma4"))


def test_a_gemma4_fine_tune_from_deepminds_package(tmp_path, tree):
    for layer in range(4):
        tree[f"layer_{layer}"]["mlp"] = {name: each["w"] for name, each in tree[f"layer_{layer}"]["mlp"].items()}
    assert_same_weights(load(save(tmp_path / "tree", tree)), tiny("gemma4"))


def test_gemma3n_from_deepminds_package_gives_its_logits():
    folder = FIXTURES / "gemma_package"
    model = jaxmodels.load(folder / "tree", config=folder / "config.json", dtype="float32")
    expected = np.load(folder / "expected.npz")
    assert (
        error(jax.jit(lambda module, ids: module(ids))(model.module, expected["token_ids"]), expected["logits"]) < 5e-5
    )


def test_a_url_with_deepminds_sentencepiece_tokenizer_beside_it(tmp_path, tree):
    """file:// takes the code path of gs://."""
    media = ["<|image>", "<|image|>", "<image|>"]
    (tmp_path / "tokenizers").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        input=BUNDLED / "text.txt",
        model_writer=(model := io.BytesIO()),
        **{"vocab_size": 320, "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "minloglevel": 2},
        **{"add_dummy_prefix": False, "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        user_defined_symbols=["<turn|>", "<|turn>", "\n", *media],
        **{"model_type": "bpe", "bos_piece": "<bos>", "eos_piece": "<eos>"},
    )
    (tmp_path / "tokenizers/tokenizer_gemma4.model").write_bytes(model.getvalue())
    folder = save(tmp_path / "checkpoints/tiny", tree)
    edit_json(
        config := shutil.copy(CONFIG, tmp_path / "c.json"),
        lambda each: each.update(boi_token_id=7, image_token_id=8, eoi_token_id=9),
    )
    shutil.copy(FIXTURES / "gemma4/processor_config.json", folder)

    remote = jaxmodels.load(folder.as_uri(), config=config.as_uri(), dtype="float32")
    assert_same_weights(remote, tiny("gemma4"))
    ids = remote.generate(" The river ", image=SQUARE, max_new_tokens=1).prompt_token_ids
    spelt = "".join(map(remote.tokenizer.token, ids)).replace("\u2581", " ")
    assert spelt == f"<bos><|turn>user\n<|image>{'<|image|>' * 64}<image|>The river<turn|>\n<|turn>model\n"
    assert ids[0] == 2
    assert remote.tokenizer.decode(remote.tokenizer.encode("The river")) == "The river"


def test_gemma3ns_own_template_puts_a_system_message_in_the_first_turn():
    messages = [{"role": role, "content": role.upper()} for role in ("system", "user", "assistant")]
    text = ChatTemplate(GEMMA3N.default_template, "").render(messages)
    assert (
        text == "<bos><start_of_turn>user\nSYSTEM\n\nUSER<end_of_turn>\n<start_of_turn>model\nASSISTANT<end_of_turn>\n"
    )


def test_safetensors_behind_a_url_are_fetched_again_once_changed(run, copy_of):
    folder = copy_of("llama")
    assert run("inspect", "--ckpt", folder.as_uri(), "--json").json["missing"] == []
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    assert run("inspect", "--ckpt", folder.as_uri(), "--json").json["missing"] == ["model.norm.weight"]
    run("inspect", "--ckpt", (folder / "absent").as_uri()).assert_refused("nothing at")


def truncate_data(folder):
    largest = max((folder / "ocdbt.process_0/d").iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:5000])


DAMAGE = {
    "no metadata": lambda folder: (folder / "_METADATA").unlink(),
    "cut metadata": lambda folder: (folder / "_METADATA").write_text('{"tree_metadata": {'),
    "no manifest": lambda folder: (folder / "manifest.ocdbt").unlink(),
    "no data": lambda folder: shutil.rmtree(folder / "ocdbt.process_0"),
    "cut data": truncate_data,
    "uncommitted": lambda folder: edit_json(
        folder / "_CHECKPOINT_METADATA", lambda each: each.pop("commit_timestamp_nsecs")
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_half_written_folder(run, tmp_path, damage):
    DAMAGE[damage](folder := shutil.copytree(NATIVE, tmp_path / "tree"))
    run("convert", "--ckpt", folder, "--to", "orbax", "--out", tmp_path / "out").assert_refused(folder, "half-written")
    assert list(tmp_path.iterdir()) == [folder]


Q_PROJ = "model.vision_tower.encoder.layers.1.self_attn.q_proj"
BAD_RANGES = {
    "missing": (lambda tensors: tensors.pop(f"{Q_PROJ}.output_max"), f"lacks the tensor {Q_PROJ}.output_max"),
    "upside down": (
        lambda tensors: tensors[f"{Q_PROJ}.input_min"].fill(9),
        "q_einsum.clip_input of layer 1 runs from 9",
    ),
    "nan": (lambda tensors: tensors[f"{Q_PROJ}.input_max"].fill(np.nan), "to nan"),
    "unequal copies": (lambda tensors: tensors[f"{Q_PROJ[:-6]}v_proj.input_min"].fill(-7), "v_proj.input_min differ"),
}


@pytest.mark.parametrize("fault", BAD_RANGES)
def test_a_bad_range(run, copy_of, tmp_path, fault):
    change, phrase = BAD_RANGES[fault]
    edit_tensors(folder := copy_of("gemma4"), change)
    run("embed", "--ckpt", folder, "--image", SQUARE, "--out", tmp_path / "x.npy").assert_refused(phrase)
