"""How large an input may be. Each limit is well above real use, and is checked before the memory is spent."""

from jaxmodels.errors import InputError

HEADER_BYTES = 100_000_000
"""Of a checkpoint's header, and of a JSON file of settings."""
TENSORS = 500_000
"""In one file. Qwen3.5-397B, with a tensor for each expert, has under 100,000 in all."""
HEADER_VALUES = 4_000_000
"""In a GGUF header's lists. Gemma's tokenizer has 800,000."""
NESTING = 64
AXES = 8
LAYERS = 1024
PIXELS = 250_000_000
"""Phones take pictures of up to 200 million."""
CLIP_SAMPLES = 100_000_000
"""Over all channels. Each model limits a clip's length too."""
TEMPLATE_SECONDS = 30
"""To render a conversation. Real templates take about a millisecond for a few messages."""
TEMPLATE_BYTES = 500_000_000
"""Of the process that renders it."""
TEMPLATE_CHARACTERS = 50_000_000


def require_within(limit: int, count: int, what: str, source: object) -> None:
    if count > limit:
        raise InputError(f"{source} has {count:,} {what}, and the limit is {limit:,}. Check that it is the right file.")
