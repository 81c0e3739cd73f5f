"""What a caller demands of a reply's form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from jaxmodels.errors import InputError, first_few
from jaxmodels.inference.replies.syntax import Tools
from jaxmodels.inference.structured.schemas import check_schema

_MODES = ("auto", "none", "required")


@dataclass(frozen=True)
class Structure:
    schema: Mapping[str, Any] | None = None
    """The JSON schema of the answer."""
    schema_class: Any = None
    """The pydantic class that the schema came from."""
    requires_call: bool = False
    tool_name: str | None = None
    """The one tool that must be called."""
    single_call: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Reads and checks the options `schema`, `tool_choice` and `parallel_tool_calls`."""
        source = options.get("schema")
        schema = None if source is None else _json_schema(source)
        choice = options.get("tool_choice", "auto")
        tool_name = None if choice in _MODES else _named_tool(choice)
        return cls(
            schema=schema,
            schema_class=source if isinstance(source, type) else None,
            requires_call=choice not in ("auto", "none"),
            tool_name=tool_name,
            single_call=tool_name is not None or not options.get("parallel_tool_calls", True),
        )

    def needs_grammar(self, tools: Tools) -> bool:
        return self.schema is not None or self.requires_call or any(tool["function"].get("strict") for tool in tools)

    def callable_tools(self, tools: Tools) -> Tools:
        if self.requires_call and not tools:
            raise InputError("The tool choice demands a call, and there are no tools. Give some, or leave it out.")
        if self.tool_name is None:
            return tools
        named = [tool for tool in tools if tool["function"]["name"] == self.tool_name]
        if not named:
            names = first_few(tool["function"]["name"] for tool in tools)
            raise InputError(f"There is no tool {self.tool_name!r:.80}. Choose {', '.join(_MODES)}, or from {names}.")
        return named


def _json_schema(source: Any) -> Mapping[str, Any]:
    is_pydantic_class = isinstance(source, type) and hasattr(source, "model_json_schema")
    schema = source.model_json_schema() if is_pydantic_class else source
    if not isinstance(schema, Mapping):
        raise InputError(f"The schema is a {type(source).__name__}. Give a JSON object, or a pydantic class.")
    # JSON Schema ignores keys that it does not know, so OpenAI's wrappers would allow any answer at all.
    if "json_schema" in schema or ("schema" in schema and "type" not in schema):
        raise InputError("The schema is wrapped as OpenAI's `response_format` is. Give only what its `schema` holds.")
    check_schema(schema, "The schema")
    return schema


def _named_tool(choice: Any) -> str:
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else choice
    if not isinstance(name, str):
        raise InputError(f"The tool choice is {choice!r:.80}. Give {', '.join(_MODES)} or a tool's name.")
    return name
