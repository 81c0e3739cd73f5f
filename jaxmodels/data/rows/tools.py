"""Turns tools, calls and their results into the form that chat templates take, which is OpenAI's."""

import contextlib
from collections.abc import Mapping
from typing import Any

from jaxmodels.data.rows.cells import listed, parsed
from jaxmodels.errors import InputError
from jaxmodels.files import parse_json

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def standard_tool(tool: Any) -> dict[str, Any]:
    wrapper, function = _wrapper_and_function(tool)
    if "input_schema" in function:  # Anthropic's name.
        function["parameters"] = function.pop("input_schema")
    parameters = function.get("parameters")
    if (
        isinstance(parameters, Mapping)
        and parameters
        and "properties" not in parameters
        and all(isinstance(parameter, Mapping) for parameter in parameters.values())
    ):
        function["parameters"] = {"type": "object", "properties": parameters}  # xLAM lists them with no schema.
    return wrapper | {"function": function}


def standard_call(call: Any) -> dict[str, Any]:
    wrapper, function = _wrapper_and_function(call)
    key = next((key for key in _ARGUMENT_KEYS if function.get(key) is not None), "arguments")
    name = function.pop("name")
    # OpenAI stores the arguments as JSON text, and templates want them as an object.
    arguments = parsed(function.pop(key, None) or {}, key)
    if "id" in function:
        wrapper["id"] = function.pop("id")
    unknown_keys = [] if arguments else [key for key, value in function.items() if value]
    if unknown_keys:
        raise InputError(f"the call of {name} has `{unknown_keys[0]}`. Give a call's arguments as `arguments`.")
    return wrapper | {"function": {"name": name, "arguments": arguments, **function}}


def standard_results(cell: Any) -> list[Any]:
    results = listed(parsed(cell, "tool_responses"))
    if not all(isinstance(result, Mapping) and "response" in result for result in results):
        raise InputError('each of `tool_responses` must be an object such as {"name": "search", "response": "..."}.')
    return results


def calls_in(text: str) -> list[dict[str, Any]]:
    """Returns the calls that a text lists as JSON, as xLAM's answers do, or none if it is anything else."""
    with contextlib.suppress(InputError):
        calls = listed(parse_json(text, "`answer`"))
        if all(isinstance(call, Mapping) and call.keys() == {"name", "arguments"} for call in calls):
            return [standard_call(call) for call in calls]
    return []


def _wrapper_and_function(tool: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns copies of the wrapper and of the function inside it. Some data has no wrapper."""
    tool = parsed(tool, "tools")
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError('a tool or a call must be an object such as {"function": {"name": "search", ...}}.')
    if "function" in tool:
        return dict(tool), dict(function)
    return {"type": "function"}, {key: value for key, value in function.items() if key != "type"}
