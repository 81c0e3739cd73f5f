"""`--add-tokens`: the ids and first rows of new tokens, their training, and their way to other libraries."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmodels
from jaxmodels.checkpoint.read.new_tokens import with_new_tokens
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32
from jaxmodels.checkpoint.write.merge import merged_variables
from jaxmodels.errors import InputError
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.model_defaults import fit_to_model
from jaxmodels.training.trainable import make_trainable
from tests.support import (
    FIXTURES,
    edit_json,
    edit_tensors,
    error,
    folder_of,
    needs_references,
    run_reference,
    write_rows,
)
from tests.training.rig import Rig, assert_same_gradients, chat, in_small_chunks, with_noise_for_steps

TOKENS = ["<date>", "<total>"]
TEXT = "The <date> is near, and<total><date> too."
ROWS = [chat(f"Bill {number}?", "<total><date>") for number in range(4)]
USUAL = {"batch_size": 2, "sequence_length": 64, "dtype": "float32", "mesh": "data=1", "add_tokens": TOKENS}
EMBEDDING = "embedder.input_embedding"
MATRICES = (EMBEDDING, "embedder.per_layer_embeddings", "head.w")

forward = jax.jit(lambda module, ids: module(ids))


def ids_and_logits(folder, **options):
    model = jaxmodels.load(folder, dtype="float32", parts=["decoder"], **options)
    ids = model.tokenizer.encode(TEXT, start=False)
    return ids, np.asarray(forward(model.module, np.array([ids]))[0])


def matrices(checkpoint):
    sources = merged_variables(checkpoint)
    return {name: sources[name].read(FLOAT32) for name in MATRICES if name in sources}


def with_reserved_tokens(folder):
    """Turns the last two merged pieces into Gemma's `<unusedN>`, and returns their ids."""
    ids = []

    def reserve(file):
        model = file["model"]
        for number in range(2):
            piece = "".join(model["merges"].pop())
            ids.insert(0, model["vocab"].pop(piece))
            model["vocab"][f"<unused{number}>"] = ids[0]

    edit_json(folder / "tokenizer.json", reserve)
    return ids


def tied(folder):
    """The file keeps its copy of the head, as some writers do."""
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]}))
    return folder


@pytest.fixture
def shaken(tmp_path, monkeypatch):
    """Makes runs whose one step adds noise to all that is trained, which compiles nothing."""

    def shaken(base, name="run", **settings):
        with_noise_for_steps(monkeypatch)
        data = write_rows(tmp_path / "rows.jsonl", ROWS)
        return jaxmodels.finetune(base, data=data, out=tmp_path / name, steps=1, **USUAL | settings).out

    return shaken


