"""`export`: the weights, their gap from the model that they came from, and the files that hand them over."""

FORMATS = ("safetensors", "peft", "gguf", "gguf-lora")
GAP_TOKENS = 2048
"""How many tokens a gap is measured on by default."""
