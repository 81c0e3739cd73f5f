# LoRA over 64 hosts. Each group of four chips shares one copy of the weights.
topology=v5e-256
flags=(--lora-rank 16 --mesh data=64,fsdp=4 --batch-size 256)
cluster=(--distributed)
