#!/usr/bin/env bash
# Plans or runs a recipe: the name of one in tpu/recipes, or the path of your own settings file. Flags override it.
# Usage: tpu/recipe.sh [--dry-run] plan|finetune RECIPE --ckpt MODEL [more flags]
#
# In a recipe from tpu/recipes, `batch-size` and `distributed` are what finetune needs on its usual slice, `topology`.
# plan and launch.sh work those two out for the slice that they are given.
set -eo pipefail # No -u: the bash 3.2 of macOS takes an empty array for an unset one.
here=$(dirname "$0")
source "$here/dry_run.sh"
[[ $1 != --dry-run ]] || shift

fail() {
    echo "$1" >&2
    exit 2
}

[[ $1 =~ ^(plan|finetune)$ ]] || fail "Give plan or finetune, then a recipe."
for word in "${@:3}"; do
    [[ ${word%%=*} != --settings ]] ||
        fail "--settings would replace the recipe. Copy what you need of it into your file, and give that as the recipe."
done

named=$here/recipes/$2.yaml
if [[ -f $named && $1 == plan ]]; then
    # No flag can unset a file's batch size, so the other lines, each a plain `key: value`, become flags.
    flags=()
    while IFS=': ' read -r key value; do
        case $key in
            '' | '#'* | batch-size | distributed) ;;
            *) flags+=("--$key" "$value") ;;
        esac
    done <"$named"
elif [[ -f $named ]]; then
    flags=(--settings "$named")
elif [[ -f $2 ]]; then
    flags=(--settings "$2")
else
    names=$(basename -s .yaml "$here"/recipes/*.yaml | xargs)
    fail "There is no recipe '$2'. Give the path of a settings file, or one of: $names."
fi
PATH=$PATH:$here/../.venv/bin # Where setup.sh installs, for a shell that has not activated it.
run jaxmodels "$1" "${flags[@]}" "${@:3}"
