"""`generate` and `transcribe`."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxmodels.cli.common import COUNT, PATH, Common, check_paths, max_image_tokens_flag, with_common_flags, with_flags
from jaxmodels.cli.data import data_flags
from jaxmodels.data.rows.cells import listed
from jaxmodels.data.rows.tools import standard_tool
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError
from jaxmodels.files import parse_json, read_json_object, read_text
from jaxmodels.inference.options import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_SEED,
    MAX_NEW_TOKENS,
    MAX_NEW_TOKENS_WITH_REASONING,
    SAMPLING_OPTIONS,
    SamplingOption,
)
from jaxmodels.inputs.media import TOWER_OF, TRANSCRIPTION_PROMPT
from jaxmodels.progress import log, progress

if TYPE_CHECKING:
    from jaxmodels.inference.engine import Event
    from jaxmodels.inference.generation import Reply
    from jaxmodels.inference.requests import Request


def _sampling_flag(name: str, option: SamplingOption) -> Callable[..., Any]:
    flag_type: click.ParamType = click.FLOAT
    if option.flag_has_range:
        range_type: Any = click.IntRange if option.is_integer else click.FloatRange
        flag_type = range_type(option.minimum, option.maximum)
    return click.option(
        f"--{name.replace('_', '-')}", type=flag_type, help=f"{option.help}  [default: the checkpoint's]"
    )


with_sampling_flags = with_flags(
    click.option("--thinking/--no-thinking", default=None, help="Reason before answering.  [default: the template's]"),
    click.option(
        "--max-new-tokens",
        type=COUNT,
        help=f"[default: the checkpoint's, or {MAX_NEW_TOKENS}, or {MAX_NEW_TOKENS_WITH_REASONING} with reasoning]",
    ),
    click.option("--stop", multiple=True, metavar="TEXT", help="End the answer before this text; repeat for more."),
    *(_sampling_flag(name, option) for name, option in SAMPLING_OPTIONS.items()),
    click.option("--seed", type=int, default=DEFAULT_SEED, show_default=True),
)


with_structure_flags = with_flags(
    click.option("--schema", type=PATH, help="A file with the JSON schema that the answer must meet."),
    click.option("--json-mode", is_flag=True, help="The answer must be a JSON object."),
    click.option("--tools", type=PATH, help="A JSON file that lists the functions that the model may call."),
    click.option("--tool-choice", metavar="auto|none|required|NAME", help="Whether to call, or what.  [default: auto]"),
    click.option(
        "--parallel-tool-calls/--no-parallel-tool-calls",
        default=None,
        help="Whether a reply may hold several calls.  [default: it may]",
    ),
)


def with_structure_files_read(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags as options, in which each file of `with_structure_flags` is its content."""
    options = dict(flags)
    check_paths([flags["schema"], flags["tools"]])
    if flags["tools"]:
        options["tools"] = _read_tools(flags["tools"])
    if flags["schema"]:
        options["schema"] = read_json_object(flags["schema"])
    if options.pop("json_mode"):
        if flags["schema"]:
            raise InputError("Give --schema or --json-mode, not both.")
        options["schema"] = {"type": "object"}
    return options


def checked_options(flags: dict[str, Any], *, rows_may_have_tools: bool = False) -> Any:
    """Returns the options that were given, and reports a bad one before minutes go into loading."""
    from jaxmodels.inference.settings import GenerationSettings

    options = {name: value for name, value in flags.items() if value not in (None, ())}
    settings = GenerationSettings().updated(options)
    if not rows_may_have_tools:
        settings.structure.callable_tools(options.get("tools", []))
    return options


