#!/usr/bin/env bash
# Run on a TPU VM, in a checkout: installs jaxmodels with libtpu and lists the chips. --dry-run prints the commands.
set -euo pipefail
cd "$(dirname "$0")/.."

run() { "$@"; }
if [[ "${1:-}" == --dry-run ]]; then
    run() { echo "$@"; }
fi

run "${PYTHON:-python3}" -m venv .venv
run .venv/bin/python -m pip install -e '.[tpu]'
run .venv/bin/python -c 'import jax; print(jax.devices("tpu"))'
