# shellcheck shell=bash
# Sourced by the other scripts. `run` runs a command, or prints it if the script's first argument is --dry-run.
if [[ ${1:-} == --dry-run ]]; then
    run() { printf '%q ' "$@"; echo; }
else
    run() { "$@"; }
fi
