# LoRA on every projection of the decoder. One chip is enough.
topology=v5e-1
flags=(--lora-rank 16)
cluster=(--batch-size 1)
