"""Spells a recipe and the user's settings file as flags.

The hosts get the flags and not the files, so a path in a file is checked, copied and renamed like any other.
"""

from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from jaxmodels.cli.training.finetune import finetune
from jaxmodels.cli.training.plan import plan
from jaxmodels.cli.training.settings_file import defaults_from
from jaxmodels.errors import InputError
from jaxmodels.files import local_path
from tpu.launcher.flags import context_of

_RECIPES = Path(__file__).parents[1] / "recipes"
_FOR_THE_USUAL_SLICE = ("batch_size", "distributed")

# This is taken out before `finetune` parses the rest, since it would read the file at once.
_OWN_FLAGS = click.Command(
    "launch",
    params=[click.Option(["--settings"])],
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
    add_help_option=False,
)


class Recipe(NamedTuple):
    arguments: list[str]
    """All the flags of `finetune`, but for those that depend on the slice."""
    usual_slice: str | None


def read_recipe(recipe: str, given: list[str]) -> Recipe:
    """The `given` flags override a --settings file among them, which overrides the recipe."""
    own = context_of(_OWN_FLAGS, given)
    named = _RECIPES / f"{recipe}.yaml"
    files = [named if named.is_file() else _own_recipe(recipe)]
    if own.params["settings"]:
        files.append(_own_settings(own.params["settings"]))

    settings: dict[str, Any] = {}
    usual_slice = None
    for file in files:
        values = defaults_from(file, finetune)
        if file is named:
            values = {name: value for name, value in values.items() if name not in _FOR_THE_USUAL_SLICE}
        settings |= values
        usual_slice = defaults_from(file, plan).get("topology", usual_slice)

    context = context_of(finetune, own.args, settings)
    resume = context.params["resume"]
    if resume is not None and resume != context.params["out"]:
        raise InputError(
            "A launch checks and copies what its flags name, so it needs them all. Repeat the command that launched "
            "the run. To extend it, add more --steps, and --resume with the same folder as --out."
        )
    from_files = []
    for option in finetune.params:
        if context.get_parameter_source(option.name or "") is ParameterSource.DEFAULT_MAP:
            from_files += _spelt(option, context.params[option.name or ""])
    return Recipe([*from_files, *own.args], usual_slice)


def _own_recipe(path: str) -> Path:
    file = local_path(path)
    if not file.is_file():
        names = " ".join(sorted(known.stem for known in _RECIPES.glob("*.yaml")))
        raise InputError(f"There is no recipe '{path}'. Give the path of a settings file, or one of: {names}.")
    return file


def _own_settings(path: str) -> Path:
    file = local_path(path)
    if not file.is_file():
        raise InputError(f"--settings {path} is not on this machine. Give the path of a YAML file here.")
    return file


def _spelt(option: click.Parameter, value: Any) -> list[str]:
    if isinstance(value, bool):
        return option.opts[:1] if value else option.secondary_opts[:1]
    values = value if option.multiple else [value]
    return [word for item in values if item is not None for word in (option.opts[0], str(item))]
