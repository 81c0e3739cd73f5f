# LoRA on int8 weights, which are rounded while they load.
topology=v5e-1
flags=(--lora-rank 16 --quant int8)
cluster=(--batch-size 1)
