"""The tokenizers in other programs' GGUF files."""

import itertools
import json

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

import jaxmodels
from jaxmodels.checkpoint.write.sidecars import write_files
from jaxmodels.errors import InputError
from jaxmodels.formats import gguf
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.inputs.text.gguf_tokenizer import tokenizer_files
from jaxmodels.inputs.text.gguf_tokenizer_writer import tokenizer_metadata
from jaxmodels.inputs.text.gguf_vocabulary import BYTE, CONTROL, NORMAL, PREFIX, SPLITTERS, UNKNOWN, USER_DEFINED
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.settings import Settings
from tests.checkpoint.llama_cpp import AWKWARD_TEXT, llama_cpp, needs_llama_cpp
from tests.checkpoint.test_gguf import rewritten, train_sentencepiece, written
from tests.support import CLIP, SQUARE

TEXT = f" {AWKWARD_TEXT} WE'LL pay $1234567.50+x², (a_b)\r\n\t\n 🙂🙂<unk> river<|im_end|>ok <tag>ok   "
TEXT += "e\u0301\u0301!\u0301  "  # Only Qwen3.5 takes combining marks for letters.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
LETTERS = {byte: chr(byte) for byte in _PRINTABLE} | {byte: chr(256 + i) for i, byte in enumerate(_OTHERS)}


def byte_pairs(**keys):
    """Any two neighbours in TEXT merge, so a split in the wrong place shows. No merge leads to " river"."""
    pairs = list(dict.fromkeys(itertools.pairwise(LETTERS[byte] for byte in TEXT.encode())))
    tokens = ["<|begin_of_text|>", "<tag>", "<|im_end|>", *LETTERS.values(), *map("".join, pairs), "Ġriver"]
    kinds = [CONTROL, USER_DEFINED] + [NORMAL] * (len(tokens) - 2)
    merges = list(map(" ".join, pairs))
    return {"model": "gpt2", "tokens": tokens, "token_type": kinds, "merges": merges, "bos_token_id": 0, **keys}


def pieces(**keys):
    """A SentencePiece vocabulary in Llama 2's order, with none of the optional keys."""
    spelt = TEXT.replace(" ", "▁")
    normal = list(dict.fromkeys([*filter(str.isascii, spelt), "▁", *(f"▁{letter}" for letter in "ior")]))
    tokens = ["<unk>", "<s>", "</s>", "<tag>", *(f"<0x{byte:02X}>" for byte in range(256)), "<|im_end|>", *normal]
    kinds = [UNKNOWN, CONTROL, CONTROL, USER_DEFINED] + [BYTE] * 256 + [NORMAL] * (len(normal) + 1)
    return {"model": "llama", "tokens": tokens, "token_type": kinds, **keys}


def gemma4(**keys):
    """As `byte_pairs`, over characters. The digit 7 and those outside ASCII have no token."""
    spelt = TEXT.replace(" ", "▁")
    letters = [*dict.fromkeys(each for each in spelt if each.isascii() and each != "7"), "▁"]
    pairs = list(dict.fromkeys(pair for pair in itertools.pairwise(spelt) if {*pair} <= {*letters}))
    added = {"<eos>": CONTROL, "<bos>": CONTROL, "<|turn>": CONTROL, "<turn|>": CONTROL, "<|channel>": USER_DEFINED}
    tokens = [*added, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, pairs)]
    kinds = [*added.values()] + [BYTE] * 256 + [NORMAL] * (len(letters) + len(pairs))
    ids = {"bos_token_id": 1, "eos_token_id": 0}
    return {"model": "gemma4", "tokens": tokens, "token_type": kinds, "merges": [*map(" ".join, pairs)], **ids, **keys}


def prefixed(keys):
    return {PREFIX + key: value for key, value in keys.items()}


@pytest.fixture
def read(tmp_path_factory):
    def read(keys):
        folder = tmp_path_factory.mktemp("tokenizer")
        write_files(folder, tokenizer_files(Settings(prefixed(keys), "a.gguf"), {}, Settings()))
        return Tokenizer(next(folder.glob("tokenizer.*")))

    return read


def spelling(tokenizer, text):
    return " ".join(map(tokenizer.token, tokenizer.encode(text)))


@pytest.mark.parametrize(
    ("keys", "want"),
    [
        ({"pre": "llama-bpe"}, "<|begin_of_text|> Ġriver Ġ 12 3 4"),
        ({"pre": "llama3"}, "<|begin_of_text|> Ġriver Ġ 12 3 4"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "Ġriver Ġ 12 3 4"),
        ({"pre": "smaug-bpe"}, "Ġr iv er Ġ 12 3 4"),
        ({"pre": "gpt-2"}, "Ġr iv er Ġ1 23 4"),
        ({"pre": "qwen35"}, "Ġr iv er Ġ 1 2 3 4"),
        ({"pre": "smollm"}, "Ġr iv er Ġ 1 2 3 4"),
        ({}, "Ġr iv er Ġ 12 3 4"),
    ],
)
def test_each_splitter_and_whether_it_starts_with_bos_unasked(read, keys, want):
    assert spelling(read(byte_pairs(**keys)), " river 1234") == want


def test_sentencepiece_defaults_and_where_a_text_is_cut(read):
    tokenizer = read(pieces(remove_extra_whitespaces=True))
    assert spelling(tokenizer, "o<tag>o<unk>i  r") == "<s> ▁o <tag> ▁o <unk> ▁i ▁ ▁r"
    assert tokenizer.eos_id == 2


