"""A checkpoint's chat template, run in a sandbox because it comes from a stranger."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxmodels.errors import InputError
from jaxmodels.files import read_text
from jaxmodels.settings import Settings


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
            return _compiled(self.text).render(messages=messages, **variables)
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


@functools.cache
def _compiled(text: str) -> jinja2.Template:
    """Gives the template the options and helpers that it would have in transformers."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return sandbox.from_string(text)
