# LoRA over many hosts. Each group of four chips shares one copy of the weights.
topology=v5e-256
flags=(--lora-rank 16 --mesh data=-1,fsdp=4)
cluster=(--batch-size 256 --distributed)
