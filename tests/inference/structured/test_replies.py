"""Structured replies of a model with random weights, from Python and the command line."""

import io
import json

import jsonschema
import numpy as np
import pytest
import sentencepiece

import jaxmodels
from jaxmodels import InputError
from jaxmodels.evaluation.suite import BUNDLED
from jaxmodels.inference.runner import Runner
from jaxmodels.parallel.sharding import Devices
from tests.inference.scripted import QWEN_CALL, TOOLS, marked_model, script
from tests.inference.structured.tides import Tide, calling_llama, calling_llama_folder
from tests.support import FIXTURES, TEXT_PROMPT, tiny, write_rows

STOP = {
    "type": "object",
    "properties": {"é": {"type": "string", "maxLength": 4}, "h": {"type": "integer", "minimum": 0, "maximum": 23}},
    "required": ["é", "h"],
    "additionalProperties": False,
}
NESTED = {
    "type": "object",
    "properties": {
        "via": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
        "sea": {"enum": ["the Minch", "海", None]},
    },
    "required": ["via", "sea"],
    "additionalProperties": False,
    "$defs": {"stop": STOP},
}
TIDE_TOOL = {"name": "tide", "parameters": Tide.model_json_schema()}


def sentencepiece_model(folder):
    """With Llama 2's settings, under which a text starts with a space."""
    settings = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "character_coverage": 0.99}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=BUNDLED / "text.txt", model_prefix=folder / "tokenizer", **settings)
    return folder / "tokenizer.model"


