"""The grammar of a call's arguments, in the syntaxes that are not JSON: Gemma 4's, and Qwen3.5's XML.

The schemas have passed `check_schema`, so they are well formed, and the choices of a `oneOf` exclude each other.
"""

import abc
import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

import llguidance

from jaxmodels.data.rows.cells import listed
from jaxmodels.errors import InputError
from jaxmodels.inference.replies.syntax import GEMMA_QUOTE, JSON_TYPES, Syntax, has_type
from jaxmodels.inference.structured.rules import ANY_TEXT, Rules, either, literal
from jaxmodels.inference.structured.schemas import Schema, moved, unenforceable

_Keywords = dict[str, Any]
_Writer = Callable[[str, _Keywords], str]
"""Returns the expression for a schema that has one type and combines no others."""

_MAX_RULES = 20_000
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNSUPPORTED_KEYWORDS = {"patternProperties", "minProperties", "maxProperties", "additionalItems"}
_KEYWORDS = {
    *("$ref", "allOf", "anyOf", "oneOf", "type", "enum", "const"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties"),
    *_NUMBER_KEYWORDS,
    *_UNSUPPORTED_KEYWORDS,
}
"""Those that restrict a value. The rest, such as `description`, only annotate it."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"([1-9]\d{{3}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "email": r"[\w%+-]+(\.[\w%+-]+)*@([a-zA-Z\d]+(-+[a-zA-Z\d]+)*\.)+[a-zA-Z]{2,}",
}
_PLAIN_KEY = r"[\w$@.-]+( [\w$@.-]+)*"
_PARAMETER_END = "\n</parameter>\n"


class Arguments(abc.ABC):
    """Walks one tool's schema. An object that lists properties gets no others."""

    def __init__(self, rules: Rules, syntax: Syntax, parameters: Mapping[str, Any], subject: str) -> None:
        self._rules = rules
        self._syntax = syntax
        self._root = json.loads(json.dumps(parameters))
        self._subject = subject
        self._names: dict[tuple[_Writer, str], str] = {}

    @abc.abstractmethod
    def call(self, name: str) -> str:
        """Returns the expression for what stands between a call's markers."""

    def _refusal(self, fault: str) -> InputError:
        return unenforceable(self._subject, f"it has {fault}, which this model's syntax for calls does not take")

    def _rule(self, schema: Schema, write: _Writer) -> str:
        keywords = self._keywords(schema)
        key = write, json.dumps(keywords)
        if key not in self._names:
            if len(self._rules) > _MAX_RULES:
                raise self._refusal(f"over {_MAX_RULES:,} parts")
            self._names[key] = self._rules.add()
            self._rules.define(self._names[key], either(self._choices(keywords, write)))
        return self._names[key]

    def _keywords(self, schema: Schema) -> _Keywords:
        if schema is True:
            return {}
        if not isinstance(schema, Mapping):
            raise self._refusal(f"`{json.dumps(schema):.40}` as a schema")
        if unsupported := sorted(schema.keys() & _UNSUPPORTED_KEYWORDS):
            raise self._refusal(f"`{unsupported[0]}`")
        return {keyword: value for keyword, value in schema.items() if keyword in _KEYWORDS}

    def _choices(self, keywords: _Keywords, write: _Writer) -> list[str]:
        rest = dict(keywords)
        if "$ref" in rest:
            target = self._referred(rest.pop("$ref"))
            return [self._rule(self._merged([rest, target], "$ref"), write)]
        if "allOf" in rest:
            parts = rest.pop("allOf")
            return [self._rule(self._merged([rest, *parts], "allOf"), write)]
        for combiner in ("anyOf", "oneOf"):
            if choices := rest.pop(combiner, None):
                return [self._rule(self._merged([rest, choice], combiner), write) for choice in choices]
        types = listed(rest.pop("type", None)) or list(JSON_TYPES.values())
        if "const" not in rest and "enum" not in rest:
            return [write(kind, rest | {"type": kind}) for kind in types]
        values = [rest.pop("const")] if "const" in rest else rest.pop("enum")
        if rest.keys() - {"enum"}:
            raise self._refusal(f"`{min(rest.keys() - {'enum'})}` beside fixed values")
        values = [value for value in values if has_type(value, types)]
        if not values:
            raise self._refusal("an `enum` or `const` with no value of its `type`")
        return [write(JSON_TYPES[type(value)], {"const": value}) for value in values]

    def _referred(self, reference: str) -> Schema:
        if not re.match("#(/|$)", reference):
            raise self._refusal("a `$ref` that is no JSON pointer")
        target = self._root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target[int(key)] if isinstance(target, list) else target[key]
        return target

    def _merged(self, schemas: list[Schema], combiner: str) -> _Keywords:
        merged: _Keywords = {}
        for schema in schemas:
            for keyword, value in self._keywords(schema).items():
                if merged.setdefault(keyword, value) != value:
                    raise self._refusal(f"two of `{keyword}` that `{combiner}` combines")
        return merged

    def _string_patterns(self, keywords: _Keywords) -> list[str]:
        patterns = [f"/(?s:.{{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}})/"]
        if "format" in keywords:
            if keywords["format"] not in _FORMATS:
                raise self._refusal(f"the `format` {keywords['format']}")
            patterns.append(_regex(_FORMATS[keywords["format"]]))
        if pattern := keywords.get("pattern"):
            # A schema's pattern may match anywhere, and a terminal's must match the whole.
            inner = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
            before = "" if pattern.startswith("^") else ANY_TEXT
            after = "" if re.search(r"(?<!\\)\$$", pattern) else ANY_TEXT
            patterns.append(f"({before} {_regex(f'(?:{inner})')} {after})")
        return patterns

    def _properties(self, keywords: _Keywords) -> dict[str, Schema]:
        """Returns the listed properties, with those that only `required` names."""
        properties = {key: schema for key, schema in keywords.get("properties", {}).items() if schema is not False}
        for key in keywords.get("required", ()):
            properties.setdefault(key, keywords.get("additionalProperties", True))
        return properties

    def _other_values(self, keywords: _Keywords) -> Schema:
        """Returns the schema for the values of an object whose keys are the model's own choice, or else False."""
        return not self._properties(keywords) and keywords.get("additionalProperties", True)


class GemmaArguments(Arguments):
    """call:f{count:2,key:<|"|>text<|"|>}, with the keys sorted as the template sorts them."""

    def call(self, name: str) -> str:
        return f"{literal(f'call:{name}')} {self._rule(self._root, self._value)}"

    def _value(self, kind: str, keywords: _Keywords) -> str:
        if "const" in keywords:
            return self._constant(keywords["const"])
        if kind == "string":
            markers = [GEMMA_QUOTE, self._syntax.call_end]
            text = self._rules.text(self._string_patterns(keywords), without=markers, end=GEMMA_QUOTE)
            return f"{self._rules.marker(GEMMA_QUOTE)} {text}"
        if kind == "array":
            return f'"[" {self._items(keywords)} "]"'
        if kind == "object":
            return f'"{{" {self._members(keywords)} "}}"'
        if kind == "null":
            return self._constant(None)
        bounds = {keyword: value for keyword, value in keywords.items() if keyword in _NUMBER_KEYWORDS}
        return self._rules.json({"type": kind, **bounds})

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._rules.marker(GEMMA_QUOTE)
            return f"{quote} {literal(value) if value else ''} {quote}"
        if isinstance(value, list):
            return " ".join(['"["', ' "," '.join(map(self._constant, value)), '"]"'])
        if isinstance(value, dict):
            members = (f"{self._key(key)} {self._constant(item)}" for key, item in value.items())
            return " ".join(['"{"', ' "," '.join(members), '"}"'])
        # Some editions of the template write null as Python does.
        return '("null" | "None")' if value is None else literal(json.dumps(value))

    def _key(self, key: str) -> str:
        return literal(f"{key}:") if re.fullmatch(_PLAIN_KEY, key) else f'{self._constant(key)} ":"'

    def _items(self, keywords: _Keywords) -> str:
        most = keywords.get("maxItems")
        fewest = keywords.get("minItems", 0)
        first_items = [self._rule(schema, self._value) for schema in keywords.get("prefixItems", [])[:most]]
        sequence = ' "," '.join(first_items)
        if keywords.get("items") is False or most == len(first_items):
            return sequence
        item = self._rule(keywords.get("items", True), self._value)
        written = len(first_items) or 1
        repeats = f"{{{max(fewest - written, 0)},{'' if most is None else most - written}}}"
        later_items = "" if most == written else f'("," {item}){repeats}'
        if first_items:
            return f"{sequence} {later_items}"
        return f"{item} {later_items}" if fewest else f"({item} {later_items})?"

    def _members(self, keywords: _Keywords) -> str:
        if (values := self._other_values(keywords)) is not False:
            member = f"{_regex(_PLAIN_KEY + ':')} {self._rule(values, self._value)}"
            return f'({member} ("," {member})*)?'
        properties = self._properties(keywords)
        required = set(keywords.get("required", ()))
        # From the last key back: `later` follows some member, and `openings` are the ways to write the first.
        later = ""
        openings: list[str] = []
        for key in sorted(properties, key=str.lower, reverse=True):
            member = f"{self._key(key)} {self._rule(properties[key], self._value)}"
            if key in required:
                openings.clear()
            openings.append(f"{member} {later}")
            later = self._rules.add(f'("," {member}){"" if key in required else "?"} {later}')
        if not openings:
            return ""
        return either(openings) if required else f"{either(openings)}?"


class XmlArguments(Arguments):
    """<function=f><parameter=key>value</parameter></function>, where a string is bare and any other value is JSON."""

    def call(self, name: str) -> str:
        opening = literal(f"\n<function={name}>\n")
        closing = literal("</function>\n")
        return f"{opening} {self._rule(self._root, self._parameters)} {closing}"

    def _parameters(self, kind: str, keywords: _Keywords) -> str:
        if "const" in keywords:
            raise self._refusal("`const` or `enum` for all of its arguments at once")
        if (values := self._other_values(keywords)) is not False:
            opening = _regex(rf"<parameter={_PLAIN_KEY}>\n")
            return f"({opening} {self._rule(values, self._value)})*"
        parameters = []
        for key, schema in self._properties(keywords).items():
            if not re.fullmatch("[^>\n]+", key):
                raise self._refusal(f"{key!r:.80} among its `properties`")
            opening = literal(f"<parameter={key}>\n")
            parameter = f"{opening} {self._rule(schema, self._value)}"
            parameters.append(parameter if key in keywords.get("required", ()) else f"({parameter})?")
        return " ".join(parameters) or '""'

    def _value(self, kind: str, keywords: _Keywords) -> str:
        """Includes the parameter's closing tag, which must be one terminal with a bare string."""
        if "const" in keywords or kind in ("boolean", "null"):
            values = [True, False] if kind == "boolean" else [None]
            if "const" in keywords:
                values = [keywords["const"]]
            spellings = [] if kind == "string" else [json.dumps(value, ensure_ascii=False) for value in values]
            if kind in ("string", "boolean", "null"):  # Some editions of the template write True, False and None.
                spellings += map(str, values)
            return either(literal(spelling + _PARAMETER_END) for spelling in spellings)
        if kind == "string":
            markers = ["</parameter>", self._syntax.call_end]
            return self._rules.text(self._string_patterns(keywords), without=markers, end=_PARAMETER_END)
        pointer = "#/$defs/parameters"
        schema = moved(keywords, pointer) | {"$defs": {"parameters": moved(self._root, pointer)}}
        return f"{self._rules.json(schema)} {literal(_PARAMETER_END)}"


def _regex(pattern: str) -> str:
    # In JSON Schema, \d and \w match only ASCII.
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"
