"""Short names and the released sizes, from the `checkpoints` folder."""

import functools
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmodels.errors import InputError

_PACKAGE = Path(__file__).parents[2]
# The wheel holds the folder inside the package, and a checkout holds it beside.
FOLDER = _PACKAGE / "checkpoints" if (_PACKAGE / "checkpoints").is_dir() else _PACKAGE.parent / "checkpoints"

# What to suggest when a download fails.
BUNDLED_MODEL = "--ckpt gemma3n-nano"
OPEN_MODELS = f"--ckpt smollm2 or {BUNDLED_MODEL}"


@dataclass(frozen=True)
class Release:
    repository: str
    config: Path
    licence: str
    folder: Path | None = None
    """Where a model that ships with the package is."""
    parts: tuple[str, ...] = ()
    """The parts that it has, if those are fewer than its config describes."""


@functools.cache
def _catalogue() -> dict[str, Any]:
    return tomllib.loads((FOLDER / "catalogue.toml").read_text())


def releases() -> dict[str, Release]:
    return {name: _release(name, entry) for name, entry in _catalogue()["names"].items()}


def _release(name: str, entry: dict[str, Any]) -> Release:
    licence = next(text for pattern, text in _catalogue()["licences"].items() if re.search(pattern, name))
    if "folder" in entry:
        folder = FOLDER / entry["folder"]
        return Release("", folder / "config.json", licence, folder=folder)
    config = FOLDER / "configs" / entry["config"]
    return Release(entry["repository"], config, licence, parts=tuple(entry.get("parts", ())))


def earlier_editions(folder: Path) -> list[Path]:
    """Returns the folders of a bundled model as earlier releases shipped it, which their runs still need."""
    editions = []
    for entry in _catalogue()["names"].values():
        if "earlier" in entry and (FOLDER / entry["folder"]).resolve() == folder.resolve():
            editions += [FOLDER / name for name in entry["earlier"]]
    return editions


def released_configs() -> list[Path]:
    return list(dict.fromkeys(release.config for release in releases().values() if not release.folder))


def refuse_unsupported(name: str) -> None:
    for entry in _catalogue()["unsupported"]:
        if re.search(entry["pattern"], name.rstrip("/").rpartition("/")[2], re.IGNORECASE):
            raise InputError(f"{entry['name']} is not supported. Use {entry['instead']}.")


def terms(repository: str) -> str | None:
    """Returns the notice for a user who downloads weights with limits on their use."""
    return next((entry["text"] for entry in _catalogue()["terms"] if re.search(entry["pattern"], repository)), None)
