#!/usr/bin/env bash
# Trains a nano model from scratch, scores it on held-out data, and leaves it in WORK/FAMILY-nano.
# Needs scikit-learn and espeak-ng. Usage: scripts/train_nano.sh gemma3n|gemma4 WORK
set -euo pipefail
family=$1 work=$2 scripts=$(dirname "$0")
model=$work/$family-nano

[[ -f $work/train.jsonl ]] || python "$scripts/nano_data.py" "$work"
python "$scripts/nano_models.py" "$family" "$work/$family"
jaxmodels finetune --ckpt "$work/$family" --from-scratch --data "$work/train.jsonl" --out "$work/$family-run" \
    --steps 3000 --batch-size 16 --learning-rate 2e-3 --weight-decay 0.05 --save-every 500 --dtype float32

# Calibration gives the towers their ranges. The shipped model keeps those, with the float weights.
jaxmodels quantize --ckpt "$work/$family-run" --data "$work/train.jsonl" --limit 64 --out "$work/$family-int8" --dtype float32
python "$scripts/nano_pack.py" "$work/$family-run" "$work/$family-int8" "$model"

score() {
    echo "$1 $2: $(jaxmodels eval --ckpt "$model" --task exact-match --data "$work/$1.jsonl" --quant "$2" --batch-size 32 | tail -1)"
}
for data in digits speech; do
    for quant in clamp int8; do score $data $quant; done
    score $data-swapped clamp
done
