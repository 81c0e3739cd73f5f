"""Qwen3.5's preprocessing. A picture keeps its own resolution, within limits on its area."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from jaxmodels.errors import InputError
from jaxmodels.inputs.media import Media, Processor
from jaxmodels.inputs.pictures.image import ImageSource, PixelSettings, load_image, resize_width_first
from jaxmodels.inputs.pictures.video import VideoSource, load_video
from jaxmodels.models.qwen3_5.config import QwenConfig, VisionConfig
from jaxmodels.settings import Settings

_RELEASED_AREAS = {"image": (65_536, 16_777_216), "video": (4096, 25_165_824)}
_LONGEST_ASPECT = 200
_STRICT = "jaxmodels_strict_size"
_FEWEST_PADDED_TOKENS = 16


@dataclass(frozen=True)
class Resizing:
    pixels: PixelSettings
    smallest: int
    largest: int
    strict: bool = False
    """Whether `largest` also holds for a tiny or very thin picture, which transformers lets round past it."""

    @classmethod
    def read(cls, settings: Settings, kind: str) -> Self:
        size = settings.section("size")
        smallest, largest = _RELEASED_AREAS[kind]
        return cls(
            PixelSettings.read(settings, Image.Resampling.BICUBIC, normalized=True),
            settings.integer("min_pixels", size.integer("shortest_edge", smallest)),
            settings.integer("max_pixels", size.integer("longest_edge", largest)),
            settings.flag(_STRICT, False),
        )

    def size(self, sides: tuple[int, ...], unit: int, frames: int = 1) -> tuple[int, ...]:
        """Resizes to multiples of `unit`, whose area over all the frames is within the limits."""
        size = self._as_transformers(sides, unit, frames)
        while self.strict and frames * math.prod(size) > self.largest:
            shrunk = list(size)
            shrunk[int(np.argmax(size))] -= unit
            size = tuple(shrunk)
        return tuple(map(int, size))

    def _as_transformers(self, sides: tuple[int, ...], unit: int, frames: int) -> tuple[int, ...]:
        if max(sides) > _LONGEST_ASPECT * min(sides):
            raise InputError(f"The picture is {sides[0]} by {sides[1]}, over {_LONGEST_ASPECT} to 1. Crop it.")
        rounded = tuple(round(side / unit) * unit for side in sides)
        area = frames * math.prod(sides)
        if frames * math.prod(rounded) > self.largest:
            return tuple(max(math.floor(side / math.sqrt(area / self.largest) / unit), 1) * unit for side in sides)
        if frames * math.prod(rounded) < self.smallest:
            return tuple(math.ceil(side * math.sqrt(self.smallest / area) / unit) * unit for side in sides)
        return rounded

    def values(self, image: Image.Image, size: tuple[int, ...]) -> np.ndarray:
        return self.pixels.values(resize_width_first(image, size[0], size[1], self.pixels.resample))


class QwenProcessor(Processor):
    kinds = ("image", "video")

    def __init__(self, config: QwenConfig, settings: Settings) -> None:
        self._config = config
        self._settings = {kind: settings.section(f"{kind}_processor") for kind in self.kinds}
        self._resizing = {kind: Resizing.read(section, kind) for kind, section in self._settings.items()}
        self._settings["video"].require_one_of("cap_pixels_per_frame", False)

    @property
    def _tower(self) -> VisionConfig:
        assert self._config.vision
        return self._config.vision

    def largest(self, kind: str) -> Media:
        """Returns a picture of 1,024 tokens. The released limit of 16,384 would not fit in a sequence."""
        return self.image(np.zeros((1024, 1024)))

    def set_max_image_tokens(self, limit: int) -> None:
        if limit < 1:
            raise InputError(f"max-image-tokens is {limit}. Give at least 1.")
        resizing = self._resizing["image"]
        area = limit * (self._tower.patch * self._tower.merge) ** 2
        self._resizing["image"] = replace(resizing, smallest=min(resizing.smallest, area), largest=area, strict=True)

    def natural_size(self) -> tuple[int, int]:
        width, height = self._resizing["image"].size((448, 320), self._tower.patch * self._tower.merge)
        return width, height

    def image(self, source: ImageSource) -> Media:
        image = load_image(source)
        resizing = self._resizing["image"]
        tower = self._tower
        pixels = resizing.values(image, resizing.size(image.size, tower.patch * tower.merge))
        return self._media("image", np.broadcast_to(pixels, (1, tower.frames, *pixels.shape)), [""])

    def video(self, source: VideoSource) -> Media:
        """Takes two frames a second, evenly spaced. Each pair of them is a picture that follows its timestamp."""
        resizing = self._resizing["video"]
        tower = self._tower
        chosen: set[int] = set()

        def choose(times: list[float]) -> set[int]:
            chosen.update(np.linspace(0, len(times) - 1, self._frame_count(times)).round().astype(int).tolist())
            return chosen

        times = []
        frames: list[np.ndarray] = []
        unit = tower.patch * tower.merge
        for time, image in load_video(source, choose):
            if not frames:
                enlargement = max(unit / min(image.size), 1)
                sides = tuple(int(side * enlargement) for side in image.size)
                size = resizing.size(sides, unit, _rounded_up(len(chosen), tower.frames))
            times.append(time)
            frames.append(resizing.values(image, size))
        # The last frame is repeated to fill its group.
        frame_numbers = np.arange(_rounded_up(len(frames), tower.frames)).clip(max=len(frames) - 1)
        groups = frame_numbers.reshape(-1, tower.frames)
        stamps = [f"<{(times[group[0]] + times[group[-1]]) / 2:.1f} seconds>" for group in groups]
        return self._media("video", np.stack(frames)[groups], stamps)

    def files(self) -> dict[str, Any]:
        """Returns the released settings if the checkpoint has none, since transformers' defaults differ."""
        if self._config.vision is None:
            return {}
        tower = self._tower
        files = {}
        shared = {"patch_size": tower.patch, "temporal_patch_size": tower.frames, "merge_size": tower.merge}
        defaults = {**shared, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "processor_class": "Qwen3VLProcessor"}
        for kind, prefix, name in (
            ("image", "", "Qwen2VLImageProcessor"),
            ("video", "video_", "Qwen3VLVideoProcessor"),
        ):
            if not self._settings[kind]:
                smallest, largest = _RELEASED_AREAS[kind]
                size = {"shortest_edge": smallest, "longest_edge": largest}
                files[f"{prefix}preprocessor_config.json"] = {**defaults, "size": size, f"{kind}_processor_type": name}
        resizing = self._resizing["image"]
        stated = self._settings["image"]
        if resizing != Resizing.read(stated, "image"):
            values = files.get("preprocessor_config.json")
            if values is None:
                values = dict(stated.updated({}, without=("min_pixels", "max_pixels")).values)
            size = {"shortest_edge": resizing.smallest, "longest_edge": resizing.largest}
            files["preprocessor_config.json"] = {**values, "size": size, _STRICT: True}
        return files

    def _frame_count(self, times: list[float]) -> int:
        settings = self._settings["video"]
        duration = times[-1] * len(times) / max(len(times) - 1, 1)
        # The margin is for containers, which round their frames' times.
        wanted = int(duration * settings.number("fps", 2) + 0.005)
        return min(max(wanted, settings.integer("min_frames", 4)), settings.integer("max_frames", 768), len(times))

    def _media(self, kind: str, pixels: np.ndarray, stamps: list[str]) -> Media:
        """Cuts pixels [pictures, frames, height, width, 3] into patches, with those of one token side by side."""
        tower = self._tower
        patch = self._tower.patch
        merge = self._tower.merge
        down, across = (length // (patch * merge) for length in pixels.shape[2:4])
        blocks = pixels.reshape(len(pixels), tower.frames, down, merge, patch, across, merge, patch, 3)
        tokens = down * across
        patches = blocks.transpose(0, 2, 5, 3, 6, 1, 4, 7, 8).reshape(len(pixels), tokens * merge**2, -1)
        padded = np.pad(patches, ((0, 0), (0, (_padded_count(tokens) - tokens) * merge**2), (0, 0)))
        grids = np.tile(np.array([down, across], np.int32) * merge, (len(pixels), 1))
        image_id, video_id = tower.placeholder_ids
        placeholder_id = video_id if kind == "video" else image_id
        begin, end = tower.enclosure
        expansion: list[str | int] = []
        placeholders = [placeholder_id] * tokens
        for stamp in stamps:
            expansion += [stamp, begin, *placeholders, end]
        return Media(kind, (padded, grids), tokens, tokens, placeholder_id, tuple(expansion), across, tower.enclosure)


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _padded_count(tokens: int) -> int:
    """Rounds up to a power of two, or three quarters of one, which makes 21 sizes up to the released limit."""
    power = max(1 << (tokens - 1).bit_length(), _FEWEST_PADDED_TOKENS)
    return power * 3 // 4 if power > _FEWEST_PADDED_TOKENS and tokens <= power * 3 // 4 else power
