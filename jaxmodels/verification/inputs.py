"""The text, picture and clip that both implementations are given. Each preprocesses them in its own way."""

from typing import Any

import numpy as np
from PIL import Image

from jaxmodels.inputs.media import Processor

# Some 600 tokens, so that it outruns Gemma's sliding window.
TEXT = " ".join(f"Day {day}: the café's river rose {day * 37 % 100} cm." for day in range(1, 41))


def picture_for(processor: Processor) -> Image.Image:
    """Returns a picture that needs no resizing, in which Pillow and torchvision round differently."""
    blocks = Image.fromarray(np.random.default_rng(0).integers(0, 256, (13, 13, 3), np.uint8))
    return blocks.resize(processor.natural_size(), Image.Resampling.NEAREST)


def clip_for(processor: Any) -> tuple[np.ndarray, int]:
    rate = processor.mel.rate
    time = np.arange(min(2 * rate, processor.longest_clip)) / rate
    chirp = 0.3 * np.sin(2 * np.pi * (200 + 900 * time) * time) * np.sin(7 * time)
    return (chirp + np.random.default_rng(0).normal(0, 0.02, len(time))).astype(np.float32), rate
