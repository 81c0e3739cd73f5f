# LoRA over many hosts. Each group of four chips shares one copy of the weights.
lora-rank: 16
mesh: data=-1,fsdp=4

# These limits hold a run to the memory that its plan has.
sequence-length: 2048
images: 1
clips: 1

# The usual slice, with one example a chip.
topology: v5e-256
batch-size: 256
distributed: true
