"""A SentencePiece model, behind the few methods that `Tokenizer` needs of the tokenizers library."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from jaxmodels.errors import InputError


class Encoding(NamedTuple):
    ids: list[int]


class AddedToken(NamedTuple):
    content: str
    special: bool = True


class SentencePiece:
    def __init__(self, file: Path) -> None:
        content = file.read_bytes()
        try:
            self._model = model = sentencepiece.SentencePieceProcessor(model_proto=content)
        except RuntimeError as error:
            raise InputError(f"{file} is neither a tokenizer.json nor a SentencePiece model. Give one.") from error
        # The library never reads control tokens such as <bos> from text, but chat templates spell them.
        controls = [model.id_to_piece(token) for token in range(len(model)) if model.is_control(token)]
        # A model made from a GGUF file lists further tokens at which llama.cpp cuts a text.
        controls += filter(self._has, ModelProto.FromString(content).trainer_spec.control_symbols)
        self._control = re.compile(f"({'|'.join(map(re.escape, sorted(controls, key=len, reverse=True))) or '$^'})")

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(text)):
            ids += [self._model.piece_to_id(piece)] if index % 2 else self._model.encode(piece)
        return Encoding(ids)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        known = [token for token in ids if token < len(self._model)]
        if skip_special_tokens:
            return self._model.decode(known)
        runs = itertools.groupby(known, self._model.is_control)
        return "".join(
            "".join(self._model.id_to_piece([*run])) if spelt else self.decode([*run], True) for spelt, run in runs
        )

    def get_added_tokens_decoder(self) -> dict[int, AddedToken]:
        """Returns the control tokens. Gemma's, such as <start_of_turn>, are user-defined pieces, like <table>."""
        pieces = ModelProto.FromString(self._model.serialized_model_proto()).pieces
        return {
            number: AddedToken(each.piece)
            for number, each in enumerate(pieces)
            if each.type == each.CONTROL or (each.type == each.USER_DEFINED and re.fullmatch("<.*[_|].*>", each.piece))
        }

    def token_to_id(self, token: str) -> int | None:
        number = self._model.piece_to_id(token)
        return number if self._model.id_to_piece(number) == token else None

    def id_to_token(self, number: int) -> str | None:
        return self._model.id_to_piece(number) if number < len(self._model) else None

    def _has(self, token: str) -> bool:
        return self.token_to_id(token) is not None
