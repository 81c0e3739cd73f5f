"""Adds tokens to a tokenizer's files, at the ids that it has to spare where it has any."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.settings import Settings

# Gemma's and Llama 3's names for the tokens that they keep for a fine-tune's own use.
_RESERVED = re.compile(r"<unused\d+>|<\|reserved_special_token_\d+\|>")
_ADDED_BY_ID = "added_tokens_decoder"
_PLAIN_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}


def check_new_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> None:
    if tokenizer.is_sentencepiece:
        raise InputError(
            f"--add-tokens needs a tokenizer.json, and {tokenizer.file} is a SentencePiece model. Give the folder of "
            "the model's tokenizer.json with --tokenizer."
        )
    for token in tokens:
        spelling = tokenizer.encode(token, start=False)
        if not spelling:
            raise InputError("--add-tokens has an empty token. Give tokens with one comma between them, such as A,B.")
        if tokens.count(token) > 1:
            raise InputError(f"--add-tokens has {token} more than once. Give each token once.")
        if tokenizer.token_id(token) is not None or (len(spelling) == 1 and tokenizer.spell(spelling) == token):
            raise InputError(f"The model has the token {token} already. Leave it out of --add-tokens.")
        if tokenizer.as_plain_text(token) != token:
            raise InputError(f"The new token {token} holds one of the model's control tokens. Spell it otherwise.")


def check_round_trip(tokenizer: Tokenizer, ids: Mapping[str, int]) -> None:
    """Refuses a token that the new tokenizer does not read and write as it is."""
    for token, token_id in ids.items():
        if tokenizer.encode(token, start=False) != [token_id]:
            raise InputError(
                f"The tokenizer does not give the new token {token} the id {token_id}, since its own ids have gaps. "
                "Give the model's own tokenizer with --tokenizer, or leave out --add-tokens."
            )
        # Before tokenizers 1.0, a byte-level decoder takes a character such as é for its name of one byte.
        if (decoded := tokenizer.decode([token_id])) != token:
            raise InputError(f"The tokenizer would write the new token {token} as {decoded!r}. Spell it in ASCII.")


class TokenizerEditor:
    """Changes tokenizer.json, and the copy of its added tokens that transformers may keep in tokenizer_config.json."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._file = json.loads(tokenizer.file.read_text("utf-8-sig"))
        self._settings = Settings.read_if_present(tokenizer.file.with_name("tokenizer_config.json"))
        vocabulary = self._file["model"]["vocab"]
        if not isinstance(vocabulary, dict):
            raise InputError(f"{tokenizer.file} is a Unigram tokenizer, which takes no tokens. Leave out --add-tokens.")
        self._pieces: dict[int, str] = {token_id: piece for piece, token_id in vocabulary.items()}
        # transformers also has the tokens that only the settings list, so their ids are taken.
        listed = self._settings.section(_ADDED_BY_ID).values
        self._added: dict[int, dict[str, Any]] = {int(key): _PLAIN_TOKEN | entry for key, entry in listed.items()}
        for entry in self._file.get("added_tokens", []):
            token_id = entry.pop("id")
            self._added[token_id] = entry
        other_settings = self._settings.updated({}, without=[_ADDED_BY_ID]).values
        template = tokenizer.template.text if tokenizer.template else ""
        mentions = json.dumps([other_settings, tokenizer.special_tokens, template, self._file["model"].get("merges")])
        self._reserved_in_use = set(_RESERVED.findall(mentions))

    def spare_ids(self, row_count: int) -> list[int]:
        """Lists the ids below `row_count` that lie past the last token, and then those of reserved tokens."""
        tokens = self._pieces | {token_id: entry["content"] for token_id, entry in self._added.items()}
        reserved = [
            token_id
            for token_id, token in tokens.items()
            if token_id < row_count and _RESERVED.fullmatch(token) and token not in self._reserved_in_use
        ]
        return [*range(max(tokens) + 1, row_count), *sorted(reserved)]

    def make_room(self, first_id: int, count: int) -> None:
        """Moves the tokens from `first_id` on up by `count`."""

        def moved(by_id: dict[int, Any]) -> dict[int, Any]:
            return {token_id + count if token_id >= first_id else token_id: value for token_id, value in by_id.items()}

        self._pieces = moved(self._pieces)
        self._added = moved(self._added)

    def add(self, ids: Mapping[str, int]) -> None:
        # The library numbers an added token after all the pieces, unless it is a piece too.
        last_piece_id = max(self._pieces)
        for token, token_id in ids.items():
            self._added[token_id] = {"content": token, **_PLAIN_TOKEN}
            if token_id <= last_piece_id:
                self._pieces[token_id] = token

    def files(self) -> dict[str, bytes]:
        added = sorted(self._added.items())
        model = self._file["model"] | {"vocab": {piece: token_id for token_id, piece in sorted(self._pieces.items())}}
        added_tokens = [{"id": token_id, **entry} for token_id, entry in added]
        contents = {"tokenizer.json": self._file | {"added_tokens": added_tokens, "model": model}}
        if _ADDED_BY_ID in self._settings:
            contents["tokenizer_config.json"] = self._settings.updated({_ADDED_BY_ID: dict(added)}).values
        return {name: json.dumps(values, ensure_ascii=False).encode() for name, values in contents.items()}
