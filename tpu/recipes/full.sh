# AdamW on every weight, towers included, sharded over one host's chips.
topology=v5e-8
flags=(--train decoder,vision,audio --mesh fsdp=8 --batch-size 8)
