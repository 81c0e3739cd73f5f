"""Collects the rules of a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never backs up. So free text and the plain text that ends it must be one terminal.
"""

import json
from collections.abc import Iterable, Sequence

from jaxmodels.inference.structured.schemas import Schema, json_rule
from jaxmodels.inference.structured.vocabulary import Vocabulary

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Rules:
    """Each method returns an expression, for use in later rules."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._bodies: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._bodies)

    def add(self, body: str = "", prefix: str = "rule") -> str:
        """Names an expression. A rule that refers to itself gets its body later, from `define`."""
        name = f"{prefix}_{len(self._bodies)}"
        self.define(name, body)
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def json(self, schema: Schema) -> str:
        return self.add(json_rule(schema))

    def marker(self, marker: str) -> str:
        token = self.vocabulary.special_id(marker)
        return literal(marker) if token is None else f"<[{token}]>"

    def text(self, patterns: Sequence[str] = (), without: Sequence[str] = (), end: str = "") -> str:
        """Text that matches all the patterns and spells out none of `without`, and then the marker `end`."""
        ends_in_token = self.vocabulary.special_id(end) is not None
        if end and not ends_in_token:
            without = [*without, end]
        conditions = list(patterns) or [ANY_TEXT]
        if without:
            conditions.append(f"~({ANY_TEXT} {either(map(literal, without))} {ANY_TEXT})")
        text = self.add(" & ".join(conditions), "TEXT")
        if ends_in_token:
            return f"{text} {self.marker(end)}"
        return self.add(f"{text} {literal(end)}", "TEXT") if end else text

    def grammar(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items())
