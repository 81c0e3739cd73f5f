"""The tokenizer's and the processor's files for a new folder, with what transformers needs to open them there."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxmodels.files import written_whole
from jaxmodels.progress import log
from jaxmodels.settings import Settings
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.sidecars import PROCESSOR_FILES, TOKENIZER_FILES

_SETTINGS_FILE = "tokenizer_config.json"


def processor_files(origin: Checkpoint) -> dict[str, bytes]:
    return _copied(origin, PROCESSOR_FILES) | json_files(origin.processor(origin.parts).files())


def tokenizer_files(origin: Checkpoint) -> dict[str, bytes]:
    files = _copied(origin, (_SETTINGS_FILE, "special_tokens_map.json", "chat_template.jinja", "chat_template.json"))
    if not origin.tokenizer_file:
        if origin.family.generates and "decoder" in origin.parts:
            log.warning("%s has no tokenizer, so the new checkpoint has none. --tokenizer adds one.", origin.name)
        return files
    tokenizer = origin.tokenizer
    files[TOKENIZER_FILES[tokenizer.is_sentencepiece]] = tokenizer.file.read_bytes()
    if tokenizer.template:
        files["chat_template.jinja"] = tokenizer.template.text.encode()
    own = Settings.read(file).values if (file := origin.sidecars.find(_SETTINGS_FILE)) else {}
    if origin.family.generates and (absent := _absent_settings(origin, own)):
        files |= json_files({_SETTINGS_FILE: {**own, **absent}})
    return files


def json_files(contents: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: f"{json.dumps(values, indent=2)}\n".encode() for name, values in contents.items()}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        with written_whole(folder / name) as scratch:
            scratch.write_bytes(content)


def _copied(origin: Checkpoint, names: Iterable[str]) -> dict[str, bytes]:
    return {name: file.read_bytes() for name in names if (file := origin.sidecars.find(name))}


def _absent_settings(origin: Checkpoint, own: Mapping[str, Any]) -> dict[str, Any]:
    """jaxmodels takes these from the model's config, and transformers only from the tokenizer's."""
    tokenizer = origin.tokenizer
    ids = {"bos": tokenizer.bos_id, "eos": tokenizer.eos_id, "pad": tokenizer.token_id("<pad>")}
    ids |= origin.family.token_roles(origin.whole_config)
    usual: dict[str, Any] = {
        f"{role}_token": tokenizer.token(number)
        for role, number in ids.items()
        if number is not None and tokenizer.has(number) and f"{role}_token" not in tokenizer.special_tokens
    }
    # This class takes the tokenizer's file as it is, and needs no config.json to be found.
    usual["tokenizer_class"] = "PreTrainedTokenizerFast"
    if tokenizer.is_sentencepiece:
        usual["add_bos_token"] = tokenizer.bos_id is not None
    return {key: value for key, value in usual.items() if key not in own}
