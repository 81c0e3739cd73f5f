"""What Sapiens2 and UniTok do. Each public method has a batched twin for the command line and evaluation."""

import math
from collections.abc import Sequence

import numpy as np

from jaxmodels.api.loaded import Loaded
from jaxmodels.errors import InputError
from jaxmodels.inference.towers import run_frames
from jaxmodels.inputs.image import ImageSource, load_image
from jaxmodels.inputs.masks import mask_from_logits
from jaxmodels.inputs.media import LABEL_TEMPLATE, Media


class PictureMethods(Loaded):
    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the numbers that `segment` gives."""
        self._require("segment")
        return self.module.config.head.classes

    def segment(self, image: ImageSource) -> np.ndarray:
        """The class of each pixel, as uint8 [height, width] at the picture's own size."""
        self._require("segment")
        picture = load_image(image)
        return mask_from_logits(self._logits([self._media("image", picture)])[0], picture.size)

    def encode(self, image: ImageSource) -> np.ndarray:
        """The codes [codebooks, tokens] of the picture's central square."""
        self._require("encode")
        return self._codes([self._media("image", image)])[0]

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The picture, as float32 [height, width, 3] in -1..1."""
        return self._pictures([self._checked_codes(codes)])[0]

    def classify(self, image: ImageSource, labels: Sequence[str], template: str = LABEL_TEMPLATE) -> dict[str, float]:
        """Each label's probability, the likeliest first. The picture is matched with the label put in `template`."""
        texts = self._label_embeddings(labels, template)
        return self._ranked(self.embed(image=image), labels, texts)

    def _each(self, method: str, media: Sequence[Media], batch: int) -> list[np.ndarray]:
        return [frames[0] for frames in run_frames(self.module, media, self._devices, method, batch)]

    def _logits(self, pictures: Sequence[Media], batch: int = 0) -> list[np.ndarray]:
        self._require("segment")
        return self._each("__call__", pictures, batch)

    def _codes(self, pictures: Sequence[Media], batch: int = 0) -> list[np.ndarray]:
        self._require("encode")
        return self._each("encode", pictures, batch)

    def _pictures(self, codes: Sequence[np.ndarray], batch: int = 0) -> list[np.ndarray]:
        self._require("decode")
        return self._from_codes("decode", codes, batch)

    def _from_codes(self, method: str, codes: Sequence[np.ndarray], batch: int) -> list[np.ndarray]:
        return self._each(method, [Media("codes", (each[None],)) for each in codes], batch)

    def _checked_codes(self, codes: np.ndarray) -> np.ndarray:
        self._require("decode")
        codes, sizes = np.asarray(codes), self.module.config.quantizer
        if (
            codes.ndim != 2
            or len(codes) != sizes.codebooks
            or not 0 < math.isqrt(codes.shape[1]) ** 2 == codes.shape[1]
        ):
            raise InputError(
                f"The codes have shape {list(codes.shape)}. Give [{sizes.codebooks}, tokens] as `encode` does, "
                "where the tokens fill a square, as 256 do."
            )
        if codes.dtype.kind not in "iu":
            raise InputError(f"The codes are {codes.dtype}. Give integers, as `encode` does.")
        if codes.min() < 0 or codes.max() >= sizes.codebook_size:
            raise InputError(
                f"The codes run from {codes.min()} to {codes.max()}, and this model's from 0 to "
                f"{sizes.codebook_size - 1}. Give its own codes, with no offset between codebooks."
            )
        return codes.astype(np.int32)

    def _label_embeddings(self, labels: Sequence[str], template: str) -> np.ndarray:
        self._require("classify")
        if isinstance(labels, str) or not 2 <= len(set(labels)) == len(labels) or not all(map(str.strip, labels)):
            raise InputError("Give two or more different labels, none of them empty.")
        if "{}" not in template:
            raise InputError(f"The template '{template}' has no place for the label. Put {{}} in it.")
        return np.stack(self._embeddings([self._media("text", template.replace("{}", label)) for label in labels]))

    def _ranked(self, picture: np.ndarray, labels: Sequence[str], texts: np.ndarray) -> dict[str, float]:
        logits = math.exp(self.module.logit_scale[...]) * (texts @ picture).astype(np.float64)
        odds = np.exp(logits - logits.max())
        return {labels[index]: float(odds[index] / odds.sum()) for index in np.argsort(-logits, kind="stable")}
