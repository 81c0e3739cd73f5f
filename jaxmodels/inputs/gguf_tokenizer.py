"""A tokenizer as GGUF's metadata holds it, to and from the files that transformers keeps."""

import itertools
import json
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.inputs.tokenizer import Tokenizer
from jaxmodels.settings import Settings

_PREFIX = "tokenizer.ggml."
# GGUF numbers the kinds of token as SentencePiece does.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_SPLITTERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "llama-bpe": [
        {"type": "Split", "pattern": {"Regex": _LLAMA3_WORDS}, "behavior": "Isolated", "invert": False},
        _BYTES | {"use_regex": False},
    ],
}
"""What splits a text into words, under llama.cpp's name for it."""


def tokenizer_files(metadata: Settings, markers: dict[int, str], generation: Settings) -> dict[str, bytes]:
    """`markers` are added where their ids lie past the file's, and the file's stop ids to `generation`."""
    metadata.only(f"{_PREFIX}model", "llama", "gpt2")
    is_sentencepiece, tokens = metadata.text(f"{_PREFIX}model") == "llama", metadata.several(f"{_PREFIX}tokens", str)
    kinds = metadata.several(f"{_PREFIX}token_type", int, _NORMAL, count=len(tokens))
    added = range(len(tokens), max(markers, default=0) + 1)
    tokens += tuple(markers.get(number, f"[PAD{number}]") for number in added)
    kinds += tuple(_CONTROL if number in markers else _UNUSED for number in added)

    def named(*roles: str) -> dict[str, int]:
        ids = {
            role: metadata.integer(key, least=0) for role in roles if (key := f"{_PREFIX}{role}_token_id") in metadata
        }
        return {role: number for role, number in ids.items() if number < len(tokens)}

    settings: dict[str, Any] = {f"{role}_token": tokens[number] for role, number in named("bos", "eos").items()}
    settings["add_bos_token"] = metadata.flag(f"{_PREFIX}add_bos_token", is_sentencepiece)
    # llama.cpp knows the usual ends of a turn by their spelling, so files need not name them.
    ends = (tokens.index(end) for end in ("<end_of_turn>", "<|im_end|>", "<|eot_id|>") if end in tokens)
    stop_ids = {*named("eos", "eot", "eom").values(), *metadata.several(f"{_PREFIX}eos_token_ids", int, []), *ends}
    files = {
        "tokenizer_config.json": json.dumps(settings).encode(),
        "generation_config.json": json.dumps({**generation.values, "eos_token_id": sorted(stop_ids)}).encode(),
    }
    if "tokenizer.chat_template" in metadata:
        files["chat_template.jinja"] = metadata.text("tokenizer.chat_template").encode()
    if is_sentencepiece:
        return files | {"tokenizer.model": _sentencepiece_model(metadata, tokens, kinds)}
    return files | {"tokenizer.json": json.dumps(_byte_pair_model(metadata, tokens, kinds)).encode()}


def _sentencepiece_model(metadata: Settings, tokens: tuple[str, ...], kinds: tuple[int, ...]) -> bytes:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model, seen = ModelProto(), {""}
    scores = itertools.chain(metadata.several(f"{_PREFIX}scores", float), itertools.repeat(0.0))
    unknown = metadata.integer(f"{_PREFIX}unknown_token_id", tokens.index("<unk>") if "<unk>" in tokens else 0, least=0)
    for number, (token, score, kind) in enumerate(zip(tokens, scores, kinds, strict=False)):
        # Converters spell Gemma's runs of spaces plainly, and the library wants one unknown token and no two alike.
        piece = token.replace(" ", "\u2581")
        if piece in seen or (kind == _UNKNOWN and number != unknown) or not _NORMAL <= kind <= _BYTE:
            piece, kind = f"<unused piece {number}>", _UNUSED
        model.pieces.add(piece=piece, score=score, type=_UNKNOWN if number == unknown else kind)
        seen.add(piece)
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, _BYTE in kinds
    model.normalizer_spec.add_dummy_prefix = metadata.flag(f"{_PREFIX}add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = metadata.flag(f"{_PREFIX}remove_extra_whitespaces", False)
    return model.SerializeToString()


def _byte_pair_model(metadata: Settings, tokens: tuple[str, ...], kinds: tuple[int, ...]) -> dict[str, Any]:
    metadata.only(f"{_PREFIX}pre", *_SPLITTERS)
    splitter, plain = (
        metadata.text(f"{_PREFIX}pre"),
        dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False),
    )
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": tokens[number], "special": kind == _CONTROL, **plain}
            for number, kind in enumerate(kinds)
            if kind in (_CONTROL, _USER_DEFINED)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _SPLITTERS[splitter]},
        "decoder": _BYTES,
        "model": {
            "type": "BPE",
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": [merge.split(" ") for merge in metadata.several(f"{_PREFIX}merges", str)],
            "ignore_merges": splitter == "llama-bpe",
        },
    }


