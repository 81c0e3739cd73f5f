"""Writes a Modelfile, with which Ollama prompts and samples a GGUF export as jaxmodels does.

Ollama ignores a file's Jinja template, and takes one in Go's language. That is made by rendering the model's own with a
mark for each message, which shows the text between them.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.write.gguf import architecture_of
from jaxmodels.errors import InputError
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.inputs.prompt import PromptBuilder

_MARK = "zqxmark"
_ROLES = ("system", "user", "assistant", "user", "assistant", "user")
# Ollama's names for our settings. Its defaults are not ours, so each is stated.
_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}


class _Frame(NamedTuple):
    """The text that a template puts round the messages."""

    opening: str
    """Before the first question, where there is no system prompt."""
    before_system: str
    after_system: str
    before_old_reply: str
    after_old_reply: str
    before_new_reply: str


def _chatml(before_new_reply: str) -> _Frame:
    user = "<|im_end|>\n<|im_start|>user\n"
    reply = "<|im_end|>\n<|im_start|>assistant\n"
    return _Frame("<|im_start|>user\n", "<|im_start|>system\n", user, reply, user, reply + before_new_reply)


def _gemma4(*, thinks: bool, before_new_reply: str = "") -> _Frame:
    system = "<|turn>system\n<|think|>\n" if thinks else "<|turn>system\n"
    user = "<turn|>\n<|turn>user\n"
    reply = "<turn|>\n<|turn>model\n"
    opening = system + user if thinks else "<|turn>user\n"
    return _Frame(opening, system, user, reply, user, reply + before_new_reply)


_EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
_BUILT_IN = {
    _chatml("<think>\n"): ("qwen3.5", "qwen3.5"),
    _gemma4(thinks=True): ("gemma4-small", "gemma4"),
    _gemma4(thinks=False): ("gemma4-small", "gemma4-no-thinking"),
    _gemma4(thinks=False, before_new_reply=_EMPTY_THOUGHT): ("gemma4-large", "gemma4-no-thinking"),
}
"""The renderer and parser of each format that Ollama has in its own code, which also knows the format's tools."""
_QWEN_WITHOUT_THINKING = _chatml("<think>\n\n</think>\n\n")


def modelfile(checkpoint: Checkpoint, model: str, adapter: str | None = None) -> str:
    """Takes the names of the files, which lie beside it. Raises `InputError` for a template that it cannot follow."""
    lines = [f"FROM {_path(model)}"]
    if adapter:
        if architecture_of(checkpoint) != "llama":
            raise InputError(f"Ollama applies no adapter to {checkpoint.family.name}. --to gguf merges it.")
        lines.append(f"ADAPTER {_path(adapter)}")
    lines += _prompting(checkpoint)
    settings = GenerationSettings.read(checkpoint.sidecars.generation_settings(), checkpoint.decoder_config.vocab_size)
    tokenizer = checkpoint.tokenizer
    stops = [tokenizer.token(number) for number in sorted(checkpoint.stop_ids) if tokenizer.has(number)]
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in dict.fromkeys([*stops, *settings.stop])]
    lines += [f"PARAMETER {theirs} {getattr(settings.sampling, ours):g}" for ours, theirs in _SAMPLING.items()]
    return "\n".join(lines) + "\n"


def _path(name: str) -> str:
    return _quoted(f"./{name}") if re.search(r"\s", name) else f"./{name}"


def _quoted(text: str) -> str:
    """A Modelfile has no escapes, and a checkpoint's text must not end the string and add commands of its own."""
    if '"""' in text or text.startswith('"') or text.endswith('"'):
        raise InputError(f"A Modelfile cannot hold {text!r}.")
    return f'"""{text}"""' if re.search(r'["\n\r]', text) else f'"{text}"'


def _prompting(checkpoint: Checkpoint) -> list[str]:
    frame = _frame_of(checkpoint) if checkpoint.tokenizer.template else None
    if frame and frame in _BUILT_IN:
        renderer, parser = _BUILT_IN[frame]
        return [f"RENDERER {renderer}", f"PARSER {parser}"]
    if architecture_of(checkpoint) == "gemma4":
        raise InputError("Ollama prompts every Gemma 4 in the released chat format, which is not this model's.")
    if frame is None:
        return ['TEMPLATE "{{ .Prompt }}"']
    lines = [f'TEMPLATE """{_go_template(frame)}"""']
    if frame == _QWEN_WITHOUT_THINKING:
        lines += [
            '# For tools, use the next two lines. Each request then needs "think": false to get the usual prompt.',
            "# RENDERER qwen3.5",
            "# PARSER qwen3.5",
        ]
    return lines


def _frame_of(checkpoint: Checkpoint) -> _Frame:
    opening, *between_turns = _round_messages(checkpoint, _ROLES[1:])
    before_old_reply, after_old_reply, *_, before_new_reply = between_turns
    is_regular = between_turns == [before_old_reply, after_old_reply] * 2 + [before_new_reply]
    if not is_regular or _round_messages(checkpoint, ["user"]) != [opening, before_new_reply]:
        raise InputError("The chat template does not write every turn alike.")
    try:
        before_system, after_system, *after_first_question = _round_messages(checkpoint, _ROLES)
    except InputError:  # The template takes no system prompt, so one that Ollama is given opens the first question.
        before_system, after_system, after_first_question = opening, "\n\n", between_turns
    if after_first_question != between_turns:
        raise InputError("The chat template does not put the system prompt first.")
    return _Frame(opening, before_system, after_system, before_old_reply, after_old_reply, before_new_reply)


def _round_messages(checkpoint: Checkpoint, roles: Sequence[str]) -> list[str]:
    """Returns the texts before, between and after messages of these roles."""
    tokenizer = checkpoint.tokenizer
    builder = PromptBuilder(tokenizer, checkpoint.processor(["decoder"]))
    marks = [f"{_MARK}{number}" for number in range(len(roles))]
    messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
    text = builder.render(builder.turns(messages), await_reply=True, variables={})
    if re.findall(rf"{_MARK}\d", text) != marks:
        raise InputError("The chat template drops, repeats or reorders messages.")
    if tokenizer.bos_id is not None:  # Ollama's tokenizer adds it.
        text = text.removeprefix(tokenizer.token(tokenizer.bos_id))
    return re.split(rf"{_MARK}\d", text)


def _go_template(frame: _Frame) -> str:
    # As a string literal, a text keeps its spaces, and cannot be read as an action or as the end of the template.
    text = _Frame(*(f"{{{{- {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in frame))
    lines = [
        "{{- if .System }}",
        text.before_system + "{{ .System }}" + text.after_system,
        "{{- else }}",
        text.opening,
        "{{- end }}",
        "{{- range $i, $_ := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        "{{- if $last }}" + text.before_new_reply + "{{ else }}" + text.before_old_reply + "{{ end }}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}',
        "{{- if not $last }}" + text.after_old_reply + "{{ end }}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)
