"""UniTok's preprocessing: the transform with which its authors validate, and CLIP's cleaning of text."""

import html

import numpy as np
from PIL import Image

from jaxmodels.errors import InputError
from jaxmodels.inputs.media import Media, Processor
from jaxmodels.inputs.pictures.image import ImageSource, load_image
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.models.unitok.config import UniTokConfig
from jaxmodels.progress import log
from jaxmodels.settings import Settings


class UniTokProcessor(Processor):
    kinds = ("image",)

    def __init__(self, config: UniTokConfig, settings: Settings) -> None:
        self.config = config
        self._has_warned = False

    def image(self, source: ImageSource) -> Media:
        """Crops the central square, and scales it to -1..1."""
        image = load_image(source)
        side = self.config.image_size
        width, height = (side * length // min(image.size) for length in image.size)
        left, top = (round((length - side) / 2) for length in (width, height))
        square = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))
        return Media("image", (np.asarray(square, np.float32)[None] / 127.5 - 1,))

    def text(self, text: str, tokenizer: Tokenizer) -> Media:
        import ftfy  # Slow to import.

        assert self.config.text
        max_position_embeddings = self.config.text.max_position_embeddings
        vocab_size = self.config.text.vocab_size
        unescaped = html.unescape(html.unescape(ftfy.fix_text(text)))
        ids = tokenizer.encode_marked(" ".join(unescaped.split()).lower())
        # CLIP's end token comes last, and has the largest id.
        if len(ids) < 2 or ids[-1] != max(ids) or ids[-1] >= vocab_size:
            raise InputError(f"{tokenizer.file} is not this model's kind of tokenizer. Give CLIP's tokenizer.json.")
        if len(ids) > max_position_embeddings and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The model reads only the first %d tokens of a text, and '%.40s...' has %d.",
                max_position_embeddings,
                text,
                len(ids),
            )
        *body, end_token = ids
        ids = [*body[: max_position_embeddings - 1], end_token]
        padded = np.pad(np.array(ids, np.int32), (0, max_position_embeddings - len(ids)))
        return Media("text", (padded[None],))
