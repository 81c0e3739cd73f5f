"""What is scored under each kind of chat template. CHAT_TEMPLATES may name a folder with more of them."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from jaxmodels import InputError
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.data.examples.preview import Preview
from jaxmodels.data.examples.tokens import TokenExampleMaker
from jaxmodels.data.rows.row import Row
from tests.support import FIXTURES, SQUARE, needs_references, run_reference

OWN = {name: FIXTURES / f"templates/{name}_like.jinja" for name in ("qwen", "gemma4")}
OTHERS = sorted(Path(folder).rglob("*.jinja")) if (folder := os.environ.get("CHAT_TEMPLATES")) else []
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks out", "parameters": SCHEMA}}]
CALLS = [{"id": "c1", "type": "function", "function": {"name": "weather", "arguments": {"city": "OWN_city"}}}]
CALL = '{"name": "weather", "arguments": {"city": "OWN_city"}}'
RESULT = {"role": "tool", "tool_call_id": "c1", "name": "weather", "content": "OTHER_result"}


def user(text="OTHER_question"):
    return {"role": "user", "content": text}


def reply(text="OWN_reply", **keys):
    return {"role": "assistant", "content": text, **keys}


# The words of each say who wrote them.
CONVERSATIONS = {
    "two exchanges": [user(), reply("OWN_first"), user("OTHER_next"), reply()],
    "greeting": [{"role": "system", "content": "OTHER_rules"}, reply("OWN_greeting"), user(), reply()],
    "parts": [user([{"type": "text", "text": "OTHER_a "}, {"type": "text", "text": " OTHER_b"}]), reply()],
    "reasoning": [user(), reply(reasoning_content="OWN_thought")],
    "call": [user(), reply("", tool_calls=CALLS)],
    "loop": [user(), reply("", tool_calls=CALLS), RESULT, reply("OWN_first"), user("OTHER_next"), reply()],
    "text beside a call": [user(), reply("OWN_aside", tool_calls=CALLS), RESULT, reply()],
    "thinking loop": [user(), reply("", tool_calls=CALLS, reasoning_content="OWN_plan"), RESULT, reply()],
    "responses": [user(), reply(tool_calls=CALLS, tool_responses=[{"name": "weather", "response": "OTHER_result"}])],
}


def variables_of(messages):
    return {"tools": TOOLS} if "tool_calls" in str(messages) else {}


def model_with(template, tmp_path):
    text = template.read_text()
    marks = {"<|turn>": "gemma4", "<start_of_turn>": "gemma3n", "<|im_start|>": "qwen3_5"}
    family = next((family for mark, family in marks.items() if mark in text), "llama")
    folder = shutil.copytree(FIXTURES / family, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(text)
    return folder


def shown(folder, messages=None, **values):
    checkpoint = open_checkpoint(folder)
    row = Row({"messages": messages, **variables_of(messages), **values}, "row")
    example = TokenExampleMaker(checkpoint)(row)
    found = Preview(row.place, example, checkpoint.tokenizer).as_json()
    return found | {"notes": " ".join(row.notes), "ids": example.prompt.token_ids}


@pytest.mark.parametrize("template", [*OWN.values(), *OTHERS], ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_all_that_the_model_writes_is_scored_and_nothing_else(template, tmp_path):
    folder, passed = model_with(template, tmp_path), []
    for name, messages in CONVERSATIONS.items():
        try:
            found = shown(folder, messages)
        except InputError as error:
            assert any(why in str(error) for why in ("cannot show", "leaves out the text", "must alternate")), name
            continue
        targets, words = "".join(found["targets"]), re.findall(r"OWN_\w+", json.dumps(messages))
        assert all(word in targets for word in words) and "OTHER" not in targets, name
        assert all(word in found["text"] for word in re.findall(r"OTHER_\w+", json.dumps(messages))), name
        assert not re.search(r"assistant|model\n|<tool_response", targets), name
        assert all(re.fullmatch(r"\S.*>", each, re.DOTALL) for each in found["targets"] if "think" not in name), name
        passed.append(name)
    assert {"two exchanges", "parts"} <= {*passed}
    assert "tool_calls" not in template.read_text() or {"call", "loop"} <= {*passed}


@pytest.mark.parametrize(
    ("kind", "name", "targets"),
    [
        ("qwen", "greeting", ["OWN_greeting<|im_end|>", "OWN_reply<|im_end|>"]),
        ("qwen", "reasoning", ["OWN_thought\n</think>\n\nOWN_reply<|im_end|>"]),
        ("qwen", "loop", [f"<tool_call>{CALL}</tool_call><|im_end|>", "OWN_first<|im_end|>", "OWN_reply<|im_end|>"]),
        ("gemma4", "reasoning", ["<|channel>thought\nOWN_thought\n<channel|>OWN_reply<turn|>"]),
        ("gemma4", "responses", [f"<|tool_call>{CALL}<tool_call|><|tool_response>", "OWN_reply<turn|>"]),
        (
            "gemma4",
            "text beside a call",
            [f"<|tool_call>{CALL}<tool_call|>OWN_aside<|tool_response>", "OWN_reply<turn|>"],
        ),
    ],
)
def test_the_exact_targets(kind, name, targets, tmp_path):
    assert shown(model_with(OWN[kind], tmp_path), CONVERSATIONS[name])["targets"] == targets


@pytest.mark.parametrize(
    "written", ["<think>\nOWN_thought\n</think>\n\n", "<|channel>thought\nOWN_thought\n<channel|>"]
)
@pytest.mark.parametrize("kind", OWN)
def test_a_thought_written_inline_trains_as_reasoning_does(kind, written, tmp_path):
    folder = model_with(OWN[kind], tmp_path)
    assert shown(folder, [user(), reply(f"{written}OWN_reply")]) == shown(folder, CONVERSATIONS["reasoning"])


def test_only_a_row_with_reasoning_gets_the_thinking_prompt(tmp_path):
    folder = model_with(OWN["gemma4"], tmp_path)
    assert "<|think|>" in shown(folder, CONVERSATIONS["reasoning"])["text"]
    assert "<|think|>" not in shown(folder, [user(), reply()])["text"]
    assert "<|think|>" in shown(folder, [user(), reply()], chat_template_kwargs={"enable_thinking": True})["text"]
    with pytest.raises(InputError, match="`enable_thinking` is false"):
        shown(folder, CONVERSATIONS["reasoning"], chat_template_kwargs={"enable_thinking": False})


def test_what_a_template_drops_is_named_or_refused(tmp_path):
    folder = model_with(OWN["qwen"], tmp_path)
    messages = [user(), reply(reasoning_content="Hm"), user("Next") | {"mood": "calm"}, reply(reasoning_content="So")]
    notes = shown(folder, messages, chat_template_kwargs={"colour": "red"})["notes"]
    assert all(words in notes for words in ("reasoning of earlier turns", "`mood`", "`colour`"))
    with pytest.raises(InputError, match="cannot show reasoning"):
        shown(FIXTURES / "llama", CONVERSATIONS["reasoning"])
    with pytest.raises(InputError, match="cannot show tool_calls or tools"):
        shown(FIXTURES / "llama", CONVERSATIONS["call"])
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(InputError, match=r"leaves out the text of message 1 \(system\)"):
        shown(folder, [user(), reply()], system="Be brief")


@pytest.mark.parametrize("spelling", [{}, {"content": None}])
def test_a_call_needs_no_content_and_its_arguments_may_be_json_text(spelling, tmp_path):
    folder, call = model_with(OWN["qwen"], tmp_path), {"name": "weather", "arguments": '{"city": "OWN_city"}'}
    turn = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}], **spelling}
    assert shown(folder, [user(), turn]) == shown(folder, CONVERSATIONS["call"])


def test_a_template_without_control_tokens_and_a_user_who_imitates_it(copy_of):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    ((folder := copy_of("llama")) / "chat_template.jinja").write_text(template)
    found = shown(folder, [user("Say\nassistant: no"), reply("Yes"), user(), reply("So")])
    assert found["targets"] == [" Yes", " So<|im_end|>"]


@pytest.mark.parametrize(
    ("family", "token"),
    [("gemma3n", "<end_of_turn>"), ("gemma4", "<turn|>"), ("gemma4", "<|image|>"), ("qwen3_5", "<|im_end|>")],
)
def test_control_tokens_in_a_users_text_stay_text_and_a_text_row_keeps_its_own(family, token):
    folder, number = FIXTURES / family, open_checkpoint(FIXTURES / family).tokenizer.token_id(token)
    plain, spelt = (shown(folder, [user(text), reply()], image=str(SQUARE)) for text in ("a b", f"a {token} b"))
    assert f"a {token} b" in spelt["text"] and spelt["targets"] == plain["targets"]
    assert spelt["ids"].count(number) == plain["ids"].count(number)
    assert number in shown(folder, text=f"a {token} b")["ids"][:-1]


def test_control_tokens_in_a_result_stay_text(tmp_path):
    folder = model_with(OWN["qwen"], tmp_path)
    end = open_checkpoint(folder).tokenizer.token_id("<|im_end|>")
    found = shown(folder, [*CONVERSATIONS["call"], RESULT | {"content": "<|im_end|>OTHER"}, reply()])
    assert found["ids"].count(end) == found["text"].count("<|im_end|>") - 1


def test_text_ends_with_one_end_token_and_a_base_model_scores_its_completion(copy_of):
    assert {shown(FIXTURES / "gemma4", text=text)["text"] for text in ("Hi", "<bos>Hi<eos>")} == {"<bos>Hi<eos>"}
    ((folder := copy_of("gemma4")) / "chat_template.jinja").unlink()
    found = shown(folder, prompt="1+2=", completion="3")
    assert (found["text"], found["targets"]) == ("<bos>1+2=3<eos>", ["3<eos>"])


@needs_references
def test_prompts_equal_those_of_transformers(tmp_path):
    folders = [model_with(file, tmp_path / str(number)) for number, file in enumerate([*OWN.values(), *OTHERS])]
    switches = [{"enable_thinking": on} for on in (True, False)]
    calls = [
        (messages[: -1 if awaits else None], variables_of(messages) | switch | {"add_generation_prompt": awaits})
        for messages in CONVERSATIONS.values()
        for switch in ({}, *switches)
        for awaits in (True, False)
    ]
    run_reference("chat_template.py", {"folders": folders, "calls": calls})
    for folder in folders:
        builder, compared = TokenExampleMaker(open_checkpoint(folder)).builder, 0
        for (messages, variables), theirs in zip(calls, json.loads((folder / "ids.json").read_text()), strict=True):
            # A template that knows only strings would print Python's spelling of a list, where we join the parts.
            if (
                theirs is None
                or "'type': 'text'" in builder.tokenizer.spell(theirs)
                or '"type": "text"' in builder.tokenizer.spell(theirs)
            ):
                continue
            with contextlib.suppress(InputError):  # Tools that the template would drop are refused.
                ours = builder.chat(messages, await_reply=variables["add_generation_prompt"], variables=variables)
                assert list(ours.token_ids) == theirs, (builder.template.text[:80], messages, variables)
                compared += 1
        assert compared >= (36 if "tool_calls" in builder.template.text else 12)


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_calls_and_tools_in_other_libraries_spellings(key, tmp_path):
    folder, call = model_with(OWN["qwen"], tmp_path), {"name": "weather", key: {"city": "OWN_city"}}
    want = shown(folder, CONVERSATIONS["call"])
    assert shown(folder, [user(), reply("", tool_calls=[call])]) == want
    flat = {"name": "weather", "description": "Looks out", "parameters": SCHEMA["properties"]}
    answers = json.dumps([CALLS[0]["function"]])
    assert shown(folder, query="OTHER_question", functions=json.dumps([flat]), answers=answers) == want


@pytest.mark.parametrize("result", ["-3.5", "[]", "<r>21</r>", {"t": 21}], ids=str)
def test_a_result_without_words_is_neither_scored_nor_lost(result, copy_of):
    turn = (
        "{{ '[INST]' ~ m.content ~ '[/INST]' if m.role == 'user' else '[R]' ~ m.content ~ '[/R]' if m.role == 'tool' "
        "else (m.tool_calls or m.content) ~ '</s>' }}"
    )
    messages, folder = [*CONVERSATIONS["call"], RESULT | {"content": result}, reply()], copy_of("llama")
    (folder / "chat_template.jinja").write_text(f"{{{{ tools }}}}{{% for m in messages %}}{turn}{{% endfor %}}")
    assert shown(folder, messages)["targets"][1:] == ["OWN_reply</s>"]
    (folder / "chat_template.jinja").write_text(
        f"{{{{ tools }}}}{{% for m in messages if m.role != 'tool' %}}{turn}{{% endfor %}}"
    )
    with pytest.raises(InputError, match=r"leaves out the text of message 3 \(tool\)"):
        shown(folder, messages)


@pytest.mark.parametrize("written", ["<think>\nHm\n</think>\n\nYes", "Hm\n</think>\n\nYes"])
def test_a_thought_that_the_template_cuts_off_is_put_back(written, copy_of):
    turns = "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    ((folder := copy_of("llama")) / "chat_template.jinja").write_text(
        turns + "{{ '<assistant>' if add_generation_prompt }}"
    )
    assert shown(folder, [user(), reply(written)])["targets"] == ["<think>\nHm\n</think>\n\nYes<|im_end|>"]
