"""Reasoning, tool calls and stop strings. CHAT_TEMPLATES may name a folder with more templates."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmodels
from jaxmodels.inference.replies.detokenizer import Detokenizer
from jaxmodels.inputs.text.tokenizer import Tokenizer, shared_length
from tests.inference.scripted import CALLED, GEMMA_CALL, QWEN_CALL, TEMPLATES, TOOLS, marked_model, script, with_markers
from tests.support import FIXTURES, tiny

OTHERS = sorted(Path(folder).rglob("*.jinja")) if (folder := os.environ.get("CHAT_TEMPLATES")) else []
THINKING, WITH_TOOLS = {"thinking": True}, {"tools": TOOLS}
CUT_CALL = '<|tool_call>call:tide{port:<|"|>Ob'


@pytest.mark.parametrize(
    ("family", "written", "options", "reasoning", "answer", "calls"),
    [
        ("gemma4", "<|channel>thought\nTry 3<channel|>4", THINKING, "Try 3", "4", 0),
        ("gemma4", "<|channel>thought\n<channel|>4", {}, "", "4", 0),
        ("gemma4", "<|channel>thought\nTry é", THINKING, "Try é", "", 0),
        ("gemma4", "<|channel>", THINKING, "", "", 0),
        ("gemma4", " plain <b> \n", {}, "", " plain <b> \n", 0),
        ("gemma4", "a<channel|> b", {}, "", "a b", 0),
        ("gemma4", f"{GEMMA_CALL}<|tool_response>invented", WITH_TOOLS, "", "", 1),
        ("gemma4", f"<|channel>thought\nAsk\n<channel|>Wait.{GEMMA_CALL}{GEMMA_CALL}", {}, "Ask", "Wait.", 2),
        ("gemma4", CUT_CALL, WITH_TOOLS, "", CUT_CALL, 0),
        ("gemma4", "<|tool_call>call:tide{port:}<tool_call|>", {}, "", "<|tool_call>call:tide{port:}<tool_call|>", 0),
        ("qwen3_5", "Try 3\n</think>\n\n4", THINKING, "Try 3", "4", 0),
        ("qwen3_5", "Try 3", THINKING, "Try 3", "", 0),
        ("qwen3_5", "Write <think> and </think>.", {}, "", "Write <think> and </think>.", 0),
        ("qwen3_5", "<think>\nTry 3\n</think>\n\n4", {"raw": True}, "Try 3", "4", 0),
        ("qwen3_5", f"Ask\n</think>\n\nWait.\n\n{QWEN_CALL}\n{QWEN_CALL}", THINKING | WITH_TOOLS, "Ask", "Wait.", 2),
        ("qwen3_5", f"<tool_call>\n{json.dumps(CALLED)}\n</tool_call>", WITH_TOOLS, "", "", 1),
        ("qwen3_5", QWEN_CALL, {}, "", QWEN_CALL, 0),
        ("qwen3_5", "one END two", {"stop": "END"}, "", "one ", 0),
        ("qwen3_5", "one EN", {"stop": ["END", "x"]}, "", "one EN", 0),
        ("qwen3_5", "a\nb</think>\n\nc\nd", THINKING | {"stop": "\n"}, "a\nb", "c", 0),
        ("gemma4", "one<|image>two", {"stop": "<|image>"}, "", "one", 0),
    ],
)
def test_a_reply_is_split_alike_whole_and_streamed(monkeypatch, family, written, options, reasoning, answer, calls):
    script(monkeypatch, model := marked_model(family), *[written] * 3)
    reply, deltas = model.generate("Hi", **options), list(model.stream_deltas("Hi", **options))
    assert (reply.reasoning, reply.answer, reply.finish_reason) == (reasoning, answer, "stop")
    assert [call["function"] for call in reply.tool_calls] == [CALLED] * calls
    assert len({call["id"] for call in reply.tool_calls}) == calls
    for name in ("text", "answer", "reasoning"):
        assert "".join(getattr(delta, name) for delta in deltas) == getattr(reply, name)
    assert [call for delta in deltas for call in delta.tool_calls] == reply.tool_calls
    assert "".join(model.stream("Hi", **options)) == reply.text
    assert reply.text == answer


def test_a_thought_that_is_cut_off_does_not_become_the_answer_in_a_chat(monkeypatch):
    script(monkeypatch, model := marked_model("qwen3_5"), "Let me think at length", "4")
    chat = model.chat()
    reply = chat.send("Sum?", thinking=True, max_new_tokens=3)
    assert (reply.answer, reply.finish_reason) == ("", "length")
    assert chat.messages[-1] == {"role": "assistant", "content": "", "reasoning_content": reply.reasoning}
    assert "Let" not in model.tokenizer.spell(chat.send("Well?").prompt_token_ids)


def test_a_gemma_thought_goes_back_into_the_chat_apart_from_its_answer(monkeypatch):
    script(monkeypatch, model := marked_model("gemma4"), "<|channel>thought\nTry 3<channel|>4", "5")
    chat = model.chat()
    assert chat.send("Sum?", thinking=True).text == "4"
    assert "<|turn>model\n4<turn|>" in model.tokenizer.spell(chat.send("And?").prompt_token_ids)


def family_of(template):
    text = template.read_text()
    return "gemma4" if "<|turn>" in text else "qwen3_5" if "<|im_start|>" in text else "llama"


ARGUMENTS = {
    **{"code": "007", "days": -2, "extra": {"a b": 'x:{y},"z"'}, "hours": [1.5, 2], "metric": True},
    "port": "Oban,\n  Café: None",
}


@pytest.mark.parametrize(
    "template",
    [each for each in (*TEMPLATES.values(), *OTHERS) if "tool_calls" in each.read_text()],
    ids=lambda file: f"{file.parent.name}/{file.stem}",
)
def test_a_call_as_the_template_writes_it_is_read_back_and_answered(monkeypatch, template):
    model, function = marked_model(family_of(template), template), {"name": "tide", "arguments": ARGUMENTS}
    question = {"role": "user", "content": "When?"}
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    before, after = (
        model.tokenizer.spell(model._runner.prompt(turns, request=WITH_TOOLS, await_reply=len(turns) == 1).token_ids)
        for turns in ([question], [question, call])
    )
    written = after[shared_length(before, after) :].split("<|eot_id|>")[0]
    script(monkeypatch, model, written, "At noon.")
    chat = model.chat(tools=TOOLS)
    reply = chat.send("When?")
    assert (reply.answer, [each["function"] for each in reply.tool_calls]) == ("", [function])
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "name": "tide", "content": "12:00"}
    second = chat.send([result])
    assert "12:00" in model.tokenizer.spell(second.prompt_token_ids).split("Café")[1]
    assert [each["role"] for each in chat.messages] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    ("family", "written"),
    [
        (
            "gemma4",
            '<|tool_call>call:tide{code:<|"|>007<|"|>,days:-2,extra:{a b:<|"|>x:{y},"z"<|"|>},hours:[1.5,2],'
            'metric:true,port:<|"|>Oban,\n  Café: None<|"|>}<tool_call|>',
        ),
        (
            "qwen3_5",
            "<tool_call>\n<function=tide>\n"
            + "".join(
                f"<parameter={key}>\n{json.dumps(value) if key == 'extra' else value}\n</parameter>\n"
                for key, value in ARGUMENTS.items()
            )
            + "</function>\n</tool_call>",
        ),
    ],
)
def test_arguments_keep_their_types_and_their_text(monkeypatch, family, written):
    script(monkeypatch, model := marked_model(family), written)
    assert model.generate("Hi", tools=TOOLS).tool_calls[0]["function"]["arguments"] == ARGUMENTS


@pytest.mark.parametrize(
    ("schema", "want"),
    [
        ({"$ref": "#/$defs/Level"}, "2"),
        ({"enum": ["1", "2"]}, "2"),
        ({"const": "2"}, "2"),
        ({"allOf": [{"$ref": "#/$defs/Level"}]}, "2"),
        ({"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]}, "2"),
        ({"enum": ["high", 2]}, 2),
        ({"$ref": "#/$defs/Loop"}, 2),
    ],
)
def test_a_qwen_argument_is_typed_by_its_whole_schema(monkeypatch, schema, want):
    named = {"Level": {"type": "string", "enum": ["1", "2"]}, "Loop": {"$ref": "#/$defs/Loop"}}
    parameters = {"type": "object", "properties": {"days": schema}, "$defs": named}
    script(monkeypatch, model := marked_model("qwen3_5"), QWEN_CALL)
    reply = model.generate("Hi", tools=[{"name": "tide", "parameters": parameters}])
    assert reply.tool_calls[0]["function"]["arguments"]["days"] == want


def test_reasoning_has_room_by_default(monkeypatch):
    script(monkeypatch, model := marked_model("qwen3_5"), f"{'Try 3. ' * 200}</think>4")
    assert model.generate("Hi", thinking=True).text == "4"


@pytest.mark.parametrize(
    ("written", "is_call"),
    [('{"name": "tide", "parameters": {"days": 2, "port": "Oban"}}', True), ('{"a": 1}', False), ("Use {x}", False)],
)
def test_a_llama_call_is_a_bare_object(monkeypatch, tmp_path, written, is_call):
    (template := tmp_path / "llama.jinja").write_text("{{ tools | tojson }}{{ messages | tojson }}")
    script(monkeypatch, model := marked_model("llama", template), written)
    reply = model.generate("Hi", tools=TOOLS)
    assert (reply.text, [each["function"] for each in reply.tool_calls]) == (
        ("", [CALLED]) if is_call else (written, [])
    )


def test_the_command_takes_tools_and_a_system_prompt(monkeypatch, run, tmp_path):
    written = f"<|channel>thought\nAsk<channel|>{GEMMA_CALL}"
    script(monkeypatch, model := marked_model("gemma4"), written, written)
    (tools := tmp_path / "tools.json").write_text(json.dumps([TOOLS[0]["function"]]), "utf-8-sig")
    command = ("generate", "--ckpt", with_markers("gemma4"), "--prompt", "When?", "--system", "Be brief.")
    reply = run(*command, "--tools", tools, "--json").json
    assert (reply["text"], reply["reasoning"], reply["tool_calls"][0]["function"]) == ("", "Ask", CALLED)
    assert all(each in model.tokenizer.spell(reply["prompt_token_ids"]) for each in ("Be brief.", "High water"))
    printed = run(*command, "--tools", tools)
    assert (json.loads(printed.out), printed.err) == (CALLED, "Ask\n\n")
    run(*command, "--raw").assert_refused("system prompt", "--raw")
    run(*command, "--stop", "").assert_refused("stop string is empty")
    tools.write_text('[{"description": "No name"}]')
    run(*command, "--tools", tools).assert_refused(tools, "name")


def test_what_a_template_cannot_show_is_refused():
    with pytest.raises(jaxmodels.InputError, match="cannot show tools"):
        tiny("llama").generate("Hi", tools=TOOLS)
    with pytest.raises(jaxmodels.InputError, match="system message already"):
        tiny("llama").chat("One").send("Hi", system="Two")


BYTE_LEVEL = Tokenizer(FIXTURES / "llama/tokenizer.json")
BYTE_FALLBACK = Tokenizer(FIXTURES.parents[1] / "checkpoints/gemma4-nano/tokenizer.json")


def detokenized(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return "".join(map(detokenizer.add, ids)) + detokenizer.flush()


@settings(deadline=None)
@given(st.lists(st.integers(0, 319), max_size=40), st.text())
def test_decoding_token_by_token_equals_decoding_the_whole(ids, text):
    assert detokenized(BYTE_LEVEL, ids) == BYTE_LEVEL.decode(ids)
    assert detokenized(BYTE_FALLBACK, ids := BYTE_FALLBACK.encode(text)) == BYTE_FALLBACK.decode(ids)


def test_streaming_and_stop_strings_decode_each_token_only_a_few_times(monkeypatch):
    script(monkeypatch, model := marked_model("qwen3_5"), "a café " * 400)
    decoded, decode = [], Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: (decoded.append(len(ids)), decode(self, ids))[1])
    deltas = list(model.stream_deltas("Hi", stop="END", max_new_tokens=5000))
    assert len(deltas) > 1000
    assert sum(decoded) < 6 * len(deltas)
