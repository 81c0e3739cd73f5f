"""A checkpoint's chat template, run in a sandbox because it comes from a stranger."""

import contextvars
import datetime
import functools
import io
import json
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.files import read_text
from jaxmodels.settings import Settings

_steps = contextvars.ContextVar("steps", default=0)


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    source: str

    @classmethod
    def find(cls, folder: Path, tokenizer_settings: Settings) -> Self | None:
        """Looks in the three places where transformers has kept it, newest first."""
        if (file := folder / "chat_template.jinja").is_file():
            return cls(read_text(file), str(file))
        for settings in (Settings.read_if_present(folder / "chat_template.json"), tokenizer_settings):
            if isinstance(settings.values.get("chat_template"), list):
                for entry in settings.several("chat_template", dict):
                    if entry.get("name") == "default":
                        return cls(Settings(entry, settings.source).text("template"), settings.source)
            if "chat_template" in settings:
                return cls(settings.text("chat_template"), settings.source)
        return None

    @property
    def can_think(self) -> bool:
        return "enable_thinking" in self.text

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        try:
            _steps.set(0)
            text = io.StringIO()
            for piece in _compiled(self.text).generate(messages=messages, **variables):
                text.write(piece)
                _require_short(text.tell())
            return text.getvalue()
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(
                f"The chat template in {self.source} failed: {error}. Check the roles and order of the messages."
            ) from error


def gemma_template(start: str, end: str, marker: str, *, system_turn: bool) -> str:
    """Gemma's turns. `marker` has {} for a medium's type. Without `system_turn`, that text opens the next turn."""
    variables = f"{{% set start, end, marker, system_turn = {start!r}, {end!r}, {marker!r}, {system_turn} %}}\n"
    return variables + Path(__file__).with_name("gemma.jinja").read_text()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _require_short(length: int) -> None:
    if length > limits.TEMPLATE_CHARACTERS:
        _raise_exception(f"it makes over {limits.TEMPLATE_CHARACTERS:,} characters")


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's keeps a template from Python's internals. This also stops its plainest ways of running without end."""

    intercepted_binops = frozenset(["*", "**"])

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        result = super().call(context, function, *arguments, **keywords)
        _steps.set(_steps.get() + 1 + (len(result) if isinstance(result, range) else 0))
        if _steps.get() > limits.TEMPLATE_STEPS:
            _raise_exception(f"it takes over {limits.TEMPLATE_STEPS:,} steps")
        return result

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _require_short(len(repeated) * times)
        return super().call_binop(context, operator, float(left) if operator == "**" else left, right)


@functools.cache
def _compiled(text: str) -> jinja2.Template:
    """Gives the template the options and helpers that it would have in transformers."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return sandbox.from_string(text)
