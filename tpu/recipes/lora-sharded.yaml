# LoRA on a model that one chip cannot hold, with its weights sharded over all the chips.
lora-rank: 16
mesh: fsdp=-1

# These limits hold a run to the memory that its plan has.
sequence-length: 2048
images: 1
clips: 1

# The usual slice, with one example a chip.
topology: v5e-8
batch-size: 8
