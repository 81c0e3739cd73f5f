# LoRA on every projection of the decoder. One chip is enough.
lora-rank: 16

# These limits hold a run to the memory that its plan has.
sequence-length: 2048
images: 1
clips: 1

# The usual slice, with one example a chip.
topology: v5e-1
batch-size: 1
