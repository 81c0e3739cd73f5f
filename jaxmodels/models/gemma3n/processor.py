"""Gemma 3n's image and audio preprocessing."""

import math
from typing import Any

import numpy as np
from PIL import Image

from jaxmodels.inputs.audio.loading import AudioSource, load_audio
from jaxmodels.inputs.audio.mel import MelSpectrogram
from jaxmodels.inputs.media import Media, Processor, padded_frames
from jaxmodels.inputs.pictures.image import ImageSource, PixelSettings, load_image, resize_width_first
from jaxmodels.models.common.processor_files import completed
from jaxmodels.models.gemma3n.config import Gemma3nConfig, MediaTokens
from jaxmodels.models.gemma3n.mobilenet_spec import MultiQuerySpec
from jaxmodels.settings import Settings

_RELEASED_MEL = MelSpectrogram(512, 1024, min_frequency=125, max_frequency=7600, preemphasis=0.97, floor=1e-5)
_SAMPLE_MULTIPLE = 128


class Gemma3nProcessor(Processor):
    kinds = ("image", "audio")

    def __init__(self, config: Gemma3nConfig, settings: Settings) -> None:
        self.config = config
        self._settings = settings
        mel_bins = config.audio.tower.mel_bins if config.audio else None
        self.mel = _RELEASED_MEL.updated(settings.section("feature_extractor"), mel_bins)
        image = settings.section("image_processor")
        self.size = image.section("size").integer("width", 768), image.section("size").integer("height", 768)
        self.pixels = PixelSettings.read(image, Image.Resampling.BILINEAR)
        if audio := config.audio:
            most_frames = audio.tokens.placeholder_count * 4 * audio.reduction
            self.longest_clip = min(self.longest_clip, most_frames * self.mel.hop_length)

    def image(self, source: ImageSource) -> Media:
        assert self.config.vision
        tokens = self.config.vision.tokens
        resized = resize_width_first(load_image(source), *self.size, self.pixels.resample)
        return _media("image", (self.pixels.values(resized)[None],), tokens.placeholder_count, tokens)

    def natural_size(self) -> tuple[int, int]:
        return self.size

    def audio(self, source: AudioSource) -> Media:
        assert self.config.audio
        tokens = self.config.audio.tokens
        frames_per_token = 4 * self.config.audio.reduction
        samples = load_audio(source, self.mel.rate, self.mel.frame_length + 1, self.longest_clip)
        samples = np.pad(samples, (0, -len(samples) % _SAMPLE_MULTIPLE))
        mel = np.log(np.maximum(self.mel.magnitudes(samples), self.mel.floor))
        return _media("audio", padded_frames(mel), math.ceil(len(mel) / frames_per_token), tokens)

    def files(self) -> dict[str, Any]:
        lengths = {f"{kind}_seq_length": tokens.placeholder_count for kind, tokens in self.config.media_tokens.items()}
        # The defaults of transformers' image processor are another model's.
        size = {"height": self.size[1], "width": self.size[0]}
        image = {"size": size, "resample": self.pixels.resample, "do_normalize": False}
        defaults = {
            "processor_class": "Gemma3nProcessor",
            "image_processor": {"image_processor_type": "SiglipImageProcessor", **image},
            "feature_extractor": {"feature_extractor_type": "Gemma3nAudioFeatureExtractor"},
        }
        return completed(self._settings, defaults, lengths) if lengths else {}

    def transformers_limit(self) -> str | None:
        if self.config.vision:
            for stage in self.config.vision.tower.stages:
                first = stage[0].blocks[0]
                last = stage[-1].blocks[-1]
                if isinstance(first, MultiQuerySpec) or isinstance(last, MultiQuerySpec) or first.stride == 1:
                    return (
                        "transformers cannot run this model: timm needs each stage of the vision tower to start with a "
                        "stride and not to end in attention. For a model that it runs, start from gemma4-nano or a "
                        "release."
                    )
        return None


def token_roles(config: Gemma3nConfig) -> dict[str, int]:
    roles: dict[str, int] = {}
    for kind, tokens in config.media_tokens.items():
        roles |= {f"bo{kind[0]}": tokens.begin, kind: tokens.placeholder_id, f"eo{kind[0]}": tokens.end}
    return roles


def _media(kind: str, arrays: tuple[np.ndarray, ...], count: int, tokens: MediaTokens) -> Media:
    placeholders = [tokens.placeholder_id] * tokens.placeholder_count
    expansion: tuple[str | int, ...] = ("\n\n", tokens.begin, *placeholders, tokens.end, "\n\n")
    return Media(kind, arrays, count, tokens.placeholder_count, tokens.placeholder_id, expansion)
