"""Ollama prompts an export as we do, and runs it. Its tests need OLLAMA to name the program."""

import contextlib
import json
import os
import shutil
import socket
import string
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.exporting.ollama import modelfile
from jaxmodels.inputs.prompt import PromptBuilder
from tests.exporting.test_gguf_adapter import wider
from tests.support import FIXTURES, edit_json

OLLAMA = os.environ.get("OLLAMA")
_MORE = sorted(Path(os.environ["CHAT_TEMPLATES"]).glob("*.jinja")) if "CHAT_TEMPLATES" in os.environ else []
TEMPLATES = {file.stem: file.read_text() for file in [*(FIXTURES / "templates").glob("*.jinja"), *_MORE]}
TEMPLATES["default system prompt"] = """\
{% if messages[0].role != 'system' %}{{ 'Say \"\"\"{{ .Hi }}\"\"\"\\\\ \\n' }}{% endif %}
{% for turn in messages %}{{ ' [' ~ turn.role ~ '] ' ~ turn.content ~ '\\n' }}{% endfor %}{{ ' [assistant] ' }}"""
TURNS = [
    {"role": role, "content": content}
    for role, content in [("system", "Be brief."), ("user", "Hi\nthere"), ("assistant", "Ho."), ("user", "Why?")]
]


def needs_ollama(test):
    return pytest.mark.reference(pytest.mark.skipif(not OLLAMA, reason="OLLAMA names Ollama's program")(test))


def with_template(model, folder, text):
    shutil.copytree(model, folder)
    (folder / "chat_template.jinja").write_text(text)
    return folder


def test_the_modelfile_has_every_stop_and_our_sampling(copy_of):
    settings = {"eos_token_id": [9], "stop_strings": ["\nUser:"], "do_sample": True, "temperature": 0.5, "top_k": 7}
    edit_json((folder := copy_of("llama")) / "generation_config.json", lambda values: values.update(settings))
    model = open_checkpoint(folder)
    assert modelfile(model, "my model.gguf").partition("\n")[0] == 'FROM "./my model.gguf"'
    assert modelfile(model, "a.gguf").split("\nPARAMETER ")[1:] == [
        *(f'stop "{model.tokenizer.token(number)}"' for number in (2, 9)),
        *('stop """\nUser:"""', "temperature 0.5", "top_k 7", "top_p 1", "min_p 0", "repeat_penalty 1\n"),
    ]


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("gemma4_like", "RENDERER gemma4-small\nPARSER gemma4-no-thinking"),
        ("qwen_like", r'{{- if $last }}{{- "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n" }}'),
    ],
)
def test_the_modelfile_follows_the_chat_template(tmp_path, template, wanted):
    family = "gemma4" if template == "gemma4_like" else "qwen3_5"
    folder = with_template(FIXTURES / family, tmp_path / "model", TEMPLATES[template])
    assert wanted in modelfile(open_checkpoint(folder), "model.gguf")


def test_what_ollama_would_run_wrongly_gets_no_modelfile(tmp_path):
    model = open_checkpoint(with_template(FIXTURES / "gemma4", tmp_path / "model", TEMPLATES["qwen_like"]))
    with pytest.raises(jaxmodels.InputError, match="released chat format"):
        modelfile(model, "model.gguf")
    with pytest.raises(jaxmodels.InputError, match="applies no adapter"):
        modelfile(model, "base.gguf", "adapter.gguf")


def test_a_template_that_go_cannot_follow_gets_no_modelfile(run, tmp_path):
    numbered = "{% for turn in messages %}{{ loop.index }}. {{ turn.content }}{% endfor %}"
    folder = with_template(FIXTURES / "llama", tmp_path / "model", numbered)
    outcome = run("export", "--ckpt", folder, "--to", "gguf", "--out", tmp_path / "out", "--json")
    assert outcome.json["modelfile"] is None and "does not write every turn alike" in outcome.err
    assert "ollama" not in (tmp_path / "out/README.md").read_text()


