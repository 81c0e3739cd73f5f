import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import FIXTURES, LISTINGS, SQUARE, TEXT_PROMPT, edit_tensors, recorded, tiny, write_rows

LLAMA = ("--ckpt", FIXTURES / "llama", "--dtype", "float32")
GEMMA = ("--ckpt", FIXTURES / "gemma3n", "--dtype", "float32")
MMPROJ = LISTINGS / "gemma3n-e2b-mmproj.gguf.tsv"


def test_inspect_accounts_for_the_mmproj_listing(run):
    assert run("inspect", "--ckpt", MMPROJ, "--json").json == {
        "family": "gemma3n",
        "format": "gguf",
        "parts": ["vision", "audio"],
        "tensors": 825,
        "parameters": 983_281_504,
        "missing": [],
        "unexpected": [],
        "misshapen": [],
    }


def test_inspect_lists_faults_and_succeeds(run, copy_of):
    edit_tensors(folder := copy_of("llama"), lambda tensors: tensors.update(stray=tensors.pop("model.norm.weight")))
    report = run("inspect", "--ckpt", folder, "--json").json
    assert (report["missing"], report["unexpected"]) == (["model.norm.weight"], ["stray"])


def test_a_damaged_copy_of_a_released_size_is_still_recognised(run, tmp_path):
    (file := tmp_path / "cut.tsv").write_text(MMPROJ.read_text().replace("a.blk.3.ln1.weight", "stray"))
    report = run("inspect", "--ckpt", file, "--json").json
    assert (report["missing"], report["unexpected"]) == (["a.blk.3.ln1.weight"], ["stray"])


@pytest.mark.parametrize(
    "arguments", [["--help"], ["eval", "--help"], ["inspect", *GEMMA], ["inspect", "--ckpt", MMPROJ]]
)
def test_help_and_inspect_import_no_jax(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "jaxmodels", *arguments]
    imported = [
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    ]
    assert "click" in imported
    assert not {"jax", "huggingface_hub"} & set(imported)


def test_generate_as_json_and_as_text(run):
    command = ("generate", *LLAMA, "--prompt", TEXT_PROMPT, "--max-new-tokens", 20, "--temperature", 0)
    reply, plain = run(*command, "--json").json, run(*command)
    assert reply["token_ids"] == recorded("llama")["text.token_ids"].tolist()
    assert {"text", "prompt_token_ids", "logprobs"} <= reply.keys()
    assert plain.out == reply["text"] + "\n"
    assert "--max-new-tokens" in plain.err


def test_embed(run, tmp_path):
    assert run("embed", *GEMMA, "--image", SQUARE, "--out", tmp_path / "new/x.npy", "--json").json["shape"] == [4, 32]
    np.testing.assert_allclose(
        np.load(tmp_path / "new/x.npy"), tiny("gemma3n").embed(image=SQUARE), atol=1e-6, strict=True
    )


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["inspect", "--ckpt", "gemma9"], "gemma3n-e4b"),
        (["inspect", "--ckpt", "models/absent.gguf"], "does not exist"),
        (["inspect", "--ckpt", SQUARE], "is not a"),
        (["generate", "--ckpt", "gemma3n", "--prompt", "Hi", "--dtype", "float16"], "overflow"),
        (["generate", *LLAMA, "--prompt", "Hi", "--image", SQUARE], "no vision weights"),
        (["generate", *GEMMA, "--prompt", "Hi", "--image", "absent.png"], "absent.png"),
        (["generate", *LLAMA, "--prompt", "a " * 2000], "context is 1024"),
        (["generate", *LLAMA, "--prompt", "Hi", "--top-p", 2], "--top-p"),
        (["embed", *GEMMA, "--out", "x.npy"], "exactly one"),
        (["embed", *GEMMA, "--image", SQUARE, "--out", SQUARE], "also an input"),
        (["embed", "--ckpt", MMPROJ, "--image", SQUARE, "--out", "x.npy"], "holds no values"),
        (["eval", *LLAMA, "--task", "wer"], "--data"),
        (["eval", *LLAMA, "--window", 8, "--stride", 8], "smaller --stride"),
    ],
)
def test_bad_input_exits_with_2(run, arguments, phrase):
    run(*arguments).assert_refused(phrase)


def test_no_output_replaces_a_config_that_is_given_as_a_url(run, tmp_path):
    shutil.copy(FIXTURES / "llama/config.json", config := tmp_path / "my sizes.json")
    run("eval", *LLAMA, "--config", config.as_uri(), "--out", config).assert_refused("also an input")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "../link.npy"])
@pytest.mark.parametrize("checkpoint", ["", "model.safetensors"])
@pytest.mark.parametrize("command", [["eval"], ["embed", "--image", SQUARE]], ids=lambda each: each[0])
def test_no_output_replaces_a_file_of_the_model(run, copy_of, command, checkpoint, name):
    ((folder := copy_of("gemma4")).parent / "link.npy").symlink_to(folder / "model.safetensors")
    before = (folder / name).read_bytes()
    run(*command, "--ckpt", folder / checkpoint, "--out", folder / name).assert_refused("would be lost")
    assert (folder / name).read_bytes() == before


def test_no_result_replaces_a_picture_that_the_data_names(run, tmp_path):
    picture = shutil.copy(SQUARE, tmp_path)
    data = write_rows(tmp_path / "rows.jsonl", [{"image": "square.png", "question": "What?", "answer": "A box"}])
    run("eval", *GEMMA, "--task", "exact-match", "--data", data, "--out", picture).assert_refused("would be lost")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    "arguments", [["generate", *LLAMA, "--prompt", "Hi", "--max-new-tokens", "1", "--json"], ["list"]]
)
def test_output_to_a_full_disk_is_a_plain_error(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "jaxmodels", *arguments], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("Error: Cannot write the output: No space left")
    assert "Traceback" not in done.stderr


def test_help_gives_each_commands_own_dtype(run):
    assert "default: the base's" in " ".join(run("export", "--help").out.split())
    assert all("default: bfloat16" not in run(name, "--help").out for name in ("export", "convert"))


def test_a_flag_that_has_no_effect_says_so(run):
    assert "--pmap has no effect on `inspect`" in run("inspect", *LLAMA, "--pmap").err


def test_a_url_never_becomes_a_local_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ("convert", *LLAMA, "--to", "safetensors", "--out")
    run(*command, "bucket://b/model").assert_refused("is a URL")
    assert run(*command, (tmp_path / "my model").as_uri()).status == 0
    assert [each.name for each in tmp_path.iterdir()] == ["my model"]
