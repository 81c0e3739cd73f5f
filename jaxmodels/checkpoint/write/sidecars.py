"""Writes a new checkpoint's config, tokenizer and processor files, with what transformers needs to open them."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.sidecars import (
    FORMAT_FILE,
    PROCESSOR_FILES,
    TEMPLATE_DEFAULTS,
    tokenizer_file_name,
)
from jaxmodels.files import atomic_write
from jaxmodels.formats.mlx import Quantization
from jaxmodels.formats.tensor import is_float
from jaxmodels.progress import log

_SETTINGS_FILE = "tokenizer_config.json"
# Under these keys, transformers notes where the files lay on the machine that saved them. Nothing reads them back.
_PATH_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file")


def processor_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    files = _copied(checkpoint, PROCESSOR_FILES)
    changed = checkpoint.processor(checkpoint.parts).files()
    nested = checkpoint.sidecars.settings_in("processor_config.json")
    if "preprocessor_config.json" in changed and "image_processor" in nested:  # That copy overrules the flat file.
        changed["processor_config.json"] = {**nested.values, "image_processor": changed["preprocessor_config.json"]}
    return files | json_files(changed)


def generation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = dict(checkpoint.sidecars.generation_settings().values)
    stop_ids = checkpoint.stop_ids if checkpoint.tokenizer_file else checkpoint.sidecars.stop_ids(checkpoint.settings)
    if stop_ids:
        settings["eos_token_id"] = sorted(stop_ids)
    if checkpoint.default_thinking is not None:
        settings[TEMPLATE_DEFAULTS] = {"enable_thinking": checkpoint.default_thinking}
    return settings


def tokenizer_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    files = _copied(
        checkpoint, (_SETTINGS_FILE, "special_tokens_map.json", "chat_template.jinja", "chat_template.json")
    )
    if not checkpoint.tokenizer_file:
        if checkpoint.family.generates and "decoder" in checkpoint.parts:
            log.warning("%s has no tokenizer, so the new checkpoint has none. --tokenizer adds one.", checkpoint.name)
        return files
    tokenizer = checkpoint.tokenizer
    files[tokenizer_file_name(tokenizer.is_sentencepiece)] = tokenizer.file.read_bytes()
    if tokenizer.template:
        files["chat_template.jinja"] = tokenizer.template.text.encode()
    stated = checkpoint.sidecars.settings_in(_SETTINGS_FILE).values
    absent = _absent_settings(checkpoint, stated) if checkpoint.family.generates else {}
    if absent or _without_paths(stated) != stated:
        files |= json_files({_SETTINGS_FILE: _without_paths(stated) | absent})
    return files


def json_files(contents: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: f"{json.dumps(values, indent=2)}\n".encode() for name, values in contents.items()}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        with atomic_write(folder / name) as scratch:
            scratch.write_bytes(content)


def _without_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if key not in _PATH_KEYS
    }


def _copied(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, bytes]:
    return {name: file.read_bytes() for name in names if (file := checkpoint.sidecars.find(name))}


def _absent_settings(checkpoint: Checkpoint, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that jaxmodels takes from the model's config, and transformers from the tokenizer's."""
    tokenizer = checkpoint.tokenizer
    ids = {"bos": tokenizer.bos_id, "eos": tokenizer.eos_id, "pad": tokenizer.token_id("<pad>")}
    ids |= checkpoint.family.token_roles(checkpoint.full_config)
    defaults: dict[str, Any] = {
        f"{role}_token": tokenizer.token(number)
        for role, number in ids.items()
        if number is not None and tokenizer.has(number) and f"{role}_token" not in tokenizer.special_tokens
    }
    # This class takes the tokenizer's file as it is, and needs no config.json to be found.
    defaults["tokenizer_class"] = "PreTrainedTokenizerFast"
    if tokenizer.is_sentencepiece:
        defaults["add_bos_token"] = tokenizer.bos_id is not None
    return {key: value for key, value in defaults.items() if key not in stated}


def write_sidecars(
    checkpoint: Checkpoint,
    folder: Path,
    dtype: np.dtype | None = None,
    extra_files: Mapping[str, Any] | None = None,
    quantization: Quantization | None = None,
    format_version: int = 1,
) -> None:
    # A quantised export's weights have been read as plain floats.
    config = _without_paths(checkpoint.settings.updated({}, without=("quantization", "quantization_config")).values)
    if quantization:
        config["quantization"] = config["quantization_config"] = {**quantization._asdict(), "mode": "affine"}
    if dtype is not None and is_float(dtype):
        config.pop("torch_dtype", None)
        config["dtype"] = dtype.name
    written = {"config.json": config, FORMAT_FILE: {"format_version": format_version}}
    if checkpoint.family.generates:
        written["generation_config.json"] = generation_settings(checkpoint)
    files = processor_files(checkpoint) | tokenizer_files(checkpoint) | json_files(written | dict(extra_files or {}))
    write_files(folder, files)
