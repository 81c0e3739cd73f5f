"""A checkpoint's chat template, run in a sandbox because it comes from a stranger."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jinja2

from jaxmodels.errors import InputError
from jaxmodels.files import read_text
from jaxmodels.inputs.text import sandbox
from jaxmodels.settings import Settings

PROBE_CALL_ID = "a" * 9  # Mistral's templates take no other length.
_CURE = "Give a folder with the model's own template with --tokenizer, or use --raw (raw=True in Python)."


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    source: str

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Looks in the three places where transformers has kept it, newest first."""
        file = folder / "chat_template.jinja"
        if file.is_file():
            return cls(read_text(file), str(file))
        for name in ("chat_template.json", "tokenizer_config.json"):
            settings = Settings.read_if_present(folder / name)
            if isinstance(settings.values.get("chat_template"), list):
                for entry in settings.list_of("chat_template", dict):
                    if entry.get("name") == "default":
                        return cls(Settings(entry, settings.source).text("template"), settings.source)
            if "chat_template" in settings:
                return cls(settings.text("chat_template"), settings.source)
        return None

    @property
    def can_think(self) -> bool:
        return self.mentions("enable_thinking")

    def thinking_by_default(self, thinking: bool) -> "ChatTemplate":
        """Returns a template that has this default for its switch, in any library that renders it."""
        if not self.can_think:
            return self
        question = [{"role": "user", "content": "Hi"}]
        render = functools.partial(self.render, question, add_generation_prompt=True, bos_token="", eos_token="")
        if render() == render(enable_thinking=thinking):
            return self
        # Jinja drops the newline after a block, and so treats the template's first line as it did before.
        default = f"{{%- set enable_thinking = enable_thinking | default({str(thinking).lower()}) %}}\n"
        return ChatTemplate(default + self.text, self.source)

    def mentions(self, name: str) -> bool:
        return name in self._words

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", re.sub(r"(?s)\{#.*?#\}", "", self.text)))

    @functools.cache  # noqa: B019  A process has few templates.
    def takes_content(self, role: str, kind: type) -> bool:
        """Tells whether a role's content may be a `list` of text parts or a `dict`, and not only a string."""
        parts = [{"type": "text", "text": word} for word in ("firstword", "secondword")]
        turn = {"role": role, "content": parts if kind is list else {"firstword": "secondword"}}
        question = {"role": "user", "content": "Hi"}
        turns: dict[str, list[Any]] = {
            "user": [turn],
            "assistant": [question, turn],
            "tool": [question, probe_call("f"), turn],
        }
        with contextlib.suppress(InputError):
            text = self.render(turns.get(role, [turn, question]), bos_token="", eos_token="")
            return bool(re.search("firstword.*secondword", text, re.DOTALL)) and not re.search("""type['"]""", text)
        return False

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        try:
            text = sandbox.render(self.text, {**variables, "messages": messages})
        except sandbox.LimitError as error:
            raise InputError(f"The chat template in {self.source} failed: {error}. {_CURE}") from error
        except jinja2.TemplateError as error:
            raise InputError(
                f"The chat template in {self.source} failed: {error}. Check the roles and order of the messages."
            ) from error
        # The opening of a conversation may come to nothing, but a prompt for a reply may not.
        empty = variables.get("add_generation_prompt") and text.strip() in ("", variables.get("bos_token"))
        if empty or "messages" not in self.text:
            fault = "leaves out the messages" if self.text.strip() else "is empty"
            raise InputError(f"The chat template in {self.source} {fault}. {_CURE}")
        return text


def gemma_template(start: str, end: str, marker: str, *, system_turn: bool) -> str:
    """Returns Gemma's template. `marker` has {} for a medium's type.

    Without `system_turn`, the system prompt opens the next turn.
    """
    variables = f"{{% set start, end, marker, system_turn = {start!r}, {end!r}, {marker!r}, {system_turn} %}}\n"
    return variables + Path(__file__).with_name("gemma.jinja").read_text()


def probe_call(name: str) -> dict[str, Any]:
    """Returns a turn that calls a tool, with which to find out how a template writes one."""
    call = {"id": PROBE_CALL_ID, "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