@pytest.mark.parametrize("rows_apart", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3n", "gemma4"])
def test_a_new_row_starts_at_the_mean_of_its_old_spelling(family, rows_apart):
    base = open_checkpoint(FIXTURES / family)
    model = with_new_tokens(base, TOKENS, rows_apart=rows_apart)
    assert [model.tokenizer.encode(token, start=False) for token in TOKENS] == [[320], [321]]
    assert model.tokenizer.decode(model.tokenizer.encode(TEXT)) == TEXT
    # Qwen3.5 has rows to spare.
    assert model.decoder_config.vocab_size - base.decoder_config.vocab_size == (0 if family == "qwen3_5" else 2)
    new_matrices = matrices(model)
    for name, old in matrices(base).items():
        means = [old[base.tokenizer.encode(token, start=False)].mean(axis=0) for token in TOKENS]
        later_rows = old[322:] if family == "qwen3_5" else old[320:]
        np.testing.assert_array_equal(new_matrices[name], np.concatenate([old[:320], means, later_rows]))


def test_the_ids_of_gemma_3ns_towers_move_up_with_their_tokens():
    base = open_checkpoint(FIXTURES / "gemma3n")
    model = with_new_tokens(base, TOKENS, rows_apart=True)

    def markers(checkpoint):
        config = checkpoint.full_config
        towers = (config.vision.tokens, config.audio.tokens)
        ids = [(tower.first_id, tower.begin, tower.placeholder_id, tower.end) for tower in towers]
        return [checkpoint.tokenizer.token(token_id) for token_id in np.ravel(ids).tolist()]

    assert markers(model) == markers(base)
    assert model.full_config.vision.tokens.first_id == 322


def test_reserved_tokens_are_taken_before_the_vocabulary_grows(copy_of):
    folder = copy_of("gemma3n")
    reserved = with_reserved_tokens(folder)
    base = open_checkpoint(folder)
    model = with_new_tokens(base, TOKENS, rows_apart=True)
    assert [model.tokenizer.token_id(token) for token in TOKENS] == reserved
    assert model.settings == base.settings
    with (folder / "chat_template.jinja").open("a") as template:
        template.write("<unused1>")
    model = with_new_tokens(open_checkpoint(folder), TOKENS, rows_apart=True)
    assert [model.tokenizer.token_id(token) for token in TOKENS] == [reserved[1], 320]


def test_an_id_that_only_the_tokenizers_settings_list_is_not_spare(copy_of):
    folder = copy_of("qwen3_5")
    listed = {"added_tokens_decoder": {"320": {"content": "<|audio_pad|>", "special": True}}}
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(listed))
    tokenizer = with_new_tokens(open_checkpoint(folder), TOKENS, rows_apart=True).tokenizer
    assert tokenizer.encode("<|audio_pad|><date><total>") == [320, 321, 322]


@pytest.mark.parametrize(
    ("family", "settings", "phrase"),
    [
        ("llama", {"add_tokens": "<a>,,<b>"}, "empty token"),
        ("llama", {"add_tokens": "<a>,<a>"}, "<a> more than once"),
        ("llama", {"add_tokens": "<|im_end|>"}, "already"),
        ("llama", {"add_tokens": "<a><|im_end|>"}, "control tokens"),
        ("gemma4", {"add_tokens": "<a>", "train": "vision"}, "Add decoder to --train"),
        ("sapiens2", {"add_tokens": "<a>"}, "no language model"),
        ("unitok", {"add_tokens": "<a>"}, "no language model"),
    ],
)
def test_bad_tokens_are_refused(family, settings, phrase):
    with pytest.raises(InputError, match=phrase):
        fit_to_model(open_checkpoint(folder_of(family)), TrainingConfig.of(steps=1, **settings))


def test_a_token_is_written_as_it_was_given_or_refused():
    """Which of the two depends on the version of tokenizers."""
    try:
        model = with_new_tokens(open_checkpoint(FIXTURES / "llama"), ["<café>"], rows_apart=True)
    except InputError as refusal:
        assert "Spell it in ASCII" in str(refusal)
    else:
        assert model.tokenizer.decode([320]) == "<café>"


