"""`python eval.py --ckpt X` is `jaxmodels eval --ckpt X`."""

import sys

try:
    from jaxmodels.cli import main
except ModuleNotFoundError as error:
    sys.exit(f"{error.name} is not installed. Run `make eval` once, and then `source .venv/bin/activate`.")

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
