"""Tiny models that have the real markers among their tokens, and write what a test tells them to."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import jaxmodels
from jaxmodels.inference.passes import Token
from jaxmodels.inference.prefix_cache import PrefixCache
from jaxmodels.inference.session import DecodeSession
from tests.support import FIXTURES, edit_json

GEMMA_MARKERS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>')
QWEN_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TEMPLATES = {"gemma4": FIXTURES / "templates/gemma4_like.jinja", "qwen3_5": FIXTURES / "templates/qwen_like.jinja"}
PROPERTIES = {
    "port": {"type": "string", "description": "Where"},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "hours": {"type": "array", "items": {"type": "number"}},
    "extra": {"type": "object", "properties": {"a b": {"type": "string"}}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water", "parameters": SCHEMA}}]
GEMMA_CALL = '<|tool_call>call:tide{days:2,port:<|"|>Oban<|"|>}<tool_call|>'
QWEN_CALL = (
    "<tool_call>\n<function=tide>\n<parameter=days>\n2\n</parameter>\n<parameter=port>\nOban\n</parameter>\n"
    "</function>\n</tool_call>"
)
CALLED = {"name": "tide", "arguments": {"days": 2, "port": "Oban"}}


@functools.cache
def with_markers(family, template=None):
    """Returns a folder in which the markers replace the last merges. As released, only Gemma's are special tokens."""
    folder = shutil.copytree(FIXTURES / family, Path(tempfile.mkdtemp(dir=os.environ["JAXMODELS_CACHE"]), family))
    shutil.copy(template or TEMPLATES[family], folder / "chat_template.jinja")

    def add(tokenizer):
        model = tokenizer["model"]
        for marker in {"gemma4": GEMMA_MARKERS, "qwen3_5": QWEN_MARKERS}.get(family, ()):
            model["vocab"][marker] = number = model["vocab"].pop("".join(model["merges"].pop()))
            token = {"id": number, "content": marker, "special": family == "gemma4"}
            tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | token)

    edit_json(folder / "tokenizer.json", add)
    edit_json(
        folder / "config.json", lambda config: config.get("text_config", config).update(max_position_embeddings=8192)
    )
    return folder


@functools.cache
def marked_model(family, template=None):
    return jaxmodels.load(with_markers(family, template), dtype="float32", parts=["decoder"])


def script(monkeypatch, model, *texts):
    """Makes the next replies these texts, each followed by a stop token. No jitted pass runs."""
    stop = min(model._runner.checkpoint.stop_ids)
    scripts = [[*model.tokenizer.encode(text, start=False), stop] for text in texts]
    tokens = []

    def prefill_chunks(self, session, prompts, *_):
        tokens[:] = scripts.pop(0)
        session.history[0] = list(prompts[0].token_ids[:-1])
        yield

    monkeypatch.setattr(DecodeSession, "reserve", lambda self, length: None)
    monkeypatch.setattr(PrefixCache, "restore", lambda *_: None)
    monkeypatch.setattr(PrefixCache, "prefill_chunks", prefill_chunks)
    monkeypatch.setattr(PrefixCache, "keep", lambda *_: None)
    monkeypatch.setattr(DecodeSession, "decode", lambda self, *_: {0: [Token(tokens.pop(0), -1.0, [])]})
