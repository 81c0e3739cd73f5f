"""An image or a clip, prepared for a tower."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.inputs.text.tokenizer import Tokenizer

TOWER_OF = {"image": "vision", "audio": "audio", "video": "vision"}
TOWERS = ("vision", "audio")
TRANSCRIPTION_PROMPT = "Transcribe this audio."
LABEL_TEMPLATE = "a photo of a {}."


@dataclass(frozen=True)
class Media:
    kind: str
    arrays: tuple[np.ndarray, ...]
    """The tower's arguments, padded to one of a few shapes. Their leading axis counts frames, and is 1 for a still."""
    soft_tokens: int | None = None
    """How many soft tokens each frame yields, where the tower pads them."""
    placeholder_count: int = 0
    """How many prompt positions each frame fills, which is more where a family pads to a fixed count."""
    token: int = 0
    """The id that a chat template writes once for this input, and that then marks each of its placeholders."""
    expansion: tuple[str | int, ...] = ()
    """The text and token ids that take the place of the template's one token."""
    grid_width: int = 0
    """How many tokens make a row of the frame, for a decoder whose RoPE gives them rows and columns (M-RoPE)."""
    enclosure: tuple[int, ...] = ()
    """Two tokens that a template may write around `token`, and whose place the expansion then takes too."""

    @property
    def total_placeholders(self) -> int:
        return self.placeholder_count * len(self.arrays[0])

    @cached_property
    def digest(self) -> bytes:
        """A hash of what the tower gets."""
        digest = hashlib.sha256(repr([(array.shape, array.dtype.name) for array in self.arrays]).encode())
        for array in self.arrays:
            digest.update(array.tobytes())
        return digest.digest()

    def same_content(self, other: "Media") -> bool:
        return all(map(np.array_equal, self.arrays, other.arrays))


class Processor:
    """Prepares a family's media. This base takes none; a family adds a method for each kind that it names."""

    kinds: ClassVar[tuple[str, ...]] = ()
    longest_clip = 480_000
    """The length of the longest clip, in samples at 16 kHz."""

    def largest(self, kind: str) -> Media:
        """Returns a blank image or clip that takes as much memory as any."""
        blank = (np.zeros(self.longest_clip), 16_000) if kind == "audio" else np.zeros((64, 64))
        return self.prepare(kind, blank)

    def natural_size(self) -> tuple[int, int]:
        """Returns the width and height of a picture that needs no resizing."""
        raise NotImplementedError

    def files(self) -> dict[str, Any]:
        """Returns the settings files to write beside a new checkpoint, where copying the old one's would not do."""
        return {}

    def set_max_image_tokens(self, limit: int) -> None:
        """Sets the most tokens that a picture may take, in place of what the checkpoint's settings say."""
        tokens = self.largest("image").placeholder_count
        if tokens > limit:
            raise InputError(f"This model makes {tokens} tokens of every picture. Leave out --max-image-tokens.")

    def text(self, text: str, tokenizer: Tokenizer) -> Media:
        """Prepares a text for a family that has a text tower."""
        raise NotImplementedError

    def prepare(self, kind: str, source: Any) -> Media:
        if isinstance(source, Media):
            return source
        if kind not in self.kinds:
            raise InputError(f"This model takes no {kind} input. Give it {' or '.join(('text', *self.kinds))}.")
        return getattr(self, kind)(source)


def padded_frames(mel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pads a clip's frames to one of six lengths, up to 30 s of a spectrogram, and returns them with their mask."""
    length = next((size for size in (128, 256, 512, 1024, 2048, 3008) if size >= len(mel)), len(mel))
    padded = np.pad(mel.astype(np.float32), ((0, length - len(mel)), (0, 0)))
    mask = np.arange(length) < len(mel)
    return padded[None], mask[None]
