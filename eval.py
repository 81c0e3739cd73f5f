"""`python eval.py --ckpt X` is `jaxmodels eval --ckpt X`."""

import sys

from jaxmodels.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
