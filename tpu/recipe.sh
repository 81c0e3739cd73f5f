#!/usr/bin/env bash
# Plans or runs a recipe from tpu/recipes. Flags given here override the recipe's.
# Usage: tpu/recipe.sh [--dry-run] plan|finetune RECIPE --ckpt MODEL [more flags]
set -euo pipefail
here=$(dirname "$0")
source "$here/dry_run.sh"
[[ ${1:-} != --dry-run ]] || shift

if [[ ! ${1:-} =~ ^(plan|finetune)$ || ! -f $here/recipes/${2:-}.sh ]]; then
    echo "Give plan or finetune, then a recipe: $(basename -s .sh "$here"/recipes/*.sh | xargs)." >&2
    exit 2
fi
cluster=()
source "$here/recipes/$2.sh"
[[ $1 == finetune ]] || cluster=(--topology "$topology")
run jaxmodels "$1" --sequence-length 2048 "${flags[@]}" "${cluster[@]}" "${@:3}"
