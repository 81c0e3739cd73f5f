"""Completes processor settings that were enough for jaxmodels, so that transformers can open them."""

from collections.abc import Mapping
from typing import Any

from jaxmodels.settings import Settings


def completed(
    settings: Settings, defaults: Mapping[str, Any], changed: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the file to write, if any. `defaults` fill the gaps in the settings, and `changed` overrules them."""
    stated = {key: value for key, value in settings.values.items() if value != {}}
    merged = _merged(_merged(defaults, stated), changed or {})
    return {} if merged == stated else {"processor_config.json": merged}


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**under, **over}
    for key, section in over.items():
        if isinstance(section, dict) and isinstance(under.get(key), dict):
            merged[key] = under[key] | section
    return merged
