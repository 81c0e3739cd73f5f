"""Finds what is installed and attached, without importing JAX, which may be the thing that is broken."""

import contextlib
import os
import platform
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_PACKAGES = re.compile(r"jaxmodels|jax|jaxlib|flax|optax|orbax-checkpoint|numpy|huggingface-hub")
_PLUGINS = re.compile(r"libtpu(-nightly)?|jax-(cuda|rocm)\d+-(plugin|pjrt)")
PCI_DEVICES = Path("/sys/bus/pci/devices")
# Google's PCI vendor id, with the ids of the v3, v4, v5p, v5e, v6e and 7x. It also makes disks and network cards.
_TPUS = {("0x1ae0", device) for device in ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")}
_EXTRAS = {"tpu": "`tpu` extra", "gpu": "`cuda` extra, or `cuda12` for a driver older than 580"}


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def versions() -> dict[str, str]:
    names = {canonicalize_name(distribution.name or "") for distribution in metadata.distributions()}
    shown = sorted(name for name in names if _PACKAGES.fullmatch(name) or _PLUGINS.fullmatch(name))
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in shown}


def check_versions(installed: dict[str, str]) -> Check:
    wanted = _requirements("jaxmodels", "") | _requirements("jax", "")
    if wrong := _unmet(wanted, installed):
        return Check("versions", False, f"{wrong} Install jaxmodels again, which brings the versions that it needs.")
    return Check("versions", True, "as jaxmodels requires")


def check_plugins(installed: dict[str, str]) -> Check:
    """Checks that the plugins match jax. pip upgrades jax without them, and JAX then falls back to the CPU."""
    plugins = {name: version for name, version in installed.items() if _PLUGINS.fullmatch(name)}
    if len({name.split("-")[1] for name in plugins if name.startswith("jax-")}) > 1:
        return Check("plugins", False, f"{', '.join(plugins)} clash. Uninstall those of one CUDA version.")
    with_jaxlib = Requirement(f"plugin=={installed.get('jaxlib', '0')}.*")
    wanted = dict.fromkeys(plugins, with_jaxlib)
    if libtpu := _requirements("jax", "tpu").get("libtpu"):
        wanted |= {name: libtpu for name in plugins if name.startswith("libtpu")}
    if wrong := _unmet(wanted, installed):
        extra = next((name for name in ("cuda12", "cuda13", "rocm") if name in wrong), "tpu")
        return Check("plugins", False, f"{wrong} Run `pip install 'jax[{extra}]=={installed.get('jax')}'`.")
    return Check("plugins", True, f"{', '.join(plugins)}, as jax requires" if plugins else "none is installed")


def attached_accelerators() -> dict[str, int]:
    """Counts the TPUs and GPUs that the operating system shows."""
    counts = {"tpu": 0, "gpu": 0}
    for device in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor_id = (device / "vendor").read_text().strip()
            device_id = (device / "device").read_text().strip()
            if (vendor_id, device_id) in _TPUS:
                counts["tpu"] += 1
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True)
        counts["gpu"] = len(re.findall(r"^GPU \d+", listing.stdout, re.MULTILINE))
    return {kind: count for kind, count in counts.items() if count}


def check_devices(attached: dict[str, int], platforms: list[str], installed: dict[str, str]) -> Check:
    """Checks that JAX sees the attached accelerators. `platforms` has an entry for each device that JAX found."""
    if not platforms:
        return Check("devices", False, "JAX did not start.")
    for kind in attached.keys() - set(platforms):
        hiding = [name for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES") if name in os.environ]
        if not any(name.startswith("libtpu" if kind == "tpu" else "jax-cuda") for name in installed):
            cure = f"Install jaxmodels with its {_EXTRAS[kind]}."
        elif hiding:
            assignments = " and ".join(f"{name}={os.environ[name]}" for name in hiding)
            cure = f"Check {assignments}, and JAX's messages above."
        else:
            cure = "Check the plugin, the driver, JAX's messages above, and that no other process holds it."
        return Check("devices", False, f"This machine has {attached[kind]} {kind.upper()}, unseen by JAX. {cure}")
    return Check(
        "devices", True, "no accelerator is attached" if platforms[0] == "cpu" else "JAX sees the accelerators"
    )


def _requirements(package: str, extra: str) -> dict[str, Requirement]:
    with contextlib.suppress(metadata.PackageNotFoundError):
        listed = map(Requirement, metadata.requires(package) or ())
        applying = (
            requirement
            for requirement in listed
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra})
        )
        return {canonicalize_name(requirement.name): requirement for requirement in applying}
    return {}


def _unmet(wanted: dict[str, Requirement], installed: dict[str, str]) -> str:
    return " ".join(
        f"{name} is {installed[name]}, and must be {str(requirement.specifier).removeprefix('==')}."
        for name, requirement in wanted.items()
        if name in installed and not requirement.specifier.contains(installed[name], prereleases=True)
    )