def tokenizer_metadata(tokenizer: Tokenizer, vocabulary: int, stop_ids: set[int]) -> dict[str, Any]:
    """Filled up to the model's `vocabulary` with unused tokens."""
    describe = _describe_sentencepiece if tokenizer.is_sentencepiece else _describe_json
    pieces, values = describe(tokenizer)
    filled = (pieces.get(number, (f"[PAD{number}]", -1e9, _UNUSED)) for number in range(vocabulary))
    values["tokens"], scores, values["token_type"] = map(list, zip(*filled, strict=True))
    values |= {"add_bos_token": tokenizer.bos_id is not None} | (
        {"scores": scores} if values["model"] == "llama" else {}
    )
    ids = {
        "bos": tokenizer.token_id(tokenizer.special_tokens.get("bos_token", "<bos>")),
        "eos": tokenizer.eos_id,
        **dict(zip(("eot", "eom"), sorted(stop_ids - {tokenizer.eos_id}, reverse=True), strict=False)),
    }
    values |= {f"{role}_token_id": number for role, number in ids.items() if number is not None}
    template = {"tokenizer.chat_template": tokenizer.template.text} if tokenizer.template else {}
    return {_PREFIX + key: value for key, value in values.items()} | template


_Description = tuple[dict[int, tuple[str, float, int]], dict[str, Any]]


def _describe_sentencepiece(tokenizer: Tokenizer) -> _Description:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(tokenizer.file.read_bytes())
    pieces = {
        number: (each.piece.replace("\u2581", " ") if each.type == _USER_DEFINED else each.piece, each.score, each.type)
        for number, each in enumerate(model.pieces)
    }
    return pieces, {"model": "llama", "pre": "default", "add_space_prefix": model.normalizer_spec.add_dummy_prefix}


def _describe_json(tokenizer: Tokenizer) -> _Description:
    file = json.loads(tokenizer.file.read_text("utf-8-sig"))
    model, splitter = file["model"], file.get("pre_tokenizer") or {}
    if model.get("byte_fallback"):
        # A converted SentencePiece model, whose pieces are numbered in the order of their scores.
        prefixed = any(word in json.dumps([file.get("normalizer"), splitter]) for word in ("Prepend", "Metaspace"))
        values = {"model": "llama", "pre": "default", "add_space_prefix": prefixed}
    else:
        steps = [
            step | ({"trim_offsets": True} if step.get("type") == "ByteLevel" else {})
            for step in splitter.get("pretokenizers", [splitter])
        ]
        if model.get("type") != "BPE" or steps not in _SPLITTERS.values():
            raise InputError(
                f"{tokenizer.file} splits text in a way that GGUF has no name for here. Use --to safetensors."
            )
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        values = {
            "model": "gpt2",
            "pre": next(name for name in _SPLITTERS if _SPLITTERS[name] == steps),
            "merges": merges,
        }
    bytes_spelt = {f"<0x{byte:02X}>" for byte in range(256)}
    pieces = {
        number: (token, -float(number), _BYTE if token in bytes_spelt else _NORMAL)
        for token, number in model["vocab"].items()
    }
    for added in file["added_tokens"]:
        pieces[added["id"]] = (
            added["content"].replace("\u2581", " "),
            0.0,
            _CONTROL if added["special"] else _USER_DEFINED,
        )
    return pieces, values