@click.command()
@with_common_flags
@click.option("--prompt", help="The text of the user's turn.")
@click.option("--image", type=PATH, multiple=True, help="A picture; repeat for more.")
@click.option("--audio", type=PATH, multiple=True, help="A clip; repeat for more.")
@click.option("--video", type=PATH, multiple=True, help="A video or an animated GIF; repeat for more.")
@click.option("--system", help="The system prompt.")
@with_structure_flags
@click.option("--raw", is_flag=True, help="Continue the text without the chat template.")
@with_sampling_flags
@max_image_tokens_flag
@data_flags("Rows to answer, in place of --prompt.", required=False)
@click.option("--out", type=PATH, help="The JSON Lines file for the replies to --data. The same command resumes it.")
@click.option("--limit", type=COUNT, help="Answer only the first rows of --data.")
@click.option(
    "--batch-size", type=COUNT, help=f"Rows of --data that are answered at once.  [default: {DEFAULT_BATCH_SIZE}]"
)
def generate(
    common: Common,
    prompt: str | None,
    data: tuple[str, ...],
    raw: bool,
    max_image_tokens: int | None,
    out: Path | None,
    limit: int | None,
    batch_size: int | None,
    split: str | None,
    subset: str | None,
    columns: str | None,
    skip_bad_rows: bool,
    workers: int | None,
    **flags: Any,
) -> None:
    """Answer a prompt, printing the text as it comes, or every row of a file."""
    media: dict[str, list[Path]] = {kind: list(paths) for kind in TOWER_OF if (paths := flags.pop(kind))}
    media_files = [path for paths in media.values() for path in paths]
    check_paths([flags["schema"], flags["tools"], *media_files], out)
    flags = with_structure_files_read(flags)
    if (prompt is not None) == bool(data):
        raise InputError("Give either --prompt, or --data with --out.")
    data_options = DataOptions.of(
        split=split, subset=subset, columns=columns, skip_bad_rows=skip_bad_rows, workers=workers
    )
    data_options = data_options.for_scoring()
    if not data:
        flags_for_data = {"--out": out, "--limit": limit, "--batch-size": batch_size}
        data_options.refuse_without_data(*(flag for flag, value in flags_for_data.items() if value))
    options = checked_options(flags, rows_may_have_tools=bool(data))
    if prompt is not None:
        _answer_prompt(common, prompt, media, options, raw, max_image_tokens)
        return
    if media or not out:
        raise InputError("With --data, give --out FILE.jsonl, and name each row's media in the row itself.")
    from jaxmodels.data.sources.opening import open_rows
    from jaxmodels.inference.batch_file import BatchFile, version_of

    # A file of the first version goes on with the rows as they were read then.
    rows = open_rows(data, dataclasses.replace(data_options, as_version2=version_of(out) == 1))
    batch_file = BatchFile(rows, limit, out, options, raw=raw)
    checkpoint = common.open()
    checkpoint.parts_for("generate")
    counts = batch_file.fill(
        checkpoint,
        load_settings=[common.compute_dtype, checkpoint.choose_quant(common.quant), max_image_tokens],
        load=lambda: common.load(checkpoint, max_image_tokens=max_image_tokens),
        slots=batch_size or DEFAULT_BATCH_SIZE,
    )
    common.report({"out": str(out), **counts}, f"{out} has {counts['rows']} replies, {counts['new']} of them new.")


def _answer_prompt(
    common: Common, prompt: str, media: dict[str, list[Path]], options: Any, raw: bool, max_image_tokens: int | None
) -> None:
    checkpoint = common.open()
    checkpoint.parts_for("generate", *media)
    checkpoint.tokenizer.encode(prompt)  # A bad tokenizer is reported before minutes go into loading.
    runner = common.load(checkpoint, max_image_tokens=max_image_tokens)
    runner.prefix_cache_gb = 0  # No prompt follows, and a copy for one would delay this reply.
    request: Request = options | media
    reply = print_reply(runner.stream(prompt, raw, request), quiet=common.as_json)
    if common.as_json:
        common.report(dataclasses.asdict(reply), "")


def _read_tools(file: Path) -> list[dict[str, Any]]:
    schemas = parse_json(read_text(file), file)
    if isinstance(schemas, dict):
        schemas = schemas.get("tools", schemas)
    try:
        tools = [standard_tool(schema) for schema in listed(schemas)]
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    if not tools:
        raise InputError(f"{file} lists no tool. Give a list of JSON schemas, or leave out --tools.")
    return tools


def print_reply(events: Iterator["Event"], *, quiet: bool) -> "Reply":
    """Prints the text as it comes, and then each tool call as a line of JSON. Reasoning goes to stderr."""
    with progress("Generating", None, "token", hidden=not quiet) as bar:
        is_reasoning = False
        for generation, delta in events:
            reply = generation.reply
            bar.update()
            if quiet:
                continue
            if delta.reasoning:
                is_reasoning = True
                click.echo(delta.reasoning, nl=False, err=True)
            if is_reasoning and (delta.text or delta.finish_reason):
                is_reasoning = False
                click.echo("\n\n", nl=False, err=True)
            click.echo(delta.text, nl=False)
    if not quiet:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in reply.tool_calls]
        click.echo("\n".join(["", *calls] if reply.text else calls))
    if reply.finish_reason != "stop":
        limit = "--max-new-tokens" if reply.finish_reason == "length" else "the end of the model's context"
        if generation.constraint:
            log.warning("The reply is not valid: it was cut short after %d tokens, at %s.", len(reply.token_ids), limit)
        else:
            log.info("Stopped after %d tokens, at %s.", len(reply.token_ids), limit)
    return reply


@click.command()
@with_common_flags
@click.option("--audio", type=PATH, required=True, help="The recording.")
@click.option("--prompt", default=TRANSCRIPTION_PROMPT, show_default=True, help="What to ask about each clip.")
@click.option("--max-new-tokens", type=COUNT, help=f"For each clip.  [default: the checkpoint's, or {MAX_NEW_TOKENS}]")
@click.option(
    "--batch-size", type=COUNT, default=DEFAULT_BATCH_SIZE, show_default=True, help="Clips to transcribe at once."
)
def transcribe(common: Common, audio: Path, prompt: str, batch_size: int, **flags: Any) -> None:
    """Transcribe a recording. One that is longer than the model's 30 s is cut at pauses."""
    from jaxmodels.inference import transcription

    check_paths([audio])
    runner = common.load_for("generate", "audio")
    segments = transcription.transcribe(runner, audio, prompt, checked_options(flags), batch_size)
    text = transcription.joined(segments)
    common.report({"text": text, "segments": [dataclasses.asdict(segment) for segment in segments]}, text)
