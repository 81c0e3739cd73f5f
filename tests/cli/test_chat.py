import io
import json

import pytest

from tests.support import FIXTURES, SQUARE, tiny

FLAGS = ("--dtype", "float32", "--max-new-tokens", 4, "--temperature", 0)


@pytest.fixture
def chat(run, monkeypatch):
    def chat(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return run("chat", "--ckpt", FIXTURES / "gemma4", *FLAGS, *flags)

    return chat


def test_turns_attachments_and_starting_again(chat):
    outcome = chat(
        f"/image '{SQUARE}'\n/audio absent.wav\nWhat is\\\nthis?\n\nWhy?\n/new\nHi\n/quit\nunread\n", "--json"
    )
    options, conversation = {"max_new_tokens": 4, "temperature": 0}, tiny("gemma4").chat()
    expected = [conversation.send("What is\nthis?", image=SQUARE, **options), conversation.send("Why?", **options)]
    expected.append(tiny("gemma4").generate("Hi", **options))
    for reply, want in zip(json.loads(outcome.out)["replies"], expected, strict=True):
        assert (reply["prompt_token_ids"], reply["token_ids"]) == (want.prompt_token_ids, want.token_ids)
    assert "absent.wav does not exist" in outcome.err


def test_replies_alone_go_to_stdout(chat):
    outcome = chat("/help\nHi\n")
    assert outcome.out == tiny("gemma4").generate("Hi", max_new_tokens=4, temperature=0).text + "\n"
    assert outcome.err.count("/new starts again") == 2
    assert outcome.status == 0


@pytest.mark.parametrize(
    ("typed", "phrase"),
    [
        ("/image absent.png\n", "absent.png does not exist"),
        ("a " * 9000, "context"),
        ("/typo\n", "no command /typo"),
        (f"/image {SQUARE}\n", "never sent"),
    ],
    ids=["attachment", "long", "command", "unsent"],
)
def test_a_script_learns_of_a_failure_from_the_exit_status(chat, typed, phrase):
    outcome = chat(typed, "--json")
    assert (outcome.status, json.loads(outcome.out)) == (2, {"replies": []})
    assert phrase in outcome.err


def test_list_says_what_is_cached(run, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--HuggingFaceTB--SmolLM2-135M-Instruct"
    for folder in ("refs", "snapshots/abc"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    (repository / "snapshots/abc/config.json").write_text(json.dumps({}))
    assert not run("list", "--json").json["models"]["smollm2"]["cached"]
    (repository / "snapshots/abc/model.safetensors").symlink_to(FIXTURES / "llama/model.safetensors")
    models = run("list", "--json").json["models"]
    assert models["smollm2"] | {"repository": ""} == {
        **{"repository": "", "parameters": 134_515_008, "licence": "Apache 2.0", "cached": True}
    }
    assert not models["gemma3n"]["cached"] and "gated" in models["gemma3n"]["licence"]
