"""Installs the libtpu that this environment's jax asks for into a folder of its own."""

import subprocess
import sys
from importlib.metadata import requires

wanted = next(each.partition(";")[0] for each in requires("jax") or () if each.startswith("libtpu"))
subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", sys.argv[1], wanted], check=True)
