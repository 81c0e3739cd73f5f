import sys

from tpu.launcher.cli import main

main(sys.argv[1], sys.argv[2:])
