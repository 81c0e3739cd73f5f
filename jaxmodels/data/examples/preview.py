"""Shows an example as the model reads it, with its targets marked."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxmodels.data.examples.tokens import TokenExample
from jaxmodels.data.rows.row import Row
from jaxmodels.inputs.text.tokenizer import Tokenizer

_REPEATED_TAG = re.compile(r"(<[^<>\s]+>)\1{2,}")


@dataclass(frozen=True)
class Preview:
    place: str
    example: TokenExample
    tokenizer: Tokenizer

    def as_json(self) -> dict[str, Any]:
        kinds = [item.kind for item in self.example.media]
        return {
            "row": self.place,
            "text": self.tokenizer.spell(self.example.prompt.token_ids),
            "targets": [text for is_target, text in self._stretches() if is_target],
            "tokens": self.example.length,
            "images": kinds.count("image"),
            "clips": kinds.count("audio"),
            "videos": kinds.count("video"),
        }

    def as_text(self, longest: int | None = None) -> str:
        """A medium's tokens are counted and not repeated. A text of over `longest` characters loses its middle."""
        text = "".join(f"⟦{text}⟧" if is_target else text for is_target, text in self._stretches())
        text = _REPEATED_TAG.sub(lambda tags: f"{tags[1]}(x{len(tags[0]) // len(tags[1])})", text)
        if longest and len(text) > longest:
            text = f"{text[: longest // 2]}\n[... `jaxmodels preview` shows it whole ...]\n{text[-longest // 2 :]}"
        targets = self.example.scored.sum()
        marked = f", with {targets} targets between ⟦ and ⟧" if targets else ""
        return f"{self.place}: {self.example.length} tokens{marked}\n{text.rstrip()}"

    def _stretches(self) -> Iterator[tuple[bool, str]]:
        pairs = zip(self.example.scored.tolist(), self.example.prompt.token_ids, strict=True)
        for is_target, run in itertools.groupby(pairs, key=lambda pair: pair[0]):
            yield is_target, self.tokenizer.spell([token for _, token in run])


def previews_of(row: Row, examples: Mapping[str, TokenExample], tokenizer: Tokenizer) -> list[Preview]:
    """Takes the row's sequences by name, such as "chosen". A row's only sequence has an empty name."""
    return [
        Preview(f"{row.place}, {name}" if name else row.place, example, tokenizer) for name, example in examples.items()
    ]
