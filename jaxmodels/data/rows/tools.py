"""Turns tools, calls and their results into the form that chat templates take, which is OpenAI's."""

import contextlib
from collections.abc import Mapping
from typing import Any

from jaxmodels.data.rows.cells import listed, parsed
from jaxmodels.errors import InputError
from jaxmodels.files import parse_json

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def standard_tool(given: Any) -> dict[str, Any]:
    outer, function = _opened(given)
    if "input_schema" in function:  # Anthropic's name.
        function["parameters"] = function.pop("input_schema")
    parameters = function.get("parameters")
    if (
        isinstance(parameters, Mapping)
        and parameters
        and "properties" not in parameters
        and all(isinstance(each, Mapping) for each in parameters.values())
    ):
        function["parameters"] = {"type": "object", "properties": parameters}  # xLAM lists them with no schema.
    return outer | {"function": function}


def standard_call(given: Any) -> dict[str, Any]:
    outer, function = _opened(given)
    key = next((key for key in _ARGUMENT_KEYS if function.get(key) is not None), "arguments")
    # OpenAI stores the arguments as JSON text, and templates want them as an object.
    name = function.pop("name")
    arguments = parsed(function.pop(key, None) or {}, key)
    outer |= {"id": function.pop("id")} if "id" in function else {}
    if not arguments and (others := [key for key, value in function.items() if value]):
        raise InputError(f"the call of {name} has `{others[0]}`. Give a call's arguments as `arguments`.")
    return outer | {"function": {"name": name, "arguments": arguments, **function}}


def standard_results(given: Any) -> list[Any]:
    results = listed(parsed(given, "tool_responses"))
    if not all(isinstance(each, Mapping) and "response" in each for each in results):
        raise InputError('each of `tool_responses` must be an object such as {"name": "search", "response": "..."}.')
    return results


def calls_in(text: str) -> list[dict[str, Any]]:
    """Returns the calls that a text lists as JSON, as xLAM's answers do, or none if it is anything else."""
    with contextlib.suppress(InputError):
        calls = listed(parse_json(text, "`answer`"))
        if all(isinstance(each, Mapping) and each.keys() == {"name", "arguments"} for each in calls):
            return [*map(standard_call, calls)]
    return []


def _opened(given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns copies of the wrapper and of the function inside it. Some data has no wrapper."""
    given = parsed(given, "tools")
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError('a tool or a call must be an object such as {"function": {"name": "search", ...}}.')
    if "function" in given:
        return dict(given), dict(function)
    return {"type": "function"}, {key: value for key, value in function.items() if key != "type"}
