import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from jaxmodels.cli.common import Common, max_image_tokens_flag, with_common_flags
from jaxmodels.cli.inference.generate import (
    checked_options,
    print_reply,
    with_sampling_flags,
    with_structure_files_read,
    with_structure_flags,
)
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF, Media
from jaxmodels.progress import log

_HELP = """\
/image FILE, /audio FILE or /video FILE attaches one to your next message. End a line with \\ to go on writing.
/result TEXT answers a tool's call. /new starts again, Ctrl-C stops a reply, and /quit or Ctrl-D ends the chat."""


@click.command()
@with_common_flags
@click.option("--system", help="The system prompt.")
@with_structure_flags
@with_sampling_flags
@max_image_tokens_flag
def chat(common: Common, system: str | None, max_image_tokens: int | None, **flags: Any) -> None:
    """Talk with a model. Each turn is read only once."""
    from jaxmodels.inference.chat import ChatSession
    from jaxmodels.inference.requests import with_system

    options = checked_options(with_structure_files_read(flags))
    checkpoint = common.open()
    checkpoint.parts_for("generate")
    if checkpoint.tokenizer.template is None:
        raise InputError(f"{checkpoint.name} has no chat template, as is usual for a base model. Use `generate --raw`.")
    runner = common.load(checkpoint, max_image_tokens=max_image_tokens)
    session = ChatSession(runner)
    messages = with_system([], system)
    attached: dict[str, list[Media]] = {}
    results: list[str] = []
    replies = []
    log.info(_HELP)
    failures = 0
    for line in _typed_messages():
        word, _, argument = line.partition(" ")
        try:
            if word in ("/quit", "/exit"):
                break
            if word == "/new":
                session = ChatSession(runner)
                messages = with_system([], system)
                attached = {}
                results = []
            elif word == "/result":
                calls = messages[-1].get("tool_calls", []) if messages else []
                if not calls:
                    raise InputError("The last reply called no tool, so it takes no /result. Write a message.")
                results.append(argument)
                if len(results) == len(calls):
                    turn = [
                        {"role": "tool", "tool_call_id": call["id"], "content": result}
                        for call, result in zip(calls, results, strict=True)
                    ]
                    results = []
                    # A call that was required again here would leave the model no turn in which to answer.
                    answering: Any = options | {"tool_choice": "auto"}
                    replies.append(print_reply(session.turn(messages, turn, answering), quiet=common.as_json))
            elif word[0] == "/" and word[1:] in TOWER_OF:
                # Prepared at once, so that a bad file does not cost the message. Terminals quote a dropped file.
                kind = word[1:]
                path = Path(argument.strip().strip("'\"")).expanduser()
                media = runner.prepare_media(kind, path)
                attached.setdefault(kind, []).append(media)
            elif word == "/help":
                log.info(_HELP)
            elif word[0] == "/" and word[1:].isalpha():
                raise InputError(f"There is no command {word}. {_HELP}")
            else:
                request: Any = options | attached
                replies.append(print_reply(session.turn(messages, line, request), quiet=common.as_json))
                attached = {}
                results = []
        except InputError as error:
            log.error("Error: %s", error)
            failures += 1
        except KeyboardInterrupt:
            log.info("\nStopped. That turn is not part of the conversation.")
    if attached:
        log.error("Error: the last %s was never sent. Put a message after it.", " and ".join(attached))
    if common.as_json:
        click.echo(json.dumps({"replies": [dataclasses.asdict(reply) for reply in replies]}))
    # A person has seen each error and dealt with it. A script has only the exit status.
    if (failures or attached) and not sys.stdin.isatty():
        sys.exit(2)


def _typed_messages() -> Iterator[str]:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    lines: list[str] = []
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` editing and history.
    while True:
        marker = ". " if lines else "> "
        try:
            lines.append(input(marker if interactive else ""))
        except EOFError:
            if not lines:
                return
            lines.append("")  # Ends a message whose last line asked to go on.
        except KeyboardInterrupt:
            click.echo(err=True)
            lines = []
            continue
        if not lines[-1].endswith("\\"):
            if message := "\n".join(line.removesuffix("\\") for line in lines).strip():
                yield message
            lines = []