def test_a_sentencepiece_model_is_refused_with_the_cure(tmp_path):
    import sentencepiece

    options = {"model_prefix": str(tmp_path / "tokenizer"), "vocab_size": 22, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a river", "a date"]), minloglevel=2, **options)
    checkpoint = open_checkpoint(FIXTURES / "llama", tokenizer=tmp_path / "tokenizer.model")
    with pytest.raises(InputError, match=r"tokenizer\.json with --tokenizer"):
        with_new_tokens(checkpoint, TOKENS, rows_apart=True)


def test_lora_trains_only_the_new_rows_of_the_matrices():
    config = TrainingConfig.of(steps=1, lora_rank=2, quant="int8", add_tokens=TOKENS)
    model = make_trainable(*fit_to_model(open_checkpoint(FIXTURES / "gemma4"), config), {})
    others = {name: model.sources[name].shape[0] for name in model.trained if ".lora_" not in name}
    assert others == {f"{EMBEDDING}_tokens.rows": 2, "embedder.per_layer_embeddings_tokens.rows": 2}


def test_a_run_learns_its_tokens_resumes_and_writes_them(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    settings = USUAL | {"data": data, "steps": 30, "lora_rank": 2, "learning_rate": 0.03, "save_every": 15}
    whole = jaxmodels.finetune(FIXTURES / "llama", out=tmp_path / "run", **settings)
    shutil.rmtree(tmp_path / "run/checkpoints/30")
    resumed = jaxmodels.finetune(FIXTURES / "llama", out=tmp_path / "run", **settings)
    assert resumed.losses[-15:] == whole.losses[15:]
    reply = jaxmodels.load(whole.out, dtype="float32").generate("Bill 1?", max_new_tokens=2, temperature=0)
    assert (list(reply.token_ids), reply.text) == ([321, 320], "<total><date>")


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_later_run_keeps_the_tokens_and_may_add_more(shaken, lora_rank):
    first = shaken(FIXTURES / "llama", "first", lora_rank=lora_rank)
    second = shaken(first, "second", add_tokens=())
    rows = [matrices(open_checkpoint(run))[EMBEDDING] for run in (first, second)]
    assert (rows[0][320:] != rows[1][320:]).all()
    assert (rows[0][:320] == rows[1][:320]).all() == bool(lora_rank)

    grown = with_new_tokens(open_checkpoint(second), ["<date>s"], rows_apart=bool(lora_rank))
    np.testing.assert_array_equal(matrices(grown)[EMBEDDING][:322], rows[1])
    third = open_checkpoint(shaken(second, "third", add_tokens="<vendor>"))
    assert third.tokenizer.encode("<date><total><vendor>") == [320, 321, 322]
    assert len(matrices(third)["head.w"]) == 323


@pytest.mark.parametrize("to", ["safetensors", "peft", "gguf"])
def test_an_export_opens_as_the_run_does(shaken, copy_of, to, tmp_path):
    run = shaken(tied(copy_of("llama")), lora_rank=2)
    ids, logits = ids_and_logits(run)
    exported_ids, exported = ids_and_logits(jaxmodels.export(run, to=to, out=tmp_path / to, dtype="float32"))
    assert exported_ids == ids
    assert error(exported, logits) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["int8", "int4", "gguf", "on loading"])
def test_a_quantised_base_grows_and_stays_quantised(shaken, stored, tmp_path):
    base = FIXTURES / ("gemma4" if stored == "gguf" else "llama")  # A GGUF block needs rows of a multiple of 32.
    settings = {}
    if stored == "gguf":
        base = jaxmodels.export(base, to="gguf", type="q8_0", out=tmp_path / "base", gap_tokens=0)
    elif stored == "on loading":
        settings = {"quant": "int8"}
    else:
        data = write_rows(tmp_path / "calibration.jsonl", ROWS)
        jaxmodels.quantize(base, data=data, out=tmp_path / "base", bits=int(stored[-1]), dtype="float32")
        base = tmp_path / "base"
    run = shaken(base, lora_rank=2, **settings)
    module = jaxmodels.load(run).module
    assert module.embedder.input_embedding.dtype.itemsize == 1
    merged = jaxmodels.export(run, to="safetensors", out=tmp_path / "merged", dtype="float32")
    # A CPU multiplies an int8 weight by activations of 16 bits.
    assert error(ids_and_logits(merged)[1], ids_and_logits(run)[1]) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_the_new_rows_get_one_devices_gradients_on_a_mesh(family, monkeypatch):
    in_small_chunks(monkeypatch)
    # Four tokens leave a vocabulary that the mesh can split.
    rig = Rig(family, ROWS, train="decoder", lora_rank=2, add_tokens=[*TOKENS, "<a>", "<b>"])
    on_one_device = rig.gradients(Devices.choose("data=1", False, 8))
    assert all(gradient[:2].all() for name, gradient in on_one_device[1].items() if name.endswith("_tokens.rows"))
    assert_same_gradients(rig.gradients(Devices.choose("data=2,fsdp=2,tensor=2", False, 8)), on_one_device, 1e-4)


def test_an_adapter_cannot_move_the_ids_of_gemma_3ns_towers(shaken, tmp_path):
    with pytest.raises(InputError, match=r"moved the ids.*--to safetensors"):
        jaxmodels.export(shaken(FIXTURES / "gemma3n", lora_rank=2), to="peft", out=tmp_path / "adapter")


def test_rows_that_do_not_fit_an_adapters_ids_are_refused(shaken, tmp_path):
    adapter = jaxmodels.export(shaken(FIXTURES / "llama", lora_rank=2), to="peft", out=tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["trainable_token_indices"] == {"model.embed_tokens": [320, 321], "lm_head": [320, 321]}
    assert max(map(len, load_file(adapter / "adapter_model.safetensors").values())) < 320
    for ids in ([320], [320, 320], [320, 999]):
        edit_json(adapter / "adapter_config.json", lambda config, ids=ids: config.update(trainable_token_indices=ids))
        with pytest.raises(InputError, match="do not fit its `trainable_token_indices`"):
            open_checkpoint(adapter)


def assert_references_agree(jobs, tmp_path):
    """Each job has a `folder` for the references, and the checkpoint `ours` that must give the same results."""
    jobs = [job | {"text": TEXT, "out": tmp_path / f"{number}.npz"} for number, job in enumerate(jobs)]
    run_reference("new_tokens.py", jobs)
    for job in jobs:
        theirs = np.load(job["out"])
        ids, logits = ids_and_logits(job["ours"])
        assert (theirs["ids"].tolist(), theirs["text"]) == (ids, TEXT), job
        assert error(logits, theirs["logits"]) < 1e-4, job


def export_jobs(run):
    """Compares the run with both its exports, and PEFT's reading of the adapter with ours."""
    merged = jaxmodels.export(run, to="safetensors", out=f"{run}-merged", dtype="float32")
    adapter = jaxmodels.export(run, to="peft", out=f"{run}-adapter")
    return [{"folder": merged, "ours": run}, {"folder": adapter, "ours": run}, {"folder": adapter, "ours": adapter}]


def peft_job(base, ids, folder):
    lora = {"r": 2, "target_modules": ["q_proj"], "trainable_token_indices": ids}
    return {"folder": folder, "ours": folder, "base": base, "tokens": TOKENS, "lora": lora}


@needs_references
def test_transformers_and_peft_agree_on_llama(shaken, copy_of, tmp_path):
    jobs = []
    for name, base in {"untied": FIXTURES / "llama", "tied": tied(copy_of("llama"))}.items():
        jobs += export_jobs(shaken(base, name, lora_rank=2))
        # PEFT saves the whole of a matrix that has grown.
        jobs.append(peft_job(base, [320, 321], tmp_path / f"{name}-theirs"))
    assert_references_agree(jobs, tmp_path)


@needs_references
@pytest.mark.sweep
def test_transformers_and_peft_agree_on_the_other_families(shaken, copy_of, tmp_path):
    reserving = copy_of("gemma3n")
    with_reserved_tokens(reserving)
    jobs = [peft_job(FIXTURES / "qwen3_5", [5, 320], tmp_path / "theirs")]
    for base in (FIXTURES / "qwen3_5", FIXTURES / "gemma4", FIXTURES / "gemma4_unified", reserving):
        jobs += export_jobs(shaken(base, f"{base.name}-run", lora_rank=2))
    run = shaken(FIXTURES / "gemma3n", "full")
    jobs.append({"folder": jaxmodels.export(run, to="safetensors", out=tmp_path / "all", dtype="float32"), "ours": run})
    assert_references_agree(jobs, tmp_path)
