"""The log-mel front end of the Gemma audio towers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxmodels.settings import Settings


@dataclass(frozen=True)
class MelSpectrogram:
    frame_length: int
    fft_length: int
    min_frequency: float
    max_frequency: float
    preemphasis: float
    floor: float
    hop_length: int = 160
    bins: int = 128
    rate: int = 16_000

    def updated(self, settings: Settings, tower_bins: int | None) -> Self:
        """Returns these settings, overridden by those of a transformers feature extractor."""
        settings.require_one_of("dither", 0.0)
        settings.require_one_of("input_scale_factor", 1.0)
        settings.require_one_of("preemphasis_htk_flavor", True)
        settings.require_one_of("per_bin_mean", None)
        settings.require_one_of("per_bin_stddev", None)
        if tower_bins and settings.integer("feature_size", self.bins) != tower_bins:
            settings.refuse("feature_size", f"{tower_bins}, which is what the audio tower takes")
        return replace(
            self,
            frame_length=settings.integer("frame_length", self.frame_length),
            fft_length=settings.integer("fft_length", self.fft_length),
            min_frequency=settings.number("min_frequency", self.min_frequency),
            max_frequency=settings.number("max_frequency", self.max_frequency),
            preemphasis=settings.number("preemphasis", self.preemphasis),
            floor=settings.number("mel_floor", self.floor),
            hop_length=settings.integer("hop_length", self.hop_length),
            bins=settings.integer("feature_size", self.bins),
            rate=settings.integer("sampling_rate", self.rate),
        )

    def magnitudes(self, samples: np.ndarray) -> np.ndarray:
        """Returns mel magnitudes [frames, bins], before the floor and the logarithm, in which the families differ."""
        # The references cut frames one sample longer than they use, which decides how many there are.
        frames = np.lib.stride_tricks.sliding_window_view(samples, self.frame_length + 1)[:: self.hop_length, :-1]
        previous = np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
        window = np.hanning(self.frame_length + 1)[:-1].astype(np.float32)
        windowed = (frames - self.preemphasis * previous) * window
        return np.abs(np.fft.rfft(windowed.astype(np.float64), self.fft_length)) @ self._triangles()

    def _triangles(self) -> np.ndarray:
        # Evenly spaced on the HTK mel scale, which is the logarithm of 700 Hz plus the frequency.
        corners = np.geomspace(700 + self.min_frequency, 700 + self.max_frequency, self.bins + 2) - 700
        frequencies = np.fft.rfftfreq(self.fft_length, 1 / self.rate)
        return np.stack([np.interp(frequencies, corners[i : i + 3], [0, 1, 0]) for i in range(self.bins)], axis=1)
