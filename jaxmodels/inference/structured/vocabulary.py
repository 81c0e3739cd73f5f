"""A model's tokens as bytes, which is how llguidance reads them."""

import re
from collections.abc import Collection

import llguidance

from jaxmodels.errors import InputError
from jaxmodels.inference.replies.syntax import syntax_of
from jaxmodels.inputs.text.tokenizer import Tokenizer

# llguidance's prefix for a token that no text matches, and that a grammar can only ask for by its id.
_SPECIAL = b"\xff"
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {chr(256 + i): byte for i, byte in enumerate(_OTHER_BYTES)}
"""The byte that each character of a byte-level vocabulary stands for."""


class Vocabulary:
    """The attributes without an underscore, and the call, are what `llguidance.TokenizerWrapper` asks for."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = sorted(token for token in stop_ids if token < size)
        if not self.stop_ids:
            raise InputError("The checkpoint names no stop token to end a structured reply. Give it an `eos_token_id`.")
        self.eos_token_id = self.stop_ids[0]
        markers = [marker for marker in syntax_of(tokenizer, has_tools=True).markers if marker != "{"]
        reserved = {*self.stop_ids, *map(tokenizer.token_id, markers)}
        # Some tokenizers drop the space that starts a text, so each token is decoded behind another.
        self._lead = tokenizer.encode("a", start=False)
        self._lead_length = len(tokenizer.decode(self._lead))
        spellings = [b"" if token in reserved else self._bytes_of(token) for token in range(size)]
        self.special_token_ids = [token for token, spelling in enumerate(spellings) if not spelling]
        self.tokens = [spelling or _SPECIAL + b"<[%d]>" % token for token, spelling in enumerate(spellings)]
        self._token_of_byte = {spelling[0]: token for token, spelling in enumerate(spellings) if len(spelling) == 1}
        self.for_llguidance = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=self.stop_ids)

    def special_id(self, marker: str) -> int | None:
        """Returns a marker's token, or None if the model spells it as ordinary text."""
        token = self._tokenizer.token_id(marker)
        is_special = token is not None and token < len(self.tokens) and self.tokens[token].startswith(_SPECIAL)
        return token if is_special else None

    def __call__(self, spelling: bytes) -> list[int]:
        """Tokenises text that a grammar forces in the middle of a reply, so that the model reads its usual tokens."""
        text = spelling.decode(errors="ignore")
        token_ids = self._tokenizer.encode(text, start=False)
        if not self._spells(token_ids, spelling):  # A tokenizer may start each text with a space.
            line_break = self._tokenizer.encode("\n", start=False)
            token_ids = self._tokenizer.encode(f"\n{text}", start=False)[len(line_break) :]
        if not self._spells(token_ids, spelling):
            token_ids = [self._token_of_byte[byte] for byte in spelling if byte in self._token_of_byte]
        return token_ids

    def _spells(self, token_ids: list[int], spelling: bytes) -> bool:
        is_known = all(token < len(self.tokens) for token in token_ids)
        return is_known and b"".join(self.tokens[token] for token in token_ids) == spelling

    def _bytes_of(self, token: int) -> bytes:
        """Returns what the token adds to a reply's text, which is nothing for a control token."""
        tokenizer = self._tokenizer
        if not tokenizer.has(token):
            return b""
        text = tokenizer.decode([*self._lead, token])[self._lead_length :]
        if text.startswith("<") and tokenizer.as_plain_text(text) != text:
            return b""
        if "\ufffd" not in text:
            return text.encode()
        # Part of a character decodes to the replacement mark, and only the token's name has its bytes.
        name = tokenizer.token(token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
        return text.encode()
