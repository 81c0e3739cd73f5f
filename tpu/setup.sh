#!/usr/bin/env bash
# On a TPU VM, in a checkout: installs jaxmodels with libtpu into .venv. It needs Python 3.11 or newer as $PYTHON.
# Usage: tpu/setup.sh [--dry-run]
set -euo pipefail
cd "$(dirname "$0")/.."
source tpu/dry_run.sh

run "${PYTHON:-python3}" -m venv .venv
run .venv/bin/python -m pip install -e '.[tpu]'
