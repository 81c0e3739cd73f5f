"""Decodes a reply one token at a time, in time that does not grow with its length."""

from collections.abc import Iterable

from jaxmodels.inputs.text.tokenizer import Tokenizer

_MAX_CONTEXT = 8


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, kept: Iterable[str] = ()) -> None:
        """Special tokens are left out of the text, unless they are among the `kept` ones."""
        self._tokenizer = tokenizer
        self._kept = {tokenizer.token_id(text): text for text in kept}
        # A token's spelling may depend on the one before it: some tokenizers drop the space that starts a text.
        self._context: list[int] = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        if token in self._kept:
            return self.flush() + self._kept[token]
        self._pending.append(token)
        # A character may span several tokens, and decodes to the replacement mark until it is whole.
        if self._tokenizer.decode(self._pending).endswith("\ufffd"):
            return ""
        return self.flush()

    def flush(self) -> str:
        """Returns the text of the tokens that have been held back."""
        decode = self._tokenizer.decode
        tokens = self._context + self._pending
        before = decode(self._context)
        whole = decode(tokens)
        text = whole[len(before) :] if whole.startswith(before) else decode(self._pending)
        self._context = self._pending if text else tokens[:_MAX_CONTEXT]
        self._pending = []
        return text
