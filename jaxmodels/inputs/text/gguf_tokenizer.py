"""Turns the tokenizer in a GGUF file's metadata into transformers' files. The defaults are llama.cpp's."""

import itertools
import json
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.inputs.text.gguf_vocabulary import (
    BYTE,
    BYTE_LEVEL,
    BYTE_TOKENS,
    CONTROL,
    GEMMA4,
    GEMMA4_MARKERS,
    GENERIC,
    NORMAL,
    PREFIX,
    SPACE,
    SPLITTERS,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    isolating,
)
from jaxmodels.inputs.text.tokenizer import bos_adder
from jaxmodels.progress import log
from jaxmodels.settings import Settings

# llama.cpp knows the usual ends of a text or a turn by their spelling, so files need not name them.
_GEMMA_ENDS = {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}
_ENDS = _GEMMA_ENDS | {"<|im_end|>", "<|end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}
_GEMMAS_BOS = "<bos>"
# A vocabulary may lack this byte, since the sign for a space stands for it. The libraries want all 256.
_SPACE_BYTE = "<0x20>"


def tokenizer_files(
    metadata: Settings, markers: dict[int, str], generation: Settings, default_template: str | None = None
) -> dict[str, bytes]:
    """Returns the files. `markers` are added where their ids lie past the file's, and stop ids to `generation`."""
    metadata.require_one_of(f"{PREFIX}model", "llama", "gpt2", GEMMA4)
    is_sentencepiece = metadata.text(f"{PREFIX}model") == "llama" and not _is_gemma4(metadata)
    tokens, kinds = _vocabulary(metadata, markers)
    ids = _special_ids(metadata, tokens, is_sentencepiece)
    settings: dict[str, Any] = {f"{role}_token": tokens[ids[role]] for role in ("bos", "eos") if role in ids}
    adds_bos = _adds_bos(metadata, tokens, is_sentencepiece)
    settings["add_bos_token"] = adds_bos
    if adds_bos and "bos" not in ids:
        metadata.refuse(f"{PREFIX}bos_token_id", "the id of the token that starts a text. Give --tokenizer")
    if metadata.flag(f"{PREFIX}add_eos_token", False):
        log.warning("%s asks for an end token after every prompt. jaxmodels adds none.", metadata.source)
    stop_ids = {ids[role] for role in ("eos", "eot", "eom") if role in ids}
    stop_ids |= {number for number, token in enumerate(tokens) if token in _ENDS}
    stop_ids |= set(metadata.list_of(f"{PREFIX}eos_token_ids", int, []))
    files = {
        "tokenizer_config.json": json.dumps(settings).encode(),
        "generation_config.json": json.dumps({**generation.values, "eos_token_id": sorted(stop_ids)}).encode(),
    }
    # Ollama keeps its template outside the file, and in another language.
    if template := metadata.text("tokenizer.chat_template", default_template or ""):
        files["chat_template.jinja"] = template.encode()
    if is_sentencepiece:
        return files | {"tokenizer.model": _sentencepiece_model(metadata, tokens, kinds, ids)}
    model = _byte_pair_model(metadata, tokens, kinds)
    if adds_bos:
        model["post_processor"] = bos_adder(tokens[ids["bos"]], ids["bos"])
    return files | {"tokenizer.json": json.dumps(model).encode()}


def _is_gemma4(metadata: Settings) -> bool:
    """Ollama gives that name as `pre`, beside the same merges, and calls the model "llama"."""
    return GEMMA4 in (metadata.text(f"{PREFIX}model"), metadata.text(f"{PREFIX}pre", GENERIC))


def _vocabulary(metadata: Settings, markers: dict[int, str]) -> tuple[list[str], list[int]]:
    tokens = list(metadata.list_of(f"{PREFIX}tokens", str))
    kinds = list(metadata.list_of(f"{PREFIX}token_type", int, NORMAL, count=len(tokens)))
    for number in range(len(tokens), max(markers, default=0) + 1):
        tokens.append(markers.get(number, f"[PAD{number}]"))
        kinds.append(CONTROL if number in markers else UNUSED)
    # Converters give these other kinds, so their spelling decides.
    spelt = dict.fromkeys(_ENDS | GEMMA4_MARKERS, CONTROL) | dict.fromkeys(BYTE_TOKENS, BYTE)
    return tokens, [spelt.get(token, kind) for token, kind in zip(tokens, kinds, strict=True)]


def _special_ids(metadata: Settings, tokens: list[str], is_sentencepiece: bool) -> dict[str, int]:
    ids = {"unknown": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    # Those ids are Llama 2's. Gemma numbers the same tokens otherwise.
    spellings = {"unknown": "<unk>", "bos": _GEMMAS_BOS, "eos": "<eos>"}
    ids |= {role: tokens.index(token) for role, token in spellings.items() if token in tokens}
    for role in ("unknown", "bos", "eos", "eot", "eom"):
        number = metadata.integer(f"{PREFIX}{role}_token_id", len(tokens), least=0)
        if number < len(tokens):
            ids[role] = number
    return {role: number for role, number in ids.items() if number < len(tokens)}


def _splitter_name(metadata: Settings) -> str:
    name = GENERIC if _is_gemma4(metadata) else metadata.text(f"{PREFIX}pre", GENERIC)
    if name not in SPLITTERS:
        metadata.refuse(f"{PREFIX}pre", "that of GPT-2, SmolLM, Llama 3 or Qwen. Give the model's own with --tokenizer")
    return name


def _adds_bos(metadata: Settings, tokens: list[str], is_sentencepiece: bool) -> bool:
    if _is_gemma4(metadata):  # The first files said no, and llama.cpp overrules them.
        return True
    by_default = is_sentencepiece or _is_sentencepiece_as_pairs(metadata, tokens)
    return metadata.flag(f"{PREFIX}add_bos_token", by_default or SPLITTERS[_splitter_name(metadata)].adds_bos)


def _is_sentencepiece_as_pairs(metadata: Settings, tokens: list[str]) -> bool:
    """Detects a SentencePiece model that Ollama calls "gpt2", as it does whatever came from a tokenizer.json."""
    return _is_gemma4(metadata) or (
        _splitter_name(metadata) == GENERIC and (BYTE_TOKENS - {_SPACE_BYTE}).issubset(tokens)
    )


def _sentencepiece_model(metadata: Settings, tokens: list[str], kinds: list[int], ids: dict[str, int]) -> bytes:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto()
    seen = {""}
    scores = itertools.chain(metadata.list_of(f"{PREFIX}scores", float, []), itertools.repeat(0.0))
    for number, (token, score, kind) in enumerate(zip(tokens, scores, kinds, strict=False)):
        # Converters spell Gemma's runs of spaces plainly, and the library wants one unknown token and no two alike.
        piece = token.replace(" ", SPACE)
        if piece in seen or (kind == UNKNOWN and number != ids["unknown"]) or not NORMAL <= kind <= BYTE:
            piece = f"<unused piece {number}>"
            kind = UNUSED
        model.pieces.add(piece=piece, score=score, type=UNKNOWN if number == ids["unknown"] else kind)
        seen.add(piece)
    if BYTE in kinds and BYTE_TOKENS - seen == {_SPACE_BYTE}:
        model.pieces.add(piece=_SPACE_BYTE, type=BYTE)
    spec = model.trainer_spec
    prefixed = metadata.flag(f"{PREFIX}add_space_prefix", True)
    spec.model_type = spec.BPE
    spec.byte_fallback = BYTE in kinds
    # transformers would add the usual spellings of these to a vocabulary that lacks them.
    for role, field in {"unknown": "unk", "bos": "bos", "eos": "eos"}.items():
        if role in ids:
            setattr(spec, f"{field}_piece", model.pieces[ids[role]].piece)
    # llama.cpp cuts a text at these too, and gives what follows a space of its own.
    cuts = (UNKNOWN, USER_DEFINED) if prefixed else (UNKNOWN,)
    spec.control_symbols.extend(entry.piece for entry in model.pieces if entry.type in cuts)
    model.normalizer_spec.add_dummy_prefix = prefixed
    model.normalizer_spec.remove_extra_whitespaces = False
    return model.SerializeToString()


def _byte_pair_model(metadata: Settings, tokens: list[str], kinds: list[int]) -> dict[str, Any]:
    name = _splitter_name(metadata)
    as_sentencepiece = _is_sentencepiece_as_pairs(metadata, tokens)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    numbers = {token: number for number, token in enumerate(tokens)}
    if as_sentencepiece:
        numbers.setdefault(_SPACE_BYTE, len(tokens))
    pairs = (merge.split(" ") for merge in metadata.list_of(f"{PREFIX}merges", str))
    # llama.cpp bears with a merge that makes no token, and the tokenizers library does not.
    merges = [pair for pair in pairs if len(pair) == 2 and all(token in numbers for token in (*pair, "".join(pair)))]
    steps = _gemmas_steps(metadata, tokens) if as_sentencepiece else _byte_level_steps(metadata, name)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": tokens[number], "special": kind != USER_DEFINED, **plain}
            for number, kind in enumerate(kinds)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ],
        **steps,
        "model": {
            "type": "BPE",
            "vocab": numbers,
            "merges": merges,
            "ignore_merges": SPLITTERS[name].keeps_known_words,
            "byte_fallback": as_sentencepiece,
        },
    }