class Server:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        self.environment = {"HOME": home, "OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": "1", "PATH": os.defpath}

    def ask(self, path, body=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.host}/api/{path}", body and json.dumps(body).encode(), timeout=300) as reply:
            return json.load(reply)

    def create(self, folder):
        subprocess.run([OLLAMA, "create", "mine", "-f", "Modelfile"], cwd=folder, env=self.environment, check=True)

    def chat(self, messages, **more):
        options = {"num_predict": 1, "num_thread": 1, "num_ctx": 256}
        return self.ask("chat", {"model": "mine", "messages": messages, "stream": False, "options": options, **more})


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """It listens on loopback, with its cloud features off."""
    server = Server(tmp_path_factory.mktemp("ollama"))
    with subprocess.Popen([OLLAMA, "serve"], env=server.environment) as process:
        try:
            for _ in range(600):
                with contextlib.suppress(OSError):
                    server.ask("version")
                    break
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


@needs_ollama
@pytest.mark.parametrize("template", TEMPLATES)
def test_ollama_renders_our_prompt(ollama, wide, tmp_path, template):
    model = open_checkpoint(folder := with_template(wide, tmp_path / "model", TEMPLATES[template]))
    ollama.create(jaxmodels.export(folder, to="gguf", out=tmp_path / "out"))
    builder = PromptBuilder(model.tokenizer, model.processor(["decoder"]))
    bos = model.tokenizer.special_tokens["bos_token"]
    for turns in (TURNS, TURNS[:2], TURNS[1:], TURNS[3:]):
        theirs = ollama.chat(turns, truncate=False, _debug_render_only=True)["_debug_info"]["rendered_template"]
        ours = builder.render(builder.turns(turns), True, {})
        assert theirs.removeprefix("<bos>").removeprefix(bos) == ours.removeprefix(bos)


def assert_same_first_token(ollama, source, tolerance):
    ours = jaxmodels.load(source, dtype="float32", parts=["decoder"]).generate(TURNS, max_new_tokens=1, temperature=0)
    # It gives no probabilities with a token that is no UTF-8, so a schema picks one that is.
    theirs = ollama.chat(TURNS, logprobs=True, top_logprobs=1, format={"enum": [1]})
    assert theirs["prompt_eval_count"] == len(ours.prompt_token_ids)
    assert theirs["logprobs"][0]["top_logprobs"][0]["logprob"] == pytest.approx(ours.logprobs[0], abs=tolerance)
    return ours.logprobs[0]


def as_gemmas_own(tokenizer):
    """Ollama takes Gemma 4's kind of tokenizer for granted, and the fixture has GPT-2's."""
    special = [token["content"] for token in tokenizer["added_tokens"]]
    letters = ["\u2581", "\n", "er", *string.ascii_lowercase]
    tokens = [*special[:5], *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    tokens += [f"<unused{number}>" for number in range(len(tokens), 313)] + special[5:]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer["model"] = {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": ["e r"]}
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
    tokenizer["pre_tokenizer"] = None
    tokenizer["decoder"] = {"type": "ByteFallback"}


@needs_ollama
@pytest.mark.parametrize("family", ["llama", "gemma4", "gemma3n", "qwen3_5"])
def test_ollama_runs_the_file(ollama, tmp_path, family):
    source = wider(family, tmp_path / "model")
    if family == "gemma4":
        edit_json(source / "tokenizer.json", as_gemmas_own)
    out = jaxmodels.export(source, to="gguf", type="q4_0", out=tmp_path / "out", gap_tokens=0)
    ollama.create(out)
    assert_same_first_token(ollama, out, 0.05)  # It rounds the activations beside quantised weights.


@needs_ollama
def test_ollama_runs_the_adapter(ollama, wide, shaken, tmp_path):
    out = jaxmodels.export(folder := shaken(wide), to="gguf-lora", out=tmp_path / "out")
    jaxmodels.export(wide, to="gguf", out=out / "base.gguf", dtype="float32")
    ollama.create(out)
    adapted = assert_same_first_token(ollama, folder, 0.005)  # It holds keys and values in float16.
    before = jaxmodels.load(wide, dtype="float32").generate(TURNS, max_new_tokens=1, temperature=0)
    assert abs(adapted - before.logprobs[0]) > 0.05
