"""Gemma 3n's image and audio preprocessing."""

import math

import numpy as np
from PIL import Image

from jaxmodels.inputs.audio import AudioSource, load_audio
from jaxmodels.inputs.image import ImageSource, load_image, resize_width_first
from jaxmodels.inputs.media import Media, Processor, padded_frames
from jaxmodels.inputs.mel import MelSpectrogram
from jaxmodels.models.gemma3n.config import Gemma3nConfig, MediaTokens
from jaxmodels.settings import Settings

_RELEASED_MEL = MelSpectrogram(512, 1024, min_frequency=125, max_frequency=7600, preemphasis=0.97, floor=1e-5)
_LONGEST_CLIP = 480_000
_SAMPLE_MULTIPLE = 128


class Gemma3nProcessor(Processor):
    kinds = ("image", "audio")

    def __init__(self, config: Gemma3nConfig, settings: Settings) -> None:
        self.config = config
        self.mel = _RELEASED_MEL.updated(settings.section("feature_extractor"))
        image = settings.section("image_processor")
        image.only("do_resize", True)
        image.only("resample", *map(int, Image.Resampling))
        self.size = image.section("size").integer("width", 768), image.section("size").integer("height", 768)
        self.resample = image.integer("resample", int(Image.Resampling.BILINEAR), least=0)
        self.scale = image.number("rescale_factor", 1 / 255) if image.flag("do_rescale", True) else 1.0
        normalized = image.flag("do_normalize", False)
        self.mean = image.several("image_mean", float, 0.5, count=3) if normalized else 0.0
        self.std = image.several("image_std", float, 0.5, count=3) if normalized else 1.0

    def image(self, source: ImageSource) -> Media:
        assert self.config.vision
        resized = resize_width_first(load_image(source), *self.size, self.resample)
        pixels = ((np.asarray(resized) * self.scale - self.mean) / self.std).astype(np.float32)
        return _media("image", (pixels[None],), self.config.vision.tokens.slots, self.config.vision.tokens)

    def audio(self, source: AudioSource) -> Media:
        assert self.config.audio
        tokens, frames_per_token = self.config.audio.tokens, 4 * self.config.audio.reduction
        longest = min(_LONGEST_CLIP, tokens.slots * frames_per_token * self.mel.hop_length)
        samples = load_audio(source, self.mel.rate, self.mel.frame_length + 1, longest)
        samples = np.pad(samples, (0, -len(samples) % _SAMPLE_MULTIPLE))
        mel = np.log(np.maximum(self.mel.magnitudes(samples), self.mel.floor))
        return _media("audio", padded_frames(mel), math.ceil(len(mel) / frames_per_token), tokens)


def _media(kind: str, arrays: tuple[np.ndarray, ...], rows: int, tokens: MediaTokens) -> Media:
    expansion: tuple[str | int, ...] = ("\n\n", tokens.begin, *[tokens.slot] * tokens.slots, tokens.end, "\n\n")
    return Media(kind, arrays, rows, tokens.slots, tokens.slot, expansion)
