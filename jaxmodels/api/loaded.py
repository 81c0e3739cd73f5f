"""What every loaded model has."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.inference.compilation import use_persistent_cache
from jaxmodels.inference.towers import frames_at_once, run_frames
from jaxmodels.inputs.audio import AudioSource
from jaxmodels.inputs.image import ImageSource
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.tokenizer import Tokenizer
from jaxmodels.inputs.video import VideoSource
from jaxmodels.layers.specs import Quant
from jaxmodels.sharding import ONE_DEVICE, Devices
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.load import load_module


class Loaded:
    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: np.dtype,
        parts: Collection[str] | None = None,
        devices: Devices = ONE_DEVICE,
        quant: Quant | None = None,
    ) -> None:
        quant = checkpoint.choose_quant(quant)
        self._checkpoint, self._devices = checkpoint, devices
        self.family: str = checkpoint.family.name
        self.parts: tuple[str, ...] = tuple(parts or checkpoint.parts)
        for part in self.parts:
            checkpoint.require(part)
        self._processor: Any = checkpoint.processor(self.parts)
        use_persistent_cache()
        self.module: Any = load_module(checkpoint, self.parts, dtype, devices.mesh, quant)
        """An ordinary NNX module, for your own `jax.jit` and `jax.grad`."""

    def __repr__(self) -> str:
        return f"<jaxmodels.Model {self._checkpoint.name}: {self.family} with {', '.join(self.parts)}>"

    @property
    def tokenizer(self) -> Tokenizer:
        return self._checkpoint.tokenizer

    def embed(
        self,
        *,
        image: ImageSource | None = None,
        audio: AudioSource | None = None,
        video: VideoSource | None = None,
        text: str | None = None,
    ) -> np.ndarray:
        """The float32 features of one input.

        A language model gives its soft tokens, and Sapiens2 its backbone's tokens, as [tokens, width]. UniTok gives
        an embedding [width] of unit length.
        """
        sources = {"image": image, "audio": audio, "video": video, "text": text}
        if len(given := [kind for kind, source in sources.items() if source is not None]) != 1:
            raise InputError(f"Give exactly one input to embed: {' or '.join(sources)}.")
        return self._embeddings([self._media(given[0], sources[given[0]])])[0]

    def _batch(self, wanted: int | None) -> int:
        return wanted or frames_at_once(self._devices)

    def _embeddings(self, media: Sequence[Media], batch: int = 0) -> list[np.ndarray]:
        pairs = zip(media, run_frames(self.module, media, self._devices, batch=batch), strict=True)
        return [np.concatenate(frames[:, : item.rows]).astype(np.float32) for item, frames in pairs]

    def _media(self, kind: str, source: Any) -> Media:
        self._require(kind)
        return self._processor.text(source, self.tokenizer) if kind == "text" else self._processor.prepare(kind, source)

    def _require(self, *uses: str) -> None:
        for part in self._checkpoint.parts_for(*uses):
            if part not in self.parts:
                raise InputError(f"The {part} part was not loaded. Add it to `parts`.")
