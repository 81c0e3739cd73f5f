import math
from typing import Any

import click

from jaxmodels.cli.common import format_columns, json_flag, report


@click.command("list")
@json_flag
def list_models(as_json: bool) -> None:
    """List the short names, with their sizes and licences, and whether they are on this machine."""
    from jaxmodels.checkpoint.read.opening import open_without_weights
    from jaxmodels.checkpoint.sources.catalogue import releases
    from jaxmodels.checkpoint.sources.hub import Repository

    models: dict[str, dict[str, Any]] = {}
    for name, release in releases().items():
        checkpoint = open_without_weights(release.repository or str(release.folder), None, None, blank=True)
        parts = release.parts or checkpoint.parts
        models[name] = {
            "repository": release.repository or None,
            "parameters": sum(math.prod(link.shape) for link in checkpoint.table if link.part in parts),
            "licence": release.licence,
            "cached": bool(release.folder) or Repository(release.repository).is_cached(),
        }
    rows = [
        (
            name,
            model["licence"],
            _cache_status(model),
            _format_count(model["parameters"]),
            _format_bytes(2 * model["parameters"]),
        )
        for name, model in models.items()
    ]
    text = format_columns([("name", "licence", "cached", "parameters", "in bfloat16"), *rows], left=3)
    report({"models": models}, text, as_json)


def _cache_status(model: dict[str, object]) -> str:
    if model["repository"] is None:
        return "bundled"
    return "yes" if model["cached"] else "no"


def _format_count(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"


def _format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
