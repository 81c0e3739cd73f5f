#!/usr/bin/env bash
# From your own machine: checks the flags, copies this checkout to every host of a TPU VM or slice, sets it up, starts a
# recipe there and waits for its first step. The job outlives the connection. The same command again resumes.
# Usage: tpu/launch.sh [OPTIONS] TPU_NAME ZONE RECIPE --ckpt MODEL --data FILE --out gs://... --steps N
exec "$(dirname "$0")/launcher/run.sh" launch "$@"
