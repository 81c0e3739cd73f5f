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
            model = sentencepiece.SentencePieceProcessor(model_proto=content)
        except RuntimeError as error:
            raise InputError(f"{file} is neither a tokenizer.json nor a SentencePiece model. Give one.") from error
        self._model = model
        # The library never reads control tokens such as <bos> from text, but chat templates spell them.
        controls = [model.id_to_piece(token) for token in range(len(model)) if model.is_control(token)]
        # A model made from a GGUF file lists further tokens at which llama.cpp cuts a text.
        controls += filter(self._has, ModelProto.FromString(content).trainer_spec.control_symbols)
        controls.sort(key=len, reverse=True)
        any_control = "|".join(map(re.escape, controls)) or "$^"
        self._control = re.compile(f"({any_control})")

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(text)):
            is_control = index % 2 == 1
            ids += [self._model.piece_to_id(piece)] if is_control else self._model.encode(piece)
        return Encoding(ids)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        known = [token for token in ids if token < len(self._model)]
        if skip_special_tokens:
            return self._model.decode(known)
        texts = []
        for is_control, run in itertools.groupby(known, self._model.is_control):
            if is_control:
                texts += self._model.id_to_piece(list(run))
            else:
                texts.append(self._model.decode(list(run)))
        return "".join(texts)

    def get_added_tokens_decoder(self) -> dict[int, AddedToken]:
        """Returns the control tokens. Gemma's, such as <start_of_turn>, are user-defined pieces, like <table>."""
        pieces = ModelProto.FromString(self._model.serialized_model_proto()).pieces
        controls = {}
        for number, piece in enumerate(pieces):
            is_marker = piece.type == piece.USER_DEFINED and re.fullmatch("<.*[_|].*>", piece.piece)
            if piece.type == piece.CONTROL or is_marker:
                controls[number] = AddedToken(piece.piece)
        return controls

    def token_to_id(self, token: str) -> int | None:
        number = self._model.piece_to_id(token)
        return number if self._model.id_to_piece(number) == token else None

    def id_to_token(self, number: int) -> str | None:
        return self._model.id_to_piece(number) if number < len(self._model) else None

    def _has(self, token: str) -> bool:
        return self.token_to_id(token) is not None
