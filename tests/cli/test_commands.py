import subprocess
import sys

import numpy as np
import pytest

from tests.support import FIXTURES, LISTINGS, SQUARE, TEXT_PROMPT, edit_tensors, recorded, tiny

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
