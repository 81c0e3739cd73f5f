"""What GGUF's tokenizer keys mean: the kinds of token, and llama.cpp's names for the ways to split text into words."""

from dataclasses import dataclass
from typing import Any

PREFIX = "tokenizer.ggml."
# GGUF numbers the kinds of token as SentencePiece does.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "\u2581"
"""How SentencePiece spells a space."""
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
"""How it spells the bytes of a character that has no token."""
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
GEMMA4 = "gemma4"
"""The `model` whose merges join SentencePiece's pieces, and which always starts a text with BOS."""
GEMMA4_MARKERS = frozenset(
    ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
)
"""Special tokens that files call user-defined, since llama.cpp hides control tokens from its parser of replies."""

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_WORDS = _LLAMA3_WORDS.replace("{1,3}", "")
# Combining marks count as letters.
_QWEN35_WORDS = _QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")


@dataclass(frozen=True)
class Splitter:
    steps: list[dict[str, Any]]
    """The pre-tokenizers, as tokenizer.json lists them."""
    keeps_known_words: bool = False
    """A word that is a token stays whole, even if the merges do not lead to it."""
    adds_bos: bool = False
    """Whether a text starts with BOS, where the file does not say."""


def isolating(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}


def _splitting_at(*patterns: str) -> list[dict[str, Any]]:
    return [isolating(pattern) for pattern in patterns] + [BYTE_LEVEL | {"use_regex": False}]


GENERIC = "default"
_SPLITTERS_BY_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": Splitter([BYTE_LEVEL]),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitter(
        [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitter(
        _splitting_at(_LLAMA3_WORDS), keeps_known_words=True, adds_bos=True
    ),
    "smaug-bpe dbrx": Splitter(_splitting_at(_LLAMA3_WORDS)),
    "qwen2 deepseek-r1-qwen": Splitter(_splitting_at(_QWEN2_WORDS)),
    "qwen35": Splitter(_splitting_at(_QWEN35_WORDS)),
    GENERIC: Splitter(_splitting_at(r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
}
SPLITTERS = {name: splitter for names, splitter in _SPLITTERS_BY_NAMES.items() for name in names.split()}
"""The splitter for each value of the key `pre`. Of the names for one splitter, the first is written."""
