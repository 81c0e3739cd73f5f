# LoRA on 4-bit weights, which are rounded while they load and stay packed.
lora-rank: 16
quant: int4

# These limits hold a run to the memory that its plan has.
sequence-length: 2048
images: 1
clips: 1

# The usual slice, with one example a chip.
topology: v5e-1
batch-size: 1
