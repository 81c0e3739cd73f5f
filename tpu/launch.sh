#!/usr/bin/env bash
# From your own machine: copies the committed checkout to every host of a TPU VM or slice, sets it up, and starts a
# recipe there. It outlives the connection and logs to ~/jaxmodels.log. The same command again resumes.
# Usage: tpu/launch.sh [--dry-run] TPU_NAME ZONE RECIPE --ckpt MODEL --data gs://... --out gs://... --steps N
set -euo pipefail
cd "$(dirname "$0")/.."
source tpu/dry_run.sh
[[ ${1:-} != --dry-run ]] || shift

if (($# < 4)); then
    echo "Give a TPU's name, its zone, a recipe, and the flags of jaxmodels finetune." >&2
    exit 2
fi
name=$1 hosts=(--zone "$2" --worker all) archive=${TMPDIR:-/tmp}/jaxmodels.tar.gz
tpu/recipe.sh --dry-run finetune "${@:3}" >/dev/null
job=$(printf '%q ' tpu/recipe.sh finetune "${@:3}")

run git archive --prefix jaxmodels/ --output "$archive" HEAD
run gcloud compute tpus tpu-vm scp "$archive" "$name:" "${hosts[@]}"
run gcloud compute tpus tpu-vm ssh "$name" "${hosts[@]}" --command \
    "tar xzf jaxmodels.tar.gz && PYTHON=${PYTHON:-python3} jaxmodels/tpu/setup.sh"
run gcloud compute tpus tpu-vm ssh "$name" "${hosts[@]}" --command \
    "cd jaxmodels && source .venv/bin/activate && { nohup $job </dev/null >>~/jaxmodels.log 2>&1 & }"
