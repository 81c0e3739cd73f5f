# @title Install jaxmodels, and show the devices { display-mode: "form" }
# A notebook in Colab has no files beside it, so each holds a copy of this cell. Edit it in notebooks/first_cell.py.
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

# @markdown A git URL, or the path of a wheel, zip or folder. If empty: the checkout around here, or an upload.
SOURCE = ""  # @param {type:"string"}


def find_source(given: str, here: Path) -> str:
    """Always a URL, since pip would look a bare name up in an index, where this project is not."""
    if "://" in given:
        return given if given.startswith("git+") or given.endswith((".whl", ".zip", ".gz")) else f"git+{given}"
    around = [folder for folder in (here, *here.parents) if (folder / "jaxmodels/py.typed").exists()]
    around = [folder for folder in around if (folder / "pyproject.toml").exists()]
    uploads = [file for suffix in ("whl", "zip", "tar.gz") for file in here.glob(f"jaxmodels*.{suffix}")]
    folders = [file.parents[1] for file in here.glob("*/jaxmodels/py.typed")]
    found = [here / Path(given).expanduser()] if given else around[:1] or folders + uploads
    if len(found) != 1 or not found[0].exists():
        raise RuntimeError(
            f"Need one copy of jaxmodels, and found {[each.name for each in found if each.exists()] or 'none'}. "
            f"Upload its wheel, zip or folder to {here}, or set SOURCE to its git URL or path. Then run all again."
        )
    return found[0].as_uri()


def choose_extras(installed: dict[str, str], attached: str | None) -> list[str]:
    """A plugin works only with the jax of its own release, so any that is here must be upgraded too."""
    plugins = {"libtpu": "tpu", "jax-cuda12-plugin": "cuda12", "jax-cuda13-plugin": "cuda"}
    extras = [extra for name, extra in plugins.items() if name in installed]
    return extras or {"TPU": ["tpu"], "GPU": ["cuda12"], None: []}[attached]


def versions() -> dict[str, str]:
    importlib.invalidate_caches()
    found = reversed(list(importlib.metadata.distributions()))
    return {str(each.name).lower().replace("_", "-"): each.version for each in found}


def install(*requirements: str) -> None:
    """Upgrades packages that the kernel has already imported, in such a way that it needs no restart."""
    if "jax" in sys.modules:
        raise RuntimeError("The old jax is in use, and cannot be replaced. Restart the session, and run all again.")
    # Compiled code cannot be unloaded. So numpy loads its lazy parts now, which keeps them all of one version.
    for name in dir(numpy := sys.modules.get("numpy")):
        getattr(numpy, name)
    before = versions()
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--no-warn-conflicts", *requirements]
    done = subprocess.run(pip, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{done.stderr[-3000:]}\npip failed, as above. Check SOURCE, and run all again.")
    for name in (name for name, version in versions().items() if before.get(name, version) != version):
        files = {str(file.locate()) for file in importlib.metadata.files(name) or ()}
        loaded = {key: getattr(module, "__dict__", {}).get("__file__") for key, module in sys.modules.copy().items()}
        stale = [key for key, file in loaded.items() if file in files]
        if stale and name == "protobuf":  # Orbax refuses the old one. The new one can do without its compiled part.
            os.environ["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = "python"
            stale = [key for key in loaded if key.startswith("google.protobuf") or key.endswith("_pb2")]
        elif any(str(loaded[key]).endswith(".so") for key in stale):
            print(f"{name} {before[name]} was already loaded, and stays in use until the session restarts.")
            continue
        for key in stale:
            del sys.modules[key]


def show_devices(attached: str | None) -> None:
    import jax

    from jaxmodels.parallel.gpus import prepare_for_gpus

    prepare_for_gpus()  # `load` would do this, but listing the devices starts JAX before then.
    print(f"jax {jax.__version__} on", ", ".join(device.device_kind for device in jax.devices()))
    if attached and jax.default_backend() == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise RuntimeError(f"JAX does not see the {attached}. `!jaxmodels doctor` says why, and what to install.")


if __name__ == "__main__":
    attached = "TPU" if os.environ.get("TPU_ACCELERATOR_TYPE") else "GPU" if Path("/dev/nvidiactl").exists() else None
    if "jaxmodels" not in (installed := versions()):
        extras = ",".join(choose_extras(installed, attached))
        print(f"Installing jaxmodels[{extras}], which takes a minute or two.")
        install(f"jaxmodels[{extras}] @ {find_source(SOURCE.strip(), Path.cwd())}", "matplotlib")
    show_devices(attached)
