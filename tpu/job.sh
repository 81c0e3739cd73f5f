#!/usr/bin/env bash
# From your own machine: follows or stops the job that launch.sh started.
# Usage: tpu/job.sh status|wait|logs|stop TPU_NAME ZONE
exec "$(dirname "$0")/launcher/run.sh" job "$@"
