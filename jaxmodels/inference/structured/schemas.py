"""Checks JSON schemas, and prepares them for llguidance."""

import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance

from jaxmodels.errors import InputError

Schema = Mapping[str, Any] | bool

# Without a bound, a model that may not write what it wants can fill its whole reply with white space.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}
# llguidance names the keyword in its other errors.
_KEYWORD_OF_ERROR = {"regex": "pattern", "Pointer": "$ref", "Resource": "$ref", "Anchor": "$ref"}


def json_rule(schema: Schema) -> str:
    """Returns the body of a Lark rule for the schema's JSON."""
    if isinstance(schema, Mapping):
        schema = {**schema, "x-guidance": _JSON_OPTIONS}
    return f"%json {json.dumps(schema, allow_nan=False)}"


def check_schema(schema: Schema, subject: str) -> None:
    """Refuses a schema that is malformed, that nothing meets, or that has a keyword which no grammar can enforce."""
    try:
        grammar = f"start: {json_rule(schema)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{subject} is not JSON ({error}). Give a JSON schema.") from error
    has_failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    if has_failed:
        raise unenforceable(subject, reason_in(messages[0]))


def unenforceable(subject: str, reason: str) -> InputError:
    return InputError(f"{subject} cannot be enforced: {reason}. Change that, or leave it out.")


def reason_in(message: str) -> str:
    """Shortens an error of llguidance, which quotes the grammar and advises options that are not ours."""
    reason = re.split(r"\n +\d+ \| |\. Enable '|\n<state>| is not present in a registry", message)[0]
    reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason)
    reason = " ".join(reason.replace("^^", "").split())[:300]
    if keywords := re.fullmatch(r"Unimplemented keys: \[(.*)\]", reason):
        return "it has " + keywords[1].replace('"', "`")
    keyword = _KEYWORD_OF_ERROR.get(reason.partition(" ")[0])
    return f"its `{keyword}` is unusable ({reason})" if keyword else reason


def moved(schema: Any, pointer: str) -> Any:
    """Returns the schema with its references adjusted, for a place at `pointer` within another schema."""
    if isinstance(schema, list | tuple):
        return [moved(item, pointer) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = {}
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str):
            result[key] = re.sub("^#(?=/|$)", pointer, value)
        elif key in ("$id", "$schema") and isinstance(value, str):
            continue  # An id would make references start from the inner schema again.
        else:
            result[key] = moved(value, pointer)
    return result
