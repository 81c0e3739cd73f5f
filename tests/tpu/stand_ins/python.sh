#!/usr/bin/env bash
# A Python, with its venv and pip, that installs nothing. Usage: python.sh VERSION MODULES ARGUMENTS...
# Each call is noted in ~/installs. `pip install -e` makes job.sh the environment's `jaxmodels`.
set -e
here=$(dirname "$0") version=$1 modules=$2
shift 2

program() {
    mkdir -p "$(dirname "$1")"
    printf '#!/usr/bin/env bash\n%s "$@"\n' "$2" >"$1"
    chmod +x "$1"
}
make_venv() { program "$2/bin/python" "VENV=$PWD/$2 exec $here/python.sh $1 pip"; }

[[ $1 == -c || $1 == --version ]] || echo "$version $*" >>~/installs
case $* in
    --version) echo "Python $version" ;;
    '-c import sys;'*) exec real-python -I -S -c "import sys; sys.version_info = (${version/./,}); $2" ;;
    '-c import importlib.metadata'* | '-I -c import importlib.metadata'*) exit 1 ;;
    '-c import '*) [[ $modules == *"${2#import }"* ]] ;;
    '-m venv --clear '*) [[ $modules == *ensurepip* ]] && make_venv "$version" "$4" ;;
    '-m pip install --upgrade --target '*' uv') program "$6/bin/uv" "exec $here/python.sh uv none" ;;
    'venv --seed --python '*)
        [[ ! -e ~/no-github ]] || exit 2
        if [[ -x $4 ]]; then make_venv "$("$4" --version | cut -d ' ' -f 2)" "$5"; else make_venv "$4" "$5"; fi
        ;;
    '-m pip install -e '*)
        [[ ! -e ~/full-disk ]] || { echo "ERROR: No space left on device" && exit 1; }
        [[ $version != 3.10 ]] || { echo "ERROR: Package 'jaxmodels' requires a different Python" && exit 1; }
        program "$VENV/bin/jaxmodels" "exec $here/job.sh"
        ;;
    '-P -m tpu.launcher '*) echo "The launcher ran in $VENV." ;;
    *) echo "The stand-in Python does not know: $*" >&2 && exit 99 ;;
esac
