"""Writes a tokenizer as the metadata of a GGUF file."""

import json
from typing import Any, NamedTuple

from jaxmodels.errors import InputError
from jaxmodels.inputs.text.gguf_vocabulary import (
    BYTE,
    BYTE_TOKENS,
    CONTROL,
    GEMMA4,
    GEMMA4_MARKERS,
    GENERIC,
    NORMAL,
    PREFIX,
    SPACE,
    SPLITTERS,
    UNUSED,
    USER_DEFINED,
)
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.progress import log


class _Piece(NamedTuple):
    token: str
    score: float
    kind: int


_Description = tuple[dict[int, _Piece], dict[str, Any]]
"""The pieces by their ids, and the other keys of the metadata, without their prefix."""


def tokenizer_metadata(tokenizer: Tokenizer, vocab_size: int, stop_ids: set[int]) -> dict[str, Any]:
    """Returns the metadata, filled up to the model's `vocab_size` with unused tokens."""
    describe = _describe_sentencepiece if tokenizer.is_sentencepiece else _describe_json
    pieces, values = describe(tokenizer)
    filled = [pieces.get(number) or _Piece(f"[PAD{number}]", -1e9, UNUSED) for number in range(vocab_size)]
    values["tokens"] = [piece.token for piece in filled]
    values["token_type"] = [USER_DEFINED if piece.token in GEMMA4_MARKERS else piece.kind for piece in filled]
    # For Gemma 4's kind, llama.cpp adds a BOS whatever this says, and Ollama would add one to its prompt's own.
    values["add_bos_token"] = tokenizer.bos_id is not None and values["model"] != GEMMA4
    if values["model"] == "llama":
        values["scores"] = [piece.score for piece in filled]

    ids = {"bos": tokenizer.token_id(tokenizer.special_tokens.get("bos_token", "<bos>")), "eos": tokenizer.eos_id}
    further_stop_ids = sorted(stop_ids - {tokenizer.eos_id}, reverse=True)
    ids.update(zip(("eot", "eom"), further_stop_ids, strict=False))
    values |= {f"{role}_token_id": number for role, number in ids.items() if number is not None}
    metadata = {PREFIX + key: value for key, value in values.items()}
    if tokenizer.template:
        metadata["tokenizer.chat_template"] = tokenizer.template.text
    return metadata


def _describe_sentencepiece(tokenizer: Tokenizer) -> _Description:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(tokenizer.file.read_bytes())
    pieces = {}
    for number, entry in enumerate(model.pieces):
        token = entry.piece.replace(SPACE, " ") if entry.type == USER_DEFINED else entry.piece
        pieces[number] = _Piece(token, entry.score, entry.type)
    return pieces, {"model": "llama", "pre": GENERIC, "add_space_prefix": model.normalizer_spec.add_dummy_prefix}


def _describe_json(tokenizer: Tokenizer) -> _Description:
    file = json.loads(tokenizer.file.read_text("utf-8-sig"))
    model = file["model"]
    splitter = file.get("pre_tokenizer") or {}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", ())]
    values: dict[str, Any]
    # GGUF holds no empty list, so a tokenizer without merges can only be written as SentencePiece's.
    if model.get("byte_fallback") and merges and tokenizer.token_id("<|turn>") is not None:
        values = {"model": GEMMA4, "merges": merges, "add_space_prefix": False}
    elif model.get("byte_fallback"):
        # A converted SentencePiece model, whose pieces are numbered in the order of their scores.
        prefixed = any(word in json.dumps([file.get("normalizer"), splitter]) for word in ("Prepend", "Metaspace"))
        values = {"model": "llama", "pre": GENERIC, "add_space_prefix": prefixed}
    elif not merges:
        raise InputError(f"{tokenizer.file} has no merges, and GGUF needs some for its kind. Use safetensors.")
    else:
        values = {"model": "gpt2", "pre": _splitter_name(tokenizer, model, splitter), "merges": merges}
        if normalizer := (file.get("normalizer") or {}).get("type"):
            log.warning(
                "GGUF has no place for the tokenizer's %s normalizer, so it takes text as it is typed.", normalizer
            )
    pieces = {
        number: _Piece(token, -float(number), BYTE if token in BYTE_TOKENS else NORMAL)
        for token, number in model["vocab"].items()
    }
    # llama.cpp turns every space into the sign, so the token that this vocabulary has for a space must be spelt so.
    space = model["vocab"].get(" ", model["vocab"].get("<0x20>"))
    if model.get("byte_fallback") and SPACE not in model["vocab"] and space is not None:
        pieces[space] = _Piece(SPACE, -float(space), NORMAL)
    for added in file["added_tokens"]:
        kind = CONTROL if added["special"] else USER_DEFINED
        pieces[added["id"]] = _Piece(added["content"].replace(SPACE, " "), 0.0, kind)
    return pieces, values


def _splitter_name(tokenizer: Tokenizer, model: dict[str, Any], splitter: dict[str, Any]) -> str:
    steps = [
        step | ({"trim_offsets": True} if step.get("type") == "ByteLevel" else {})
        for step in splitter.get("pretokenizers", [splitter])
    ]
    names = [name for name, known in SPLITTERS.items() if known.steps == steps]
    if model.get("type") != "BPE" or not names:
        raise InputError(f"{tokenizer.file} splits text in a way that GGUF has no name for here. Use --to safetensors.")
    # Llama 3's pattern goes by two names, which differ in whether a known word stays whole.
    return max(names, key=lambda name: SPLITTERS[name].keeps_known_words == model.get("ignore_merges", False))
