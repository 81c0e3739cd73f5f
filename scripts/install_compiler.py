"""Installs the TPU or GPU compiler that goes with this environment's jax into a folder of its own.

python scripts/install_compiler.py tpu|cuda FOLDER
"""

import subprocess
import sys
from importlib.metadata import requires, version

platform, folder = sys.argv[1:]
if platform == "tpu":
    wanted = [next(each.partition(";")[0] for each in requires("jax") or () if each.startswith("libtpu"))]
else:
    wanted = [f"jax-cuda13-{part}=={version('jaxlib')}" for part in ("plugin", "pjrt")]
subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *wanted], check=True)
