"""Text to token ids and back, with the special tokens and chat template that go with a vocabulary."""

import bisect
import contextlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.inputs.text.template import ChatTemplate
from jaxmodels.settings import Settings

_BREAK = "\ufdd0"
"""A character that Unicode keeps for a program's own use. No token may span it."""


class Tokenizer:
    def __init__(self, file: Path, *, starts_with_bos: bool = False, sentencepiece_template: str | None = None) -> None:
        """`starts_with_bos` is for a family whose texts start with BOS even if its tokenizer does not add one."""
        self.file = file
        self.is_sentencepiece = _is_sentencepiece(file)
        self._backend = _open_sentencepiece(file) if self.is_sentencepiece else _open_backend(file)
        settings = Settings.read_if_present(file.with_name("tokenizer_config.json"))
        self.special_tokens = _special_tokens(Settings.read_if_present(file.with_name("special_tokens_map.json")))
        self.special_tokens |= _special_tokens(settings)
        self.template = ChatTemplate.find(file.parent)
        if self.is_sentencepiece and sentencepiece_template and not self.template:
            self.template = ChatTemplate(sentencepiece_template, "jaxmodels")
        bos = self.token_id(self.special_tokens.get("bos_token", "<bos>"))
        adds_bos = self._backend.encode("", add_special_tokens=True).ids[:1] == [bos]
        self.bos_id = bos if starts_with_bos or adds_bos or settings.flag("add_bos_token", False) else None
        self.eos_id = self.token_id(self.special_tokens.get("eos_token", "<eos>"))

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """Tokenises a text. With `start`, the ids begin with exactly one BOS if the family uses one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text holds a broken character at position {error.start}. Give UTF-8.") from error
        first, *rest = text.split(_BREAK)
        ids = self._ids(first)
        for piece in rest:  # After a line break, so that a tokenizer which starts each text with a space adds none.
            ids += self._ids(f"\n{piece}")[len(self._ids("\n")) :]
        if not start or self.bos_id is None:
            return ids
        repeats = next((i for i, token in enumerate(ids) if token != self.bos_id), len(ids))
        return [self.bos_id, *ids[repeats:]]

    def encode_marked(self, text: str) -> list[int]:
        """Tokenises a text, with whatever special tokens the file itself puts around it."""
        self.encode(text)  # This refuses a broken character.
        return list(self._backend.encode(text, add_special_tokens=True).ids)

    def knows_none_of(self, text: str) -> bool:
        """Tells whether a text is all unknown tokens."""
        unknown = self.token_id(self.special_tokens.get("unk_token", "<unk>"))
        return set(self.encode(text, start=False)) == {unknown}

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=True)

    def spell(self, ids: Sequence[int]) -> str:
        """Decodes with the special tokens spelt out."""
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def as_plain_text(self, text: str) -> str:
        """Marks the control tokens that a text spells, so that `encode` takes them as ordinary characters."""
        while True:  # Control tokens may overlap, so one pass can leave some whole.
            text, count = self._control.subn(lambda match: match[0][0] + _BREAK + match[0][1:], text)
            if not count:
                return text

    def token_spans(self, text: str, ids: Sequence[int], spans: Sequence[tuple[int, int]]) -> list[slice]:
        """Returns the tokens that overlap each span of characters, where `ids` is the encoded `text`.

        Not every back end gives offsets, so each bound is found by encoding again from the control token before it.
        """
        has_bos_added = self.bos_id is not None and not text.startswith(self.token(self.bos_id))
        # The text's start and each control token are anchors, with an offset in `starts` and a token in `indexes`.
        starts = [0]
        searched = 1 if has_bos_added else 0
        indexes = [searched]
        for match in self._control.finditer(text):
            with contextlib.suppress(ValueError):  # `encode` drops a repeated BOS.
                searched = ids.index(self.token_id(match[0]), searched) + 1
                starts.append(match.start())
                indexes.append(searched - 1)

        def boundary(offset: int, *, round_up: bool) -> int:
            control = bisect.bisect_right(starts, offset) - 1
            index = indexes[control]
            head = self.encode(text[starts[control] : offset], start=False)
            whole = shared_length(head, ids[index : index + len(head)])
            if whole == len(head):
                return index + whole
            # The text's end was tokenised otherwise than the same place in the whole, so characters are counted.
            wanted = len(self.spell(head))
            end = index + whole
            while end < len(ids) and len(self.spell(ids[index : end + 1])) <= wanted:
                end += 1
            if round_up and len(self.spell(ids[index:end])) < wanted:
                end += 1
            return end

        return [slice(boundary(start, round_up=False), boundary(end, round_up=True)) for start, end in spans]

    @cached_property
    def _control(self) -> re.Pattern[str]:
        # tokenizers 1.0 has `added_tokens` in place of the method.
        added = getattr(self._backend, "added_tokens", None) or self._backend.get_added_tokens_decoder()
        tokens = [token.content for token in added.values() if token.special and len(token.content) > 1]
        tokens.sort(key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def _ids(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def has(self, token_id: int) -> bool:
        return self._backend.id_to_token(token_id) is not None

    def token(self, token_id: int) -> str:
        token = self._backend.id_to_token(token_id)
        if token is None:
            raise InputError(f"{self.file} has no token {token_id}, which the model uses. Give the model's tokenizer.")
        return token


def bos_adder(token: str, number: int) -> dict[str, Any]:
    """Returns a tokenizer.json `post_processor` that starts each text with `token`. transformers heeds only that."""
    bos = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }


def _is_sentencepiece(file: Path) -> bool:
    """Recognises the protocol buffer, which starts with its first piece: two nested fields, each numbered 1."""
    with file.open("rb") as stream:
        head = stream.read(3)
    return head[::2] == b"\n\n" and head[1:2] not in (b"{", b" ", b"\n")


def _open_sentencepiece(file: Path) -> Any:
    from jaxmodels.inputs.text.sentencepiece import SentencePiece  # Slow to import.

    return SentencePiece(file)


def _open_backend(file: Path) -> Any:
    import tokenizers  # Slow to import.

    text = file.read_text("utf-8-sig", "replace")  # Reading millions of lines one by one would be slow.
    try:
        backend: Any = tokenizers.Tokenizer.from_str(text)
        # A file may remember the padding and truncation of whatever wrote it.
        if hasattr(backend, "compile"):  # From tokenizers 1.0 on.
            backend.padding = backend.truncation = None
            return backend.compile()
        backend.no_padding()
        backend.no_truncation()
        return backend
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"{file} is not a usable tokenizer ({error}). Give the model's tokenizer.json.") from error


def _special_tokens(settings: Settings) -> dict[str, str]:
    spelt = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.values.items()}
    return {key: value for key, value in spelt.items() if key.endswith("_token") and isinstance(value, str)}


def shared_length(*sequences: Sequence[Any]) -> int:
    """Returns the length of the sequences' common prefix."""
    length = 0
    for column in zip(*sequences, strict=False):
        if len(set(column)) > 1:
            break
        length += 1
    return length
