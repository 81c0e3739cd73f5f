"""How each family writes its reasoning and its tool calls."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import unquote

from jaxmodels.data.rows.cells import listed
from jaxmodels.errors import InputError
from jaxmodels.files import parse_json
from jaxmodels.inputs.text.tokenizer import Tokenizer

Tools = Sequence[Mapping[str, Any]]
Call = tuple[str, dict[str, Any]]
"""A function's name and its arguments."""
Thought = Literal["open", "optional", "none"]
"""Whether a prompt has opened a thought, leaves that to the model, or has switched thinking off."""

_STRING_KEYWORDS = {"pattern", "minLength", "maxLength"}
_LIMITS_ON_TEXT = {*_STRING_KEYWORDS, "format", "enum", "const"}
GEMMA_QUOTE = '<|"|>'
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def has_type(value: Any, types: Collection[str]) -> bool:
    kind = JSON_TYPES[type(value)]
    return kind in types or (kind == "integer" and "number" in types)


def _json_or_none(text: str) -> Any:
    with contextlib.suppress(InputError):
        return parse_json(text, "the call")
    return None


def _json_call(text: str, tools: Tools) -> Call | None:
    """Reads {"name": "f", "arguments": {...}}. Llama 3 calls the arguments "parameters"."""
    call = _json_or_none(text)
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters"))
        return (call["name"], arguments) if isinstance(arguments, dict) else None
    return None


def _gemma_call(text: str, tools: Tools) -> Call | None:
    """Reads call:f{key:<|"|>text<|"|>,count:2}, which is JSON with bare keys and a quote that needs no escapes."""
    if not (call := re.fullmatch(r"\s*call:([^\s{]+)\s*(\{.*\})\s*", text, re.DOTALL)):
        return _json_call(text, tools)
    name, body = call.groups()
    json_pieces = []
    for index, piece in enumerate(body.split(GEMMA_QUOTE)):
        is_quoted = index % 2 == 1
        if is_quoted:
            json_pieces.append(json.dumps(piece))
        else:
            with_quoted_keys = re.sub(r'(?<=[{,])([^][{},:"]+):', lambda key: f"{json.dumps(key[1].strip())}:", piece)
            json_pieces.append(re.sub(r'\bNone\b(?!")', "null", with_quoted_keys))
    arguments = _json_or_none("".join(json_pieces))
    return None if arguments is None else (name, arguments)


