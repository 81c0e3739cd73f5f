#!/usr/bin/env bash
# A `jaxmodels` that notes how it was called, and then runs the cloud's `behaviour`, or else trains until it is stopped.
printf '%s\0' "$@" >~/arguments
printf '%s' "$HF_TOKEN" >~/token-seen
echo $$ >>~/starts

idle() { for _ in {1..600}; do sleep 0.1; done; }
train() {
    printf '\rTraining:   1%%|  | 1/100 [00:09<15:00,  9.00s/step, loss 2.5000, 9.0 tokens/s]' >&2
    idle
}

trap 'echo "Saved."; exit 143' TERM
# shellcheck source=/dev/null
if [[ -e ~/../../behaviour ]]; then source ~/../../behaviour; else train; fi
