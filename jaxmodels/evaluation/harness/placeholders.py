"""Prompts in which `<image>` or `<audio>` stands for each medium, as the harness writes them."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.media import Media

Part = dict[str, Any]


def split_at_placeholders(text: str, kinds: Collection[str]) -> list[Part]:
    """Returns the parts of a message, whose media have only their type. The text keeps all its white space."""
    parts = []
    for index, piece in enumerate(re.split(f"<({'|'.join(kinds)})>", text)):
        is_placeholder = index % 2 == 1
        if piece:
            parts.append({"type": piece} if is_placeholder else {"type": "text", "text": piece})
    return parts


def interleaved(text: str, sources: Mapping[str, Sequence[Any]]) -> list[Part]:
    """Returns the parts of a message, with the sources of each kind in the places of its placeholders."""
    parts = split_at_placeholders(text, sources)
    for kind, kind_sources in sources.items():
        placeholders = [part for part in parts if part["type"] == kind]
        if len(placeholders) != len(kind_sources):
            raise InputError(
                f"A prompt holds <{kind}> {len(placeholders)} times for {len(kind_sources)} {kind} inputs. Write it "
                "once for each, and use no few-shot examples, whose media the harness does not pass on."
            )
        for part, source in zip(placeholders, kind_sources, strict=True):
            part[kind] = source
    return parts


def marked_text(runner: Runner, parts: Sequence[Mapping[str, Any]]) -> tuple[str, list[Media]]:
    """Joins parts without a chat template, with the model's own token for each medium, and prepares the media."""
    text = ""
    media = []
    for part in parts:
        kind = part["type"]
        if kind == "text":
            text += part["text"]
        else:
            media.append(runner.prepare_media(kind, part[kind]))
            text += runner.tokenizer.token(media[-1].token)
    return text, media