def _xml_call(text: str, tools: Tools) -> Call | None:
    """Reads <function=f><parameter=key>value</parameter></function>. Only the tool's schema tells "2" from 2."""
    if not (call := re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", text, re.DOTALL)):
        return _json_call(text, tools)
    name, body = call.groups()
    parameter = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
    if parameter.sub("", body).strip():
        return None
    functions = (tool["function"] for tool in tools if tool["function"]["name"] == name)
    root = _field(next(functions, None), "parameters")
    objects = _alternatives([root], root)
    arguments = {}
    for key, value_text in parameter.findall(body):
        declared = [_field(schema.get("properties"), key) or schema.get("additionalProperties") for schema in objects]
        arguments[key] = _typed(value_text, _alternatives(declared, root))
    return name, arguments


def _field(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _alternatives(schemas: list[Any], root: Any) -> list[Mapping[str, Any]]:
    """Returns these schemas, with all that they combine or refer to."""
    visited: dict[int, Mapping[str, Any]] = {}
    while schemas:
        schema = schemas.pop()
        if not isinstance(schema, Mapping) or id(schema) in visited:
            continue
        visited[id(schema)] = schema
        for key in ("anyOf", "oneOf", "allOf"):
            schemas += listed(schema.get(key))
        reference = schema.get("$ref")
        if isinstance(reference, str):
            steps = (unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:])
            schemas.append(functools.reduce(_field, steps, root))
    return list(visited.values())


def _typed(text: str, schemas: Sequence[Mapping[str, Any]]) -> Any:
    """Returns a parameter's text as the JSON value that its schemas ask for."""
    spelt = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
    value = _json_or_none(spelt)
    choices = [choice for schema in schemas for choice in listed(schema.get("enum"))]
    choices += [schema["const"] for schema in schemas if "const" in schema]
    if text in choices:
        return text
    types = {str(name).lower() for schema in schemas for name in listed(schema.get("type"))}
    if not types:
        types = {JSON_TYPES.get(type(choice), "") for choice in choices}
    has_rules_for_text = any(_STRING_KEYWORDS & schema.keys() for schema in schemas)
    is_text = bool(types & {"string", "str"}) if types else has_rules_for_text
    if spelt == "null" and ("null" in types or not is_text):
        return None
    # Where a number or a certain kind of text may stand, such as "auto" or a date, digits are the number.
    strings = [schema for schema in schemas if "string" in listed(schema.get("type"))]
    takes_any_text = not strings or not all(_LIMITS_ON_TEXT & schema.keys() for schema in strings)
    if value is not None and not takes_any_text and has_type(value, types - {"string"}):
        return value
    if value is None or (is_text and value not in choices):
        return text
    return value


@dataclass(frozen=True)
class Syntax:
    """The markers that a reply may hold. The default has none."""

    thought_starts: tuple[str, ...] = ()
    thought_end: str = ""
    thought_switch: str = ""
    """What a prompt starts with when thinking is on, if the template has such a mark."""
    call_start: str = ""
    call_end: str = ""
    read_call: Callable[[str, Tools], Call | None] = _json_call
    call_form: Literal["json", "gemma", "xml"] = "json"
    """How a call is written under a grammar. `read_call` also takes JSON in place of the other two."""
    turn_end: str = ""
    """Ends a reply, even if the checkpoint does not list it as a stop token."""
    other_tokens: tuple[str, ...] = ()
    """More special tokens to keep when decoding."""
    is_plain_text: bool = False
    """Whether the markers are ordinary text, which an answer may mention."""

    @property
    def markers(self) -> tuple[str, ...]:
        named = (*self.thought_starts, self.thought_end, self.call_start, self.call_end, self.turn_end)
        return (*filter(None, named), *self.other_tokens)

    def thought_after(self, prompt_head: str, prompt_tail: str) -> Thought:
        prompt_tail = prompt_tail.rstrip()
        if prompt_tail.endswith(self.thought_starts):
            return "open"
        if not self.thought_end or prompt_tail.endswith(self.thought_end) or self.thought_switch not in prompt_head:
            return "none"
        return "optional"

    def unparsed(self) -> "Syntax":
        """Returns a syntax under which the whole reply is the answer, with these markers spelt out in it."""
        return Syntax(other_tokens=self.markers, is_plain_text=True)


_GEMMA4 = Syntax(
    thought_starts=("<|channel>thought", "<|channel>"),
    thought_end="<channel|>",
    thought_switch="<|think|>",
    call_start="<|tool_call>",
    call_end="<tool_call|>",
    read_call=_gemma_call,
    call_form="gemma",
    turn_end="<|tool_response>",
    other_tokens=(GEMMA_QUOTE,),
)


def syntax_of(tokenizer: Tokenizer, *, has_tools: bool) -> Syntax:
    """Follows the chat template and the vocabulary, since a fine-tune may speak otherwise than its family."""

    def knows(marker: str) -> bool:
        if tokenizer.token_id(marker) is not None:
            return True
        return tokenizer.template is not None and marker in tokenizer.template.text

    if knows(_GEMMA4.thought_end) or knows(_GEMMA4.call_start):
        return _GEMMA4
    syntax = Syntax(is_plain_text=True)
    if knows("</think>"):
        syntax = replace(syntax, thought_starts=("<think>",), thought_end="</think>")
    if not has_tools:
        return syntax
    if knows("<tool_call>"):
        syntax = replace(syntax, call_start="<tool_call>", call_end="</tool_call>", read_call=_xml_call)
        return replace(syntax, call_form="xml") if knows("<function=") else syntax
    # Llama 3's call has no markers: it is a JSON object that makes up the whole reply.
    return replace(syntax, call_start="{")
