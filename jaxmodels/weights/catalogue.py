"""Short names and the released sizes, from the `checkpoints` folder."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# The wheel holds the folder inside the package, and a checkout holds it beside.
FOLDER = _PACKAGE / "checkpoints" if (_PACKAGE / "checkpoints").is_dir() else _PACKAGE.parent / "checkpoints"

OPEN_MODEL = "smollm2"
"""What to suggest when a download is refused, since it needs no account."""


@dataclass(frozen=True)
class Release:
    repository: str
    config: Path


@functools.cache
def releases() -> dict[str, Release]:
    entries = tomllib.loads((FOLDER / "catalogue.toml").read_text())
    return {name: Release(entry["repository"], FOLDER / "configs" / entry["config"]) for name, entry in entries.items()}


def released_configs() -> list[Path]:
    return list(dict.fromkeys(release.config for release in releases().values()))
