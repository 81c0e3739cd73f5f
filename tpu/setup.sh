#!/usr/bin/env bash
# On a TPU VM, in a checkout: installs jaxmodels with libtpu into .venv, with $PYTHON or else python3.
# If python3 is too old, as on a stock VM, uv fetches a newer one. Nothing needs root.
# With --launcher it installs into .venv-launcher without libtpu, which is what launch.sh needs on your own machine.
# Usage: tpu/setup.sh [--dry-run] [--launcher]
set -eo pipefail
cd "$(dirname "$0")/.."
source tpu/dry_run.sh
[[ $1 != --dry-run ]] || shift

fail() {
    echo "$1" >&2
    exit 2
}

case $* in
    '') venv=.venv project='.[tpu]' ;;
    --launcher) venv=.venv-launcher project=. ;;
    *) fail "Usage: tpu/setup.sh [--dry-run] [--launcher]" ;;
esac
python=${PYTHON:-python3}

is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }
has_module() { "$1" -c "import $2" 2>/dev/null; }

venv_is_usable() {
    is_new_enough "$venv/bin/python" && has_module "$venv/bin/python" pip &&
        [[ -z $PYTHON || $("$venv/bin/python" --version) == "$("$PYTHON" --version)" ]]
}

venv_by_uv() {
    PATH=$PATH:$PWD/.venv-uv/bin
    if ! command -v uv >/dev/null; then
        has_module "$python" pip ||
            fail "$python has no pip to fetch uv with. Run: sudo apt-get update && sudo apt-get install python3-pip"
        # --target needs neither the venv module nor the right to change the system's Python.
        run "$python" -m pip install --upgrade --target .venv-uv uv
    fi
    run rm -rf "$venv"
    run uv venv --seed --python "$1" "$venv" ||
        fail "uv could not set up Python $1. Let this machine reach GitHub, or install 3.11 or newer and set PYTHON."
}

if [[ -n $PYTHON ]] && ! is_new_enough "$PYTHON"; then
    fail "PYTHON is $PYTHON, which is missing or older than 3.11. Unset it, and a suitable Python is fetched."
fi
if venv_is_usable; then
    echo "Updating $venv." >&2
elif ! is_new_enough "$python"; then
    venv_by_uv 3.12
elif has_module "$python" ensurepip; then
    run "$python" -m venv --clear "$venv"
else # Ubuntu keeps ensurepip in a package of its own, python3-venv.
    venv_by_uv "$(command -v "$python")"
fi
run "$venv/bin/python" -m pip install -e "$project"
