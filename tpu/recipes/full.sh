# AdamW on every weight, towers included, sharded over all the chips.
topology=v5e-8
flags=(--train all --mesh fsdp=-1)
cluster=(--batch-size 8)