def test_ends_of_a_turn_are_known_by_their_spelling(read):
    tokenizer = read(byte_pairs(pre="gpt-2", eos_token_id=1))
    assert tokenizer.encode("<|im_end|>") == [2]
    assert json.loads(tokenizer.file.with_name("generation_config.json").read_text())["eos_token_id"] == [1, 2]


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "qwen35", "default"])
def test_a_splitter_is_written_under_the_name_that_it_was_read_from(read, name):
    keys = byte_pairs(pre=name)
    assert tokenizer_metadata(read(keys), len(keys["tokens"]), set())[f"{PREFIX}pre"] == name


@pytest.mark.parametrize("keys", [{"add_bos_token": False}, {"model": "llama", "pre": "gemma4"}])
def test_gemma4s_merges_are_read_and_written_back(read, keys):
    tokenizer, want = read(gemma4(**keys)), gemma4()
    assert spelling(tokenizer, "<|channel>ok 7") == "<bos> <|channel> ok ▁ <0x37>"
    assert tokenizer.decode(tokenizer.encode(f"<|channel>{TEXT}")) == TEXT
    assert json.loads(tokenizer.file.with_name("generation_config.json").read_text())["eos_token_id"] == [0, 3]
    assert want.items() <= unprefixed(tokenizer_metadata(tokenizer, len(want["tokens"]), set())).items()


def test_qwens_normalizer_is_announced_as_lost(read, caplog):
    file = read(byte_pairs(pre="qwen35")).file
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "NFC"}}))
    tokenizer_metadata(Tokenizer(file), 8, set())
    assert "NFC normalizer" in caplog.text


def test_what_cannot_be_tokenised_faithfully_is_refused_or_announced(read, caplog):
    for keys, cause in (
        (byte_pairs(pre="tekken"), "tekken"),
        (byte_pairs(pre="llama-bpe", bos_token_id=None), "bos_token_id"),
        (pieces(model="gpt2", merges=["▁ o"], bos_token_id=1), "where spaces go"),
    ):
        with pytest.raises(InputError, match=f"{cause}.*--tokenizer"):
            read(keys)
    read(byte_pairs(add_eos_token=True))
    assert "generic rule" in caplog.text and "adds none" in caplog.text


def as_ollama(keys, merges):
    """What Ollama's converter writes for a tokenizer.json that was made from a SentencePiece model."""
    kept = {key: value for key, value in keys.items() if key != "add_space_prefix"}
    kinds = [{BYTE: NORMAL, UNKNOWN: CONTROL}.get(kind, kind) for kind in keys["token_type"]]
    scores = [float(number) for number in range(len(kinds))]
    return kept | {"model": "gpt2", "pre": "default", "token_type": kinds, "scores": scores, "merges": merges}


def unprefixed(metadata):
    return {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}


def test_ollamas_byte_pairs_give_the_tokens_of_the_sentencepiece_model(read, tmp_path):
    file = train_sentencepiece(tmp_path)
    keys = unprefixed(tokenizer_metadata(Tokenizer(file, starts_with_bos=True), 512, set()))
    normal = [token for token, kind in zip(keys["tokens"], keys["token_type"], strict=True) if kind == NORMAL]
    cuts = ((token[:place], token[place:]) for token in normal for place in range(1, len(token)))
    tokenizer = read(as_ollama(keys, [" ".join(cut) for cut in cuts if {*cut} <= {*normal}]))
    want = SentencePieceProcessor(str(file)).encode(AWKWARD_TEXT)
    assert tokenizer.encode(AWKWARD_TEXT) == [2, *want]
    assert tokenizer.decode([2, *want]) == AWKWARD_TEXT


def test_ollamas_gemma3n_file_chats_without_a_template(tmp_path):
    def convert(metadata, _):
        metadata |= prefixed(as_ollama(unprefixed(metadata), ["a b"]))
        del metadata[f"{PREFIX}add_space_prefix"], metadata["tokenizer.chat_template"]

    rewritten((folder := written("gemma3n-nano", tmp_path / "model")) / "model.gguf", convert)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    models = [jaxmodels.load(each) for each in (folder, "gemma3n-nano")]
    read, original = (each._runner.prompt(AWKWARD_TEXT, request={"image": SQUARE, "audio": CLIP}) for each in models)
    assert read.token_ids == original.token_ids
    assert models[0]._runner.checkpoint.stop_ids == models[1]._runner.checkpoint.stop_ids == {1, 4}


@needs_llama_cpp
def test_llama_tokenize_gives_our_tokens_for_every_splitter_and_default(read, tmp_path):
    vocabularies = [byte_pairs(pre=name) for name in SPLITTERS]
    vocabularies += [byte_pairs(), byte_pairs(pre="llama-bpe", add_bos_token=False), byte_pairs(add_bos_token=True)]
    vocabularies += [pieces(), pieces(add_space_prefix=False), pieces(remove_extra_whitespaces=True)]
    vocabularies += [gemma4(), gemma4(add_bos_token=False)]
    (text := tmp_path / "text.txt").write_bytes(TEXT.encode())
    tensors = {"unused": LazyTensor((1,), np.dtype("f"), "", lambda *_: np.zeros(1, "f"))}
    for keys in vocabularies:
        gguf.write_file(file := tmp_path / "a.gguf", {gguf.ARCHITECTURE: "llama", **prefixed(keys)}, tensors)
        want = json.loads(llama_cpp("tokenize", "-m", file, "-f", text, "--ids", "--no-escape", "--log-disable"))
        assert read(keys).encode(TEXT) == want, {key: value for key, value in keys.items() if type(value) is not list}
