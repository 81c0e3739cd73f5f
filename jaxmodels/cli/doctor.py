import collections
import dataclasses
import sys

import click

from jaxmodels.cli.common import format_columns, json_flag, report


@click.command()
@json_flag
def doctor(as_json: bool) -> None:
    """Check the installation and this host's devices, in a few minutes and offline. Exits with 1 if a check fails."""
    from jaxmodels.doctor.report import examine

    diagnosis = examine()
    kinds = collections.Counter(device["kind"] for device in diagnosis.devices)
    devices = ", ".join("the CPU" if kind == "cpu" else f"{count} x {kind}" for kind, count in kinds.items())
    about = format_columns([*diagnosis.versions.items(), ("running on", devices or "nothing")], left=2)
    checks = format_columns(
        [(check.name, "ok" if check.ok else "FAILED", check.detail) for check in diagnosis.checks], left=3
    )
    verdict = "All is well." if diagnosis.ok else "Some checks failed."
    note = "Figures are relative errors against one CPU in float32."
    report(dataclasses.asdict(diagnosis), f"{about}\n\n{checks}\n\n{note} {verdict}", as_json)
    if not diagnosis.ok:
        sys.exit(1)
