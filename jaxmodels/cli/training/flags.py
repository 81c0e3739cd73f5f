"""Makes the flags of `finetune` and `plan` from the settings in `training/config/`, and keywords from the flags."""

import types
import typing
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import click
from click.core import ParameterSource
from pydantic.fields import FieldInfo

from jaxmodels.cli.common import PATH, Common, max_image_tokens_flag, with_flags
from jaxmodels.training.config.base import Flag, flag_name
from jaxmodels.training.config.objectives import OBJECTIVE_CONFIGS, ObjectiveConfig, SFTConfig
from jaxmodels.training.config.other_names import our_keyword_for, pointer
from jaxmodels.training.config.training import TrainingConfig


def _read_settings(context: click.Context, _: click.Parameter, file: Path | None) -> None:
    """Makes the file's values the defaults, so that flags override them."""
    if file:
        from jaxmodels.cli.training.settings_file import defaults_from  # PyYAML is slow to import.

        context.default_map = defaults_from(file, context.command)


_settings_flag = click.option(
    "--settings",
    type=PATH,
    is_eager=True,
    expose_value=False,
    callback=_read_settings,
    help="A YAML file of flags, as in `lora-rank: 16`. Flags override it.",
)


def setting_flags(without: Collection[str] = ()) -> Callable[..., Any]:
    """Adds a flag for each setting that has a help text. A flag that is left out gives None, for the default."""
    helps: dict[str, list[str]] = {}
    options: dict[str, dict[str, Any]] = {}
    for section in TrainingConfig.all_sections():
        # Several objectives may have a setting of one name. They share its flag, whose help has a sentence for each.
        scope = f"{section.name}: " if issubclass(section, ObjectiveConfig) else ""
        for keyword, _, field in section.own_settings():
            flag = next((note for note in field.metadata if isinstance(note, Flag)), None)
            if flag and keyword not in without:
                helps.setdefault(keyword, []).append(scope + _help(flag, field))
                options[keyword] = _click_type(field) | dict(flag.click_options)
                if options[keyword].get("metavar") == "PATH":
                    options[keyword]["type"] = PATH
    objective_flag = click.option(
        "--objective", type=click.Choice(list(OBJECTIVE_CONFIGS)), help=f"What to learn.  [default: {SFTConfig.name}]"
    )
    flags = (
        click.option(_spelling(keyword, options[keyword]), help=" ".join(helps[keyword]), **options[keyword])
        for keyword in options
    )
    return with_flags(_settings_flag, objective_flag, *flags, max_image_tokens_flag)


def given_keywords(common: Common, flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that the user has given, on the command line or in `--settings`, as Python's keywords."""
    source_of = click.get_current_context().get_parameter_source
    shared = {name: value for name, value in vars(common).items() if name != "as_json"}
    keywords = {name: value for name, value in (shared | flags).items() if source_of(name) != ParameterSource.DEFAULT}
    for flag, other in (("steps", "epochs"), ("epochs", "steps"), ("resume", "out")):
        if source_of(flag) == ParameterSource.COMMANDLINE and source_of(other) == ParameterSource.DEFAULT_MAP:
            del keywords[other]
    return keywords


class TrainingCommand(click.Command):
    """Answers another trainer's flag with a pointer to ours."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            unknown = error.option_name.lstrip("-").replace("-", "_")
            if ours := our_keyword_for(unknown, TrainingConfig.keywords()):
                cure = pointer(ours, flag_name(ours))
                raise click.UsageError(f"No such option: {error.option_name}. {cure}", ctx) from error
            raise


def _help(flag: Flag, field: FieldInfo) -> str:
    default = flag.shown_default
    if default is None and type(field.default) in (int, float):
        default = f"{field.default:g}"
    elif default is None and isinstance(field.default, str):
        default = field.default
    return f"{flag.help}  [default: {default}]" if default else flag.help


def _spelling(keyword: str, options: dict[str, Any]) -> str:
    """A switch that is not always off by default can be turned off."""
    name = flag_name(keyword)
    return f"{name}/{flag_name(f'no_{keyword}')}" if options.get("default", False) is not False else name


def _click_type(field: FieldInfo) -> dict[str, Any]:
    """Click only parses a flag's text. The config checks its bounds, for Python's keywords too."""
    kind = next(_plain_types(field.annotation))
    if kind is bool:
        return {"is_flag": True, "default": field.default}
    if typing.get_origin(kind) is Literal:
        return {"type": click.Choice(typing.get_args(kind))}
    return {"type": kind if kind in (int, float) else str}


def _plain_types(annotation: Any) -> Iterator[Any]:
    """Yields the members of a union, without their validators."""
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        yield from _plain_types(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from _plain_types(member)
    else:
        yield annotation
