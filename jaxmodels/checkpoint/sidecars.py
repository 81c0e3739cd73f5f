"""Sidecars: the config, tokenizer and processor files that stand beside a checkpoint's tensors."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from jaxmodels.errors import InputError
from jaxmodels.files import atomic_write, cache_folder, folder_of
from jaxmodels.formats import METRICS_FILE, ORBAX_MARKERS, PEFT_WEIGHTS, RUN_FILE, WEIGHT_SUFFIXES, safetensors
from jaxmodels.settings import Settings

FORMAT_FILE = "jaxmodels.json"
FORMAT_VERSION = 3
"""The newest that is read. Only 4-bit weights need 2, and a user's head 3. All else is written as version 1."""

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
SIDECAR_FILES = (
    FORMAT_FILE,
    RUN_FILE,
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_FILES,
)
TEMPLATE_DEFAULTS = "chat_template_kwargs"
"""The key in generation_config.json of a fine-tune's switch for thinking."""
PEFT_FILE = "adapter_config.json"
FETCHED_FIRST = (*SIDECAR_FILES, safetensors.INDEX, PEFT_FILE)
"""These files of a remote checkpoint are fetched before its weights, since they may be a reason to refuse it."""


def tokenizer_file_name(is_sentencepiece: bool) -> str:
    return "tokenizer.model" if is_sentencepiece else "tokenizer.json"


def is_checkpoint_file(file: Path) -> bool:
    """Tells whether some model or run needs this file, to judge by its name and its place."""
    if file.name in (*FETCHED_FIRST, *ORBAX_MARKERS, *PEFT_WEIGHTS) or file.suffix.lower() in WEIGHT_SUFFIXES:
        return True
    if file.name == METRICS_FILE and file.with_name(RUN_FILE).exists():
        return True
    # Orbax names its files by hashes. People also keep their results beside them.
    in_tree = any((folder / marker).exists() for folder in file.parents for marker in ORBAX_MARKERS)
    return in_tree and file.suffix not in (".jsonl", ".npy", ".png")


def cached_folder(files: dict[str, bytes]) -> Path:
    """Writes a tokenizer's files to the cache, since the rest of the code takes a tokenizer as a folder."""
    digest = hashlib.sha256(b"".join(name.encode() + content for name, content in files.items())).hexdigest()
    folder = cache_folder() / "tokenizers" / digest[:16]
    for name, content in files.items():
        if not (folder / name).is_file():
            with atomic_write(folder / name) as scratch:
                scratch.write_bytes(content)
    return folder


@dataclass(frozen=True)
class Sidecars:
    folder: Path
    """The checkpoint's own folder."""
    tokenizer: Path | None = None
    """The file or folder given as --tokenizer, whose files come first."""

    def __post_init__(self) -> None:
        if self.tokenizer and not self.tokenizer.exists():
            raise InputError(f"The tokenizer {self.tokenizer} does not exist. Give a tokenizer file or its folder.")

    def find(self, name: str) -> Path | None:
        files = self._find_all(name)
        return files[0] if files else None

    def tokenizer_file(self) -> Path | None:
        if self.tokenizer and self.tokenizer.is_file():
            return self.tokenizer
        files = ((self.tokenizer or self.folder) / name for name in TOKENIZER_FILES)
        return next((file for file in files if file.is_file()), None)

    @property
    def are_of_fine_weights(self) -> bool:
        """Whether `export` has written a fine-tune of a bfloat16 model in float32."""
        return Settings.read_if_present(self.folder / FORMAT_FILE).flag("finely_tuned", False)

    def check_version(self) -> None:
        version = Settings.read_if_present(self.folder / FORMAT_FILE).integer("format_version", 1)
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.folder} has format version {version}, and this jaxmodels reads up to {FORMAT_VERSION}. "
                "Upgrade jaxmodels."
            )

    def processor_settings(self) -> Settings:
        """Returns the settings, nested by processor. Before transformers 5, one flat file served image and audio."""
        nested = self.settings_in("processor_config.json")
        flat = self.settings_in("preprocessor_config.json")
        video = self.settings_in("video_preprocessor_config.json")
        if not (flat or video):
            return nested
        sections = {"image_processor": flat.values, "feature_extractor": flat.values, "video_processor": video.values}
        return Settings({**sections, **nested.values}, (flat or video).source)

    def generation_settings(self) -> Settings:
        return self.settings_in("generation_config.json")

    def stop_ids(self, config: Settings) -> set[int]:
        """Returns every file's stop ids. The files disagree, and a model may end its turn with any of them."""
        paths = self._find_all("generation_config.json") + self._find_all("config.json")
        files = [config] + [Settings.read(path) for path in paths]
        sections = [section for file in files for section in (file, file.section("text_config"))]
        return {token for section in sections for token in section.list_of("eos_token_id", int, [])}

    def settings_in(self, name: str) -> Settings:
        file = self.find(name)
        return Settings.read(file) if file else Settings()

    def _find_all(self, name: str) -> list[Path]:
        folders = [folder_of(self.tokenizer), self.folder] if self.tokenizer else [self.folder]
        return [folder / name for folder in folders if (folder / name).is_file()]
