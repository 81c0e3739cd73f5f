"""Gemma 4's image, video and audio preprocessing."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxmodels.errors import InputError
from jaxmodels.inputs.audio.loading import AudioSource, load_audio
from jaxmodels.inputs.audio.mel import MelSpectrogram
from jaxmodels.inputs.media import Media, Processor, padded_frames
from jaxmodels.inputs.pictures.image import ImageSource, PixelSettings, load_image, resize_width_first
from jaxmodels.inputs.pictures.video import VideoSource, load_video
from jaxmodels.models.common.processor_files import completed
from jaxmodels.models.gemma4.config import Gemma4Config, Markers
from jaxmodels.settings import Settings

_RELEASED_MEL = MelSpectrogram(320, 512, min_frequency=0, max_frequency=8000, preemphasis=0, floor=1e-3)
# transformers resizes to no other counts of tokens. For another, it is given a count that it accepts and told not to
# resize, and the true count goes under a key that only jaxmodels reads.
_TRANSFORMERS_BUDGETS = (70, 140, 280, 560, 1120)
_TRUE_BUDGET = "jaxmodels_soft_tokens"
# transformers does not cut 12B's clips at 30 s as it does the others'. This is ten minutes.
_LONGEST_WAVEFORM = 9_600_000


class _Patches(NamedTuple):
    """One frame's patches, in pooling order and padded to the budget."""

    values: np.ndarray
    positions: np.ndarray
    token_count: int


