"""The grammars, with no model: random tokens among those allowed stand in for one."""

import functools
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from jaxmodels import InputError
from jaxmodels.inference.replies.parser import ReplyParser
from jaxmodels.inference.replies.syntax import syntax_of
from jaxmodels.inference.structured.constraint import Constraint
from jaxmodels.inference.structured.grammar import reply_grammar
from jaxmodels.inference.structured.structure import Structure
from jaxmodels.inference.structured.vocabulary import Vocabulary
from jaxmodels.inputs.text.tokenizer import Tokenizer
from tests.inference.scripted import CALLED, GEMMA_CALL, with_markers
from tests.support import FIXTURES

WORD = {"type": "string", "maxLength": 5}
STOP = {
    "type": "object",
    "properties": {"name": WORD, "next": {"anyOf": [{"$ref": "#/$defs/stop"}, {"type": "null"}]}},
    "required": ["name"],
    "additionalProperties": False,
}
PROPERTIES = {
    "port": WORD | {"minLength": 2},
    "days": {"type": "integer", "minimum": -3, "maximum": 40},
    "code": {"type": "string", "pattern": r"^[A-Z]{2}/\d$"},
    "depth": {"type": ["number", "null"], "minimum": 0, "maximum": 1},
    "metric": {"type": "boolean"},
    "unit": {"enum": ["m", "2", "", 7, None, [1, "a"], {"a": True}]},
    "when": {"anyOf": [{"type": "string", "format": "date"}, {"$ref": "#/properties/days"}]},
    "hours": {"type": "array", "items": {"$ref": "#/properties/days"}, "minItems": 1, "maxItems": 3},
    "pair": {"type": "array", "prefixItems": [WORD, {"const": 1}], "minItems": 2, "maxItems": 2},
    "route": {"allOf": [{"$ref": "#/$defs/stop"}], "description": "Ports of call"},
    "a: b": {"type": "object", "additionalProperties": {"type": "boolean"}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port", "days"], "$defs": {"stop": STOP}}
ANSWER = {"type": "object", "properties": {"at": WORD}, "required": ["at"], "additionalProperties": False}
JSON_CALL = '{"name": "tide", "arguments": {"port": "Oban", "days": 2}}'
XML_CALL = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nOban\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
WRITTEN_CALLS = {
    "gemma": GEMMA_CALL,
    "spelt gemma": GEMMA_CALL,
    "xml": XML_CALL,
    "spelt xml": XML_CALL,
    "json": f"<tool_call>\n{JSON_CALL}\n</tool_call>",
    "bare": JSON_CALL.replace("arguments", "parameters"),
}
SYNTAXES = list(WRITTEN_CALLS)


def tool(parameters=PARAMETERS, name="tide", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool(), tool(None, "tide_now")]


@functools.cache
def vocabulary_for(syntax):
    """A spelt syntax has no tokens for its markers."""
    source = {"gemma": with_markers("gemma4"), "xml": with_markers("qwen3_5"), "json": with_markers("qwen3_5")}
    folder = Path(tempfile.mkdtemp(dir=os.environ["JAXMODELS_CACHE"]))
    shutil.copy(source.get(syntax, FIXTURES / "llama") / "tokenizer.json", folder)
    thought = {"gemma": "<channel|>", "bare": ""}.get(syntax.removeprefix("spelt "), "</think>")
    (folder / "chat_template.jinja").write_text(thought + WRITTEN_CALLS[syntax])
    tokenizer = Tokenizer(folder / "tokenizer.json")
    return tokenizer, Vocabulary(tokenizer, 320, [1, 2])


class Writer:
    def __init__(self, syntax, prompt="Hi", tools=(), **options):
        self.tokenizer, vocabulary = vocabulary_for(syntax)
        structure = Structure.of(options)
        markers = syntax_of(self.tokenizer, has_tools=bool(tools))
        self.parser = ReplyParser(
            self.tokenizer, markers, self.tokenizer.encode(prompt), (), tools, is_json="schema" in options
        )
        grammar = reply_grammar(vocabulary, markers, self.parser.thought, structure, tools)
        self.constraint = Constraint(vocabulary, grammar)
        self.answer, self.reasoning, self.calls = "", "", []

    def allowed(self):
        return np.flatnonzero(np.unpackbits(~self.constraint.forbidden, bitorder="little")).tolist()

    def write(self, token):
        self.constraint.advance(token)
        delta = self.parser.read(None if token in (1, 2) else token, is_last=token in (1, 2))
        self.answer += delta.answer
        self.reasoning += delta.reasoning
        self.calls += [call["function"] for call in delta.tool_calls]

    def takes(self, text):
        try:
            for token in [*self.tokenizer.encode(text, start=False), 2]:
                self.write(token)
        except InputError:
            return False
        return True

    def at_random(self, seed):
        rng = random.Random(seed)
        closers = self.tokenizer.encode('"', start=False) + self.tokenizer.encode(":", start=False)
        for _ in range(3000):
            allowed = self.allowed()
            ways_out = [token for token in closers if token in allowed]
            token = rng.choice(ways_out if ways_out and rng.random() < 0.2 else allowed)
            self.write(token)
            if token in (1, 2) or self.parser.has_stopped:
                return self
        raise AssertionError(f"The reply does not end: {self.answer}")


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_any_allowed_tokens_make_calls_that_meet_their_schemas(syntax):
    for seed in range(12):
        parameters = PARAMETERS | {"required": list(PROPERTIES)} if seed % 2 else PARAMETERS
        tools = [tool(parameters), tool(None, "tide_now")]
        writer = Writer(syntax, "</think>", tools, tool_choice="tide" if seed % 3 else "required").at_random(seed)
        assert (writer.answer.strip(), bool(writer.calls)) == ("", True)
        for call in writer.calls:
            schema = {"tide": parameters, "tide_now": {"maxProperties": 0}}[call["name"]]
            jsonschema.validate(call["arguments"], schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_call_is_taken_as_the_family_writes_it(syntax):
    call = WRITTEN_CALLS[syntax]
    writer = Writer(syntax, tools=TOOLS, tool_choice="required")
    assert writer.takes(call)
    assert writer.calls == [CALLED]
    for wrong in ("No.", call.replace("2", "41"), call.replace("tide", "time"), call.replace("Oban", "Tobermory")):
        assert not Writer(syntax, tools=TOOLS, tool_choice="required").takes(wrong)
    assert Writer(syntax, tools=TOOLS, tool_choice="required").takes(call * 2) == (syntax != "bare")
    assert not Writer(syntax, tools=TOOLS, tool_choice="required", parallel_tool_calls=False).takes(call * 2)
    assert not Writer(syntax, tools=TOOLS, tool_choice="tide_now").takes(call)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_model_that_may_choose_answers_or_calls(syntax):
    call = WRITTEN_CALLS[syntax]
    too_many_days = call.replace("2", "41")
    strict = functools.partial(Writer, syntax, tools=[tool(strict=True)])
    assert [strict().takes(text) for text in ("At noon.", call, too_many_days)] == [True, True, False]
    assert syntax == "bare" or strict().takes(f"Let me see.\n\n{call}")
    with_schema = functools.partial(Writer, syntax, tools=TOOLS, schema=ANSWER)
    assert [with_schema().takes(text) for text in ("At noon.", '{"at": "noon"}', too_many_days)] == [False, True, True]


@pytest.mark.parametrize(
    ("syntax", "prompt", "thought", "may_think"),
    [
        ("xml", "<think>\n", "No {JSON} here\n</think>\n\n", True),
        ("spelt xml", "<think>\n", "No {JSON} here\n</think>\n\n", True),
        ("xml", "Hi", "<think>No {JSON} here</think>", True),
        ("xml", "<think>\n\n</think>\n\n", "<think>No {JSON} here</think>", False),
        ("gemma", "<|think|>Hi", "<|channel>thought\nNo {JSON} here<channel|>", True),
        ("gemma", "Hi", "<|channel>thought\nNo {JSON} here<channel|>", False),
    ],
)
def test_a_thought_is_free_and_the_schema_starts_with_the_answer(syntax, prompt, thought, may_think):
    writer = Writer(syntax, prompt, schema=ANSWER)
    assert writer.takes(thought + '{"at": "noon"}') == may_think
    if may_think:
        assert (writer.reasoning, writer.answer) == ("No {JSON} here", '{"at": "noon"}')
        assert not Writer(syntax, prompt, schema=ANSWER).takes(thought + "At noon.")
        assert not Writer(syntax, prompt, schema=ANSWER).takes(thought.partition("here")[0])


def test_markers_that_a_json_string_spells_out_stay_in_it():
    answer = json.dumps([GEMMA_CALL, "<|channel> <|tool_response>"])
    writer = Writer("spelt gemma", schema={"type": "array"})
    assert writer.takes(answer)
    assert (writer.answer, writer.calls) == (answer, [])


@pytest.mark.parametrize(
    ("syntax", "call"),
    [
        ("gemma", GEMMA_CALL.replace("port:", "depth:None,port:")),
        ("xml", XML_CALL.replace("</function>", "<parameter=depth>\nNone\n</parameter>\n</function>")),
    ],
)
def test_null_may_be_written_as_python_does(syntax, call):
    writer = Writer(syntax, tools=TOOLS, tool_choice="required")
    assert writer.takes(call)
    assert writer.calls[0]["arguments"] == CALLED["arguments"] | {"depth": None}


def test_white_space_is_bounded():
    assert Writer("bare", schema=ANSWER).takes(json.dumps({"at": "noon"}, indent=4))
    assert not Writer("bare", schema=ANSWER).takes('{\n\n"at": "noon"}')


@pytest.mark.parametrize(
    ("schema", "phrase"),
    [
        ({"type": "array", "items": {"type": "array", "uniqueItems": True}}, "it has `uniqueItems`"),
        ({"if": {}, "then": {}}, "it has `if`, `then`"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "it has `not`"),
        ({"type": "string", "format": "colour"}, "format: colour"),
        ({"type": "string", "pattern": "(?=a)b"}, "`pattern`"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "oneOf"),
        ({"$ref": "#/nowhere"}, r"`\$ref`"),
        ({"$ref": "other.json"}, r"`\$ref`"),
        ({"type": "string", "minLength": 4, "maxLength": 2}, "minLength"),
        ({"const": {1, 2}}, "not JSON"),
        ({"name": "tide", "schema": ANSWER}, "wrapped"),
        ("schema.json", "pydantic class"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(schema, phrase):
    with pytest.raises(InputError, match=phrase) as refusal:
        Structure.of({"schema": schema})
    assert "%json" not in str(refusal.value)


@pytest.mark.parametrize(
    ("syntax", "schema", "phrase"),
    [
        ("bare", {"type": "array", "uniqueItems": True}, "`uniqueItems`"),
        ("gemma", {"type": "object", "patternProperties": {"^a": WORD}}, "`patternProperties`"),
        ("gemma", {"allOf": [WORD, {"maxLength": 3}]}, "`maxLength` that `allOf`"),
        ("xml", {"type": "string", "format": "ipv6"}, "`format` ipv6"),
        ("xml", {"enum": ["a", "long"], "maxLength": 2}, "`maxLength`"),
    ],
)
def test_a_tool_that_cannot_be_enforced_is_refused_by_its_keyword(syntax, schema, phrase):
    with pytest.raises(InputError, match=f"tool tide cannot be enforced.*{phrase}"):
        Writer(syntax, tools=[tool({"properties": {"a": schema}})], tool_choice="required")


def test_a_schema_that_leads_nowhere_fails_and_does_not_end_the_reply():
    endless = {"type": "array", "prefixItems": [{"$ref": "#/$defs/a"}], "minItems": 1}
    with pytest.raises(InputError, match="cannot be enforced"):
        Writer("bare", schema=endless | {"$defs": {"a": {"$ref": "#/$defs/a"}}}).at_random(0)
