# LoRA on every projection of the decoder, on one chip.
topology=v5e-1
flags=(--lora-rank 16 --batch-size 1)
