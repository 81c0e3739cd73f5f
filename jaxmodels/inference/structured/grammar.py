"""The grammar of a whole reply: a free thought, and then the answer or the calls."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.inference.replies.syntax import Syntax, Thought, Tools
from jaxmodels.inference.structured.arguments import GemmaArguments, XmlArguments
from jaxmodels.inference.structured.rules import Rules, either, literal
from jaxmodels.inference.structured.schemas import check_schema, moved, unenforceable
from jaxmodels.inference.structured.structure import Structure
from jaxmodels.inference.structured.vocabulary import Vocabulary

_SPACE = r"/[ \n]{1,2}/?"
_TEXT_THAT_IS_NO_OBJECT = r"/\s*[^{\s](?s:.*)/"
_LLAMA_CALL_TAG = "<|python_tag|>"
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}

_Function = tuple[str, Mapping[str, Any]]
"""A name, and the schema that its arguments are held to."""


def reply_grammar(vocabulary: Vocabulary, syntax: Syntax, thought: Thought, structure: Structure, tools: Tools) -> str:
    rules = Rules(vocabulary)
    functions = [_function(tool["function"], structure) for tool in structure.callable_tools(tools)]
    if not functions:
        assert structure.schema is not None
        body = f"{_SPACE} {rules.json(structure.schema)}"
    elif syntax.call_end:
        body = _with_marked_calls(rules, syntax, structure, functions)
    else:
        body = _with_a_bare_call(rules, structure, functions)
    if thought == "none":
        return rules.grammar(body)
    reasoning = rules.text(end=syntax.thought_end)
    if thought == "optional":
        reasoning = f"({rules.marker(min(syntax.thought_starts, key=len))} {reasoning})?"
    return rules.grammar(f"{reasoning} {body}")


def _subject(name: str) -> str:
    return f"The schema of the tool {name:.80}"


def _function(function: Mapping[str, Any], structure: Structure) -> _Function:
    name = function["name"]
    if not re.fullmatch(r"[^\s{>]+", name):
        raise InputError(f"A tool is named {name!r:.80}, which a call cannot spell. Use letters, digits, _ and -.")
    if not (structure.requires_call or function.get("strict")):
        return name, {"type": "object"}
    parameters = function.get("parameters") or _NO_PARAMETERS
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise unenforceable(_subject(name), "its `type` is not object")
    parameters = {"type": "object", **parameters}
    if "properties" in parameters:
        parameters.setdefault("additionalProperties", False)
    check_schema(parameters, _subject(name))
    return name, parameters


def _with_marked_calls(rules: Rules, syntax: Syntax, structure: Structure, functions: Sequence[_Function]) -> str:
    start = rules.marker(syntax.call_start)
    call = rules.add(f"{_call_body(rules, syntax, functions)} {rules.marker(syntax.call_end)}")
    calls = call if structure.single_call else f"{call} ({_SPACE} {start} {call})*"
    if syntax.turn_end and rules.vocabulary.special_id(syntax.turn_end) not in rules.vocabulary.stop_ids:
        calls += f" {rules.marker(syntax.turn_end)}?"
    if structure.requires_call:
        return f"{_SPACE} {start} {calls}"
    if structure.schema is not None:
        return f"{_SPACE} {either([rules.json(structure.schema), f'{start} {calls}'])}"
    is_spelt_out = rules.vocabulary.special_id(syntax.call_start) is None
    answer = rules.text(without=[syntax.call_start] if is_spelt_out else [])
    return either([answer, f"{rules.text(end=syntax.call_start)} {calls}"])


def _call_body(rules: Rules, syntax: Syntax, functions: Sequence[_Function]) -> str:
    if syntax.call_form == "json":
        line_break = literal("\n")
        return f"{line_break}? {rules.json(_any_json_call(functions, 'arguments'))} {line_break}?"
    arguments_class = GemmaArguments if syntax.call_form == "gemma" else XmlArguments
    calls = []
    for name, parameters in functions:
        try:
            calls.append(arguments_class(rules, syntax, parameters, _subject(name)).call(name))
        except RecursionError:
            raise unenforceable(_subject(name), "it is nested too deeply") from None
    return either(calls)


def _with_a_bare_call(rules: Rules, structure: Structure, functions: Sequence[_Function]) -> str:
    """Llama 3's call is a JSON object that makes up the whole reply."""
    schema = _any_json_call(functions, "parameters")
    if structure.schema is not None and not structure.requires_call:
        # Both may start with a brace, and the lexer can follow both only within one schema.
        schema["anyOf"].append(moved(structure.schema, f"#/anyOf/{len(functions)}"))
    has_tag = rules.vocabulary.special_id(_LLAMA_CALL_TAG) is not None
    tag = f"{rules.marker(_LLAMA_CALL_TAG)}?" if has_tag else ""
    reply = f"{tag} {_SPACE} {rules.json(schema)}"
    if structure.requires_call or structure.schema is not None:
        return reply
    return either([reply, _TEXT_THAT_IS_NO_OBJECT])


def _any_json_call(functions: Sequence[_Function], arguments_key: str) -> dict[str, Any]:
    calls = []
    for index, (name, parameters) in enumerate(functions):
        arguments = moved(parameters, f"#/anyOf/{index}/properties/{arguments_key}")
        properties = {"name": {"const": name}, arguments_key: arguments}
        calls.append(_NO_PARAMETERS | {"properties": properties, "required": list(properties)})
    return {"anyOf": calls}