class Gemma4Processor(Processor):
    kinds = ("image", "audio", "video")

    def __init__(self, config: Gemma4Config, settings: Settings) -> None:
        self.config = config
        self._settings = settings
        extractor = settings.section("feature_extractor")
        audio = config.audio
        self.mel = _RELEASED_MEL.updated(extractor, audio.tower.mel_bins if audio and audio.tower else None)
        if audio and not audio.tower:
            extractor.require_one_of("audio_samples_per_token", audio.output_size)
        image = _with_true_budget(settings.section("image_processor"))
        video = _with_true_budget(settings.section("video_processor"))
        self.image_pixels = PixelSettings.read(image, Image.Resampling.BICUBIC)
        self.video_pixels = PixelSettings.read(video, Image.Resampling.BICUBIC)
        self.image_budget = image.integer("max_soft_tokens", 280)
        self.frame_budget = video.integer("max_soft_tokens", 70)
        self.frames = video.integer("num_frames", 32)

    def image(self, source: ImageSource) -> Media:
        assert self.config.vision
        image = load_image(source)
        markers = self.config.vision.image
        size = self._size(image, self.image_budget)
        resample = self.image_pixels.resample
        # Pillow's own order of passes is that of DeepMind's code. 12B's only reference resizes with torchvision.
        resized = resize_width_first(image, *size, resample) if self.config.unified else image.resize(size, resample)
        patches = self._patches(self.image_pixels.values(resized), self.image_budget)
        arrays = (patches.values[None], patches.positions[None])
        count = patches.token_count
        return Media("image", arrays, count, count, markers.placeholder_id, _marked(markers, count))

    def video(self, source: VideoSource) -> Media:
        """Takes evenly spaced frames, each after its timestamp. A video with few frames gives them all."""
        assert self.config.vision
        markers = self.config.vision.video
        frames: list[_Patches] = []
        expansion: list[str | int] = []
        for time, image in load_video(source, lambda times: np.arange(self.frames) * len(times) // self.frames):
            if not frames:
                size = self._size(image, self.frame_budget)
            resized = resize_width_first(image, *size, self.video_pixels.resample)
            patches = self._patches(self.video_pixels.values(resized), self.frame_budget)
            separator = " " if frames else ""
            expansion.append(f"{separator}{int(time // 60):02}:{int(time % 60):02} ")
            expansion += _marked(markers, patches.token_count)
            frames.append(patches)
        arrays = (np.stack([frame.values for frame in frames]), np.stack([frame.positions for frame in frames]))
        count = frames[-1].token_count
        return Media("video", arrays, count, count, markers.placeholder_id, tuple(expansion))

    def audio(self, source: AudioSource) -> Media:
        assert self.config.audio
        markers = self.config.audio.markers
        if self.config.audio.tower:
            lead = self.mel.frame_length // 2
            samples = load_audio(source, self.mel.rate, self.mel.frame_length + 1 - lead, self.longest_clip)
            frames = np.log(self.mel.magnitudes(np.pad(samples, (lead, 0))) + self.mel.floor)
            count = math.ceil(len(frames) / 4)
        else:
            samples = load_audio(source, self.mel.rate, 1, _LONGEST_WAVEFORM)
            samples_per_token = self.config.audio.output_size
            frames = np.pad(samples, (0, -len(samples) % samples_per_token)).reshape(-1, samples_per_token)
            count = len(frames)
        return Media("audio", padded_frames(frames), count, count, markers.placeholder_id, _marked(markers, count))

    def set_max_image_tokens(self, limit: int) -> None:
        most = max(self.image_budget, *_TRANSFORMERS_BUDGETS)
        if not 1 <= limit <= most:
            released = ", ".join(map(str, _TRANSFORMERS_BUDGETS))
            raise InputError(f"max-image-tokens is {limit}. Give 1 to {most}; Gemma 4 was trained on {released}.")
        self.image_budget = limit

    def natural_size(self) -> tuple[int, int]:
        return self._size(Image.new("1", (1, 1)), self.image_budget)

    def files(self) -> dict[str, Any]:
        vision = self.config.vision
        if not (vision or self.config.audio):
            return {}
        model = "Gemma4Unified" if self.config.unified else "Gemma4"
        defaults = {
            "processor_class": f"{model}Processor",
            "image_processor": {"image_processor_type": f"{model}ImageProcessor"},
            "video_processor": {"video_processor_type": f"{model}VideoProcessor"},
            "feature_extractor": {"feature_extractor_type": f"{model}AudioFeatureExtractor"},
        }
        sizes = {"patch_size": vision.patch, "pooling_kernel_size": vision.pool} if vision else {}
        budgets = {"image_processor": self.image_budget, "video_processor": self.frame_budget}
        changed = {key: sizes | _accepted_budget(budget) for key, budget in budgets.items()}
        stated = self._settings.section("image_processor")
        if self.image_budget != _with_true_budget(stated).integer("max_soft_tokens", 280):
            resized = {"max_soft_tokens": self.image_budget, "do_resize": True, _TRUE_BUDGET: None}
            changed["image_processor"] = resized | changed["image_processor"]
        return completed(self._settings, defaults, changed)

    def transformers_limit(self) -> str | None:
        unaccepted = [
            budget for budget in (self.image_budget, self.frame_budget) if budget not in _TRANSFORMERS_BUDGETS
        ]
        if not unaccepted or self.config.vision is None:
            return None
        budget = unaccepted[0]
        width, height = self._size(Image.new("1", (1, 1)), budget)
        return (
            f"transformers cannot resize a picture to this model's {budget} tokens, so its processor will not resize. "
            f"Do that first: a square picture becomes {width} by {height}, bicubic."
        )

    def _size(self, image: Image.Image, budget: int) -> tuple[int, int]:
        """Returns the largest size of about the image's shape that yields at most `budget` tokens."""
        assert self.config.vision
        side = self.config.vision.token_side
        factor = math.sqrt(budget * side**2 / (image.width * image.height))
        across, down = (math.floor(factor * length / side) for length in image.size)
        if not (across and down):
            long_side = min(max(image.size) // min(image.size), budget)
            across, down = (long_side, 1) if across else (1, long_side)
        return across * side, down * side

    def _patches(self, pixels: np.ndarray, budget: int) -> _Patches:
        vision = self.config.vision
        assert vision
        patch, pool = (vision.patch, vision.pool) if vision.tower else (vision.token_side, 1)
        down, across = (length // (patch * pool) for length in pixels.shape[:2])
        if pool * max(down, across) > vision.position_count:
            raise InputError(
                f"The picture is too long and thin for this model's {vision.position_count} positions. Crop it."
            )
        squares = pixels.reshape(down, pool, patch, across, pool, patch, 3).transpose(0, 3, 1, 4, 2, 5, 6)
        row, column, y, x = np.indices((down, across, pool, pool), np.int32).reshape(4, -1)
        positions = np.stack([column * pool + x, row * pool + y], axis=-1)
        padding = ((0, budget * pool**2 - len(positions)), (0, 0))
        patches = np.pad(squares.reshape(len(positions), -1), padding)
        return _Patches(patches, np.pad(positions, padding, constant_values=-1), down * across)


def token_roles(config: Gemma4Config) -> dict[str, int]:
    roles: dict[str, int] = {}
    if config.vision:
        roles |= {
            "boi": config.vision.image.begin,
            "image": config.vision.image.placeholder_id,
            "eoi": config.vision.image.end,
        }
    if config.audio:
        roles |= {
            "boa": config.audio.markers.begin,
            "audio": config.audio.markers.placeholder_id,
            "eoa": config.audio.markers.end,
        }
    return roles


def _accepted_budget(budget: int) -> dict[str, Any]:
    """Returns the changes to a processor's settings with which transformers accepts this budget."""
    if budget in _TRANSFORMERS_BUDGETS:
        return {}
    next_larger = next((accepted for accepted in _TRANSFORMERS_BUDGETS if accepted > budget), _TRANSFORMERS_BUDGETS[-1])
    return {"max_soft_tokens": next_larger, "do_resize": False, _TRUE_BUDGET: budget}


def _with_true_budget(settings: Settings) -> Settings:
    if _TRUE_BUDGET not in settings:
        return settings
    return settings.updated({"max_soft_tokens": settings.integer(_TRUE_BUDGET)}, without=("do_resize",))


def _marked(markers: Markers, placeholder_count: int) -> tuple[int, ...]:
    placeholders = [markers.placeholder_id] * placeholder_count
    return markers.begin, *placeholders, markers.end
