"""Reads `--settings`, a YAML file of flags."""

from pathlib import Path
from typing import Any

import click
import yaml

from jaxmodels.files import read_text


def defaults_from(file: Path, command: click.Command) -> dict[str, Any]:
    """Returns the file's values under the names of the command's parameters."""
    values = yaml.load(read_text(file), yaml.BaseLoader)
    return {key.replace("-", "_"): value for key, value in values.items()}
