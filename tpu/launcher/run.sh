#!/usr/bin/env bash
# Runs the launcher with a Python that has jaxmodels' dependencies, and sets one up if there is none.
set -eo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

has_jaxmodels() { "$1" -I -c 'import importlib.metadata as m; m.version("jaxmodels")' 2>/dev/null; }

if has_jaxmodels python3; then
    python=python3
elif has_jaxmodels "$root/.venv/bin/python"; then
    python=$root/.venv/bin/python
else
    python=$root/.venv-launcher/bin/python
    if ! cmp -s "$root/pyproject.toml" "$root/.venv-launcher/installed.toml"; then
        echo "Installing jaxmodels into $root/.venv-launcher, to check flags with. This happens once." >&2
        PYTHON='' "$root/tpu/setup.sh" --launcher >&2 # $PYTHON names the hosts' Python, not this machine's.
        cp "$root/pyproject.toml" "$root/.venv-launcher/installed.toml"
    fi
fi
# The checkout comes first, so the code that checks the flags is the code that is sent. JAX must not look for a TPU here.
PYTHONPATH=$root JAX_PLATFORMS=cpu exec "$python" -P -m tpu.launcher "$@"