def _byte_level_steps(metadata: Settings, name: str) -> dict[str, Any]:
    if name == GENERIC:
        log.warning(
            "%s does not say how its model splits words, so llama.cpp's generic rule applies. "
            "For the tokens that the model was trained on, give its tokenizer with --tokenizer.",
            metadata.source,
        )
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": SPLITTERS[name].steps}, "decoder": BYTE_LEVEL}


def _gemmas_steps(metadata: Settings, tokens: list[str]) -> dict[str, Any]:
    """Returns Gemma's steps around the merges, which run across words. A text gets no space in front."""
    if not _is_gemma4(metadata) and metadata.flag(f"{PREFIX}add_space_prefix", _GEMMAS_BOS not in tokens):
        raise InputError(
            f"{metadata.source} holds a SentencePiece vocabulary as byte pairs, which leaves out where spaces go. "
            "Give the model's tokenizer with --tokenizer."
        )

    def replacing(old: str, new: str) -> list[dict[str, Any]]:
        # A vocabulary without the sign spells a space as its byte.
        return [{"type": "Replace", "pattern": {"String": old}, "content": new}] if SPACE in tokens else []

    decoders = [*replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return {
        "normalizer": {"type": "Sequence", "normalizers": replacing(" ", SPACE)},
        "pre_tokenizer": isolating(r"\n+") if _is_gemma4(metadata) else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