def pieces_with_byte_fallback(folder):
    """A tokenizer.json of the kind that the Gemmas have."""
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["{", '"'], ['"', ":"], ['"', ","], ["▁", '"'], ["}", "]"]]
    pieces = ["<pad>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*'▁the{}]":,éaiMn', *map("".join, merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": pieces[number], "special": True, **flags} for number in range(3)],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": [*decoders, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder / "tokenizer.json"


def byte_level(folder):
    return FIXTURES / "llama/tokenizer.json"


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer_in", [byte_level, pieces_with_byte_fallback, sentencepiece_model])
def test_200_hot_replies_meet_a_nested_schema(tmp_path, tokenizer_in):
    model = jaxmodels.load(FIXTURES / "llama", dtype="float32", tokenizer=tokenizer_in(tmp_path))
    options = {"schema": NESTED, "temperature": 2, "max_new_tokens": 900, "batch_size": 32}
    replies = model.generate_batch(["Hi"] * 200, raw=True, **options)
    validator = jsonschema.Draft202012Validator(NESTED)
    assert sum(validator.is_valid(reply.parsed) for reply in replies) == 200
    assert len({reply.text for reply in replies}) == 200
    assert {reply.parsed["sea"] for reply in replies} == {"the Minch", "海", None}
    assert not any("\ufffd" in reply.text for reply in replies)


def test_a_pydantic_class_comes_back_and_no_stop_string_cuts_it():
    reply = tiny("llama").generate(TEXT_PROMPT, schema=Tide, stop=[":"])
    assert reply.parsed == Tide.model_validate_json(reply.text)
    assert "".join(tiny("llama").stream(TEXT_PROMPT, schema=Tide)) == reply.text
    assert tiny("llama").chat().send(TEXT_PROMPT, schema=Tide).parsed == reply.parsed


def test_a_reply_that_is_cut_short_is_never_parsed():
    # Any digits make an integer, so only the reason tells that this one is not whole.
    schema = {"type": "integer", "minimum": 10**9}
    reply = tiny("llama").generate(TEXT_PROMPT, schema=schema, max_new_tokens=4)
    assert (reply.text.strip().isdigit(), reply.finish_reason) == (True, "length")
    with pytest.raises(InputError, match="cut short after 4 tokens"):
        _ = reply.parsed


def test_a_constraint_changes_no_other_row_and_nor_does_its_failure():
    model = tiny("llama")
    runner, options = model._runner, {"temperature": 1, "max_new_tokens": 20}
    endless = {"type": "array", "prefixItems": [{"$ref": "#/$defs/a"}], "minItems": 1}
    endless["$defs"] = {"a": {"$ref": "#/$defs/a"}}
    prompt = runner.prompt(TEXT_PROMPT)
    free, held, failing = (
        runner.generation(prompt, options | more) for more in ({}, {"schema": Tide}, {"schema": endless})
    )
    engine = runner.engine(4)
    engine.waiting.extend([free, held, failing])
    while engine.waiting or engine.running:
        list(engine.step())
    assert free.reply.token_ids == model.generate(TEXT_PROMPT, **options).token_ids
    assert held.reply.token_ids == model.generate(TEXT_PROMPT, schema=Tide, **options).token_ids
    assert "cannot be enforced" in str(failing.error)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mesh"), [("llama", "data=2,tensor=2"), ("gemma4", None)])
def test_schemas_and_ranked_prompts_equal_one_devices(family, mesh):
    """With no mesh, this is pmap. Gemma 4 has a sliding window, and layers that prefill skips."""
    one_device = tiny(family)._runner
    several = Runner(one_device.checkpoint, np.dtype("float32"), ["decoder"], Devices.choose(mesh, not mesh, None))
    prompt = one_device.prompt(TEXT_PROMPT)
    options = {"schema": Tide, "temperature": 0, "max_new_tokens": 12}
    ranking = several.generation(prompt, options)
    ranking.ranks_prompt = True
    _, reply = several.replies([several.generation(one_device.prompt("Hi"), {"max_new_tokens": 3}), ranking], 2, 2)
    assert reply.token_ids == tiny(family).generate(TEXT_PROMPT, **options).token_ids
    (scores,) = one_device.session(1).score([prompt])
    np.testing.assert_allclose([token.logprob for token in ranking.ranked_prompt], scores.logprobs, atol=1e-4)


def test_without_parallel_calls_a_reply_ends_with_its_first(monkeypatch):
    script(monkeypatch, model := marked_model("qwen3_5"), *[f"{QWEN_CALL}\n{QWEN_CALL}"] * 2)
    replies = [model.generate("Hi", tools=TOOLS, parallel_tool_calls=parallel) for parallel in (True, False)]
    assert [(len(reply.tool_calls), reply.finish_reason) for reply in replies] == [(2, "stop"), (1, "stop")]


def test_the_commands_take_a_schema(run, tmp_path, monkeypatch):
    (schema := tmp_path / "schema.json").write_text(json.dumps(Tide.model_json_schema()))
    model = ("--ckpt", FIXTURES / "llama", "--dtype", "float32")
    expected = tiny("llama").generate("Hi", schema=Tide).text
    assert run("generate", *model, "--schema", schema, "--prompt", "Hi", "--json").json["text"] == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    assert run("chat", *model, "--schema", schema).out == f"{expected}\n"

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}])
    files = ("--data", rows, "--out", out := tmp_path / "out.jsonl")
    assert run("generate", *model, "--schema", schema, *files, "--json").json["cut_replies"] == 0
    assert json.loads(out.read_text())["text"] == expected
    run("generate", *model, "--json-mode", *files).assert_refused("no reply of this model, with these options")

    cut = run("generate", *model, "--json-mode", "--prompt", "Hi", "--max-new-tokens", 3)
    assert cut.out.lstrip().startswith("{")
    assert "not valid: it was cut short after 3 tokens" in cut.err


def test_a_bad_demand_is_refused_before_the_model_is_opened(run, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "array", "uniqueItems": true}')
    (tools := tmp_path / "tools.json").write_text(json.dumps([TIDE_TOOL]))
    command = ("generate", "--ckpt", tmp_path / "absent", "--prompt", "Hi")
    run(*command, "--schema", schema).assert_refused("`uniqueItems`")
    run(*command, "--schema", schema, "--json-mode").assert_refused("not both")
    run(*command, "--tool-choice", "required").assert_refused("there are no tools")
    run(*command, "--tools", tools, "--tool-choice", "time").assert_refused("no tool 'time'", "from tide")


def test_a_chat_calls_the_named_tool_and_takes_its_result(run, tmp_path, monkeypatch):
    (tools := tmp_path / "tools.json").write_text(json.dumps([{"name": "time"}, TIDE_TOOL]))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n/result 12:40\n"))
    flags = ("--dtype", "float32", "--tools", tools, "--tool-choice", "tide", "--json")
    called, answered = run("chat", "--ckpt", calling_llama_folder(), *flags).json["replies"]
    (call,) = called["tool_calls"]
    assert call["function"]["name"] == "tide"
    Tide.model_validate(call["function"]["arguments"])
    assert "tool\n12:40" in calling_llama().tokenizer.spell(answered["prompt_token_ids"])
    assert not answered["tool_calls"]
