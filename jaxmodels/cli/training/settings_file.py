"""Reads `--settings`, a YAML file of flags.

Values stay text, and go through the same parsing as flags. YAML's own types would make a string of 1e-4, and a number
in base 60 of 10:12.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import click
import yaml

from jaxmodels.errors import InputError
from jaxmodels.files import read_text
from jaxmodels.training.config.other_names import our_keyword_for, pointer

_NULL = "tag:yaml.org,2002:null"
_BOOLEAN = "tag:yaml.org,2002:bool"
_OF_ONE_COMMAND = (
    *("topology", "slices", "memory", "scored", "exact"),
    *("resume", "distributed", "coordinator", "processes", "process_id"),
)
"""The flags of `plan` alone, and of `finetune` alone. One file serves both, so each passes over the other's."""


def defaults_from(file: Path, command: click.Command) -> dict[str, Any]:
    """Returns the file's values under the names of the command's parameters."""
    options = _options_by_key(command)
    defaults: dict[str, Any] = {}
    for key_node, value_node in _entries(file):
        place = f"{file}, line {key_node.start_mark.line + 1}"
        key = _key_of(str(key_node.value))
        if key not in options:
            if key in _OF_ONE_COMMAND:
                continue
            raise InputError(f"{place}: `{key_node.value}` is no setting. {_cure(key, options)}")
        option = options[key]
        if option.name in defaults:
            raise InputError(f"{place}: `{key_node.value}` is set a second time. Keep one of the two.")
        try:
            defaults[str(option.name)] = _value(value_node, key, option)
        except click.BadParameter as error:
            raise InputError(f"{place}: `{key_node.value}` cannot be used: {error.message}") from error
    return {name: value for name, value in defaults.items() if value is not None}


def _entries(file: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        root = yaml.compose(read_text(file), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"{file} is not valid YAML: {problem:.300}. Write a line such as `steps: 100`.") from error
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{file} holds no settings. Write a flag on each line, as in `steps: 100`.")
    return root.value


def _options_by_key(command: click.Command) -> dict[str, click.Option]:
    options = (param for param in command.params if isinstance(param, click.Option) and param.expose_value)
    return {_key_of(flag): option for option in options for flag in (*option.opts, *option.secondary_opts)}


def _key_of(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


def _cure(key: str, known: Collection[str]) -> str:
    if ours := our_keyword_for(key, known):
        return pointer(ours, f"`{ours.replace('_', '-')}`")
    return "The keys are the flags that --help lists, with no sections."


def _value(node: yaml.Node, key: str, option: click.Option) -> Any:
    if node.tag == _NULL:
        return None
    if option.is_flag:
        is_on = click.BOOL.convert(_text(node), option, None)
        is_negation = key in map(_key_of, option.secondary_opts)
        return is_on != is_negation
    if node.tag == _BOOLEAN and isinstance(option.flag_value, str | float):  # A flag whose value is optional.
        return option.flag_value if click.BOOL.convert(node.value, option, None) else None
    if option.multiple:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [option.type.convert(_text(item), option, None) for item in items]
    return option.type.convert(_joined(node), option, None)


def _joined(node: yaml.Node) -> str:
    """Spells a list or a mapping as its flag does, as in q_proj,v_proj or prompt=question."""
    if isinstance(node, yaml.SequenceNode):
        return ",".join(map(_text, node.value))
    if isinstance(node, yaml.MappingNode):
        return ",".join(f"{_text(name)}={_text(value)}" for name, value in node.value)
    return _text(node)


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise click.BadParameter("it is nested too deeply. Give it as you would give its flag.")
    return node.value
