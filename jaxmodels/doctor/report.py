"""Runs every check. Those that start JAX run in a child process, since a bad driver or kernel can crash or hang it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmodels.doctor import installation
from jaxmodels.doctor.installation import Check
from jaxmodels.progress import progress

_SECONDS_PER_CHECK = 600
_SIMULATED_DEVICES = 4


@dataclass(frozen=True)
class DoctorReport:
    ok: bool
    devices: list[dict[str, Any]]
    versions: dict[str, str]
    checks: list[Check]


def examine() -> DoctorReport:
    versions = installation.versions()
    attached = installation.attached_accelerators()
    checks = [installation.check_versions(versions), installation.check_plugins(versions)]
    events, failure = _run_child(_child_environment(versions, attached))
    devices: list[dict[str, Any]] = next((event["devices"] for event in events if "devices" in event), [])
    checks.append(installation.check_devices(attached, [device["platform"] for device in devices], versions))
    checks += [Check(**event["check"]) for event in events if "check" in event]
    if failure:
        begun = [event["begun"] for event in events if "begun" in event]
        checks.append(Check(begun[-1] if begun else "starting JAX", False, failure))
    return DoctorReport(all(check.ok for check in checks), devices, versions, checks)


def _child_environment(versions: dict[str, str], attached: dict[str, int]) -> dict[str, str]:
    # Simulated devices let a machine with no accelerator check sharding too.
    environment = {"JAX_NUM_CPU_DEVICES": str(_SIMULATED_DEVICES), **os.environ}
    platforms = environment.get("JAX_PLATFORMS")
    if platforms and "cpu" not in platforms:  # Results are compared with the CPU's.
        environment["JAX_PLATFORMS"] = f"{platforms},cpu"
    elif not platforms and "libtpu" in versions and "tpu" not in attached:  # It would look for one on the network.
        environment["JAX_PLATFORMS"] = "cuda,cpu" if "gpu" in attached else "cpu"
    return environment


def _run_child(environment: dict[str, str]) -> tuple[list[dict[str, Any]], str | None]:
    """Runs `hardware.py`, and returns its events and, if it did not finish, why. Its own output goes to stderr."""
    with tempfile.TemporaryDirectory() as folder, progress("Checking", None, "check") as bar:
        file = Path(folder, "events.jsonl")
        file.touch()
        command = [sys.executable, "-m", "jaxmodels.doctor.hardware", str(file)]
        failure = None
        with subprocess.Popen(command, env=environment, stdout=2) as child:
            while child.poll() is None:
                time.sleep(0.2)
                events = _events(file)
                bar.total = events[0]["checks"] if events else None
                bar.update(sum("check" in event for event in events) - bar.n)
                if time.time() - file.stat().st_mtime > _SECONDS_PER_CHECK:
                    failure = "It hung. On a slice of several hosts, run `doctor` on all of them at once."
                    child.kill()
        if child.returncode and not failure:
            failure = f"It ended the process with status {child.returncode}. The messages above may say why."
        return _events(file), failure


def _events(file: Path) -> list[dict[str, Any]]:
    """Parses the events so far, without the last line, which may be half-written."""
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]]
