"""Writes a released size with random bfloat16 weights, in the layout of its release on the hub.

python -m benchmarks.random_checkpoint gemma3n FOLDER [PART ...]

WEIGHT_STATISTICS may name a folder with `REPOSITORY/statistics.tsv`, such as `gemma4-e2b-it/statistics.tsv`. Its
columns `name`, `mean`, `std`, `min` and `max` describe each tensor of the real weights, which the random ones follow.
"""

import csv
import json
import math
import os
import re
import shutil
import sys
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmodels.checkpoint.read.recognition import family_of
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.files import atomic_write, read_lines
from jaxmodels.formats import safetensors
from jaxmodels.formats.tensor import BFLOAT16, LazyTensor
from jaxmodels.models.tables.links import Link
from jaxmodels.progress import elapsed_time, log
from jaxmodels.settings import Settings

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
# A prime count, so that the rows cut from it differ.
NOISE = np.random.default_rng(0).standard_normal(4_000_037, np.float32)
# Gemma 4's decoder does not scale its attention logits. Its real keys are small instead, which keeps attention soft.
_SMALL_KEYS = re.compile(r"language_model\..*\.k_norm\.")
_KEY_SIZE = 0.1
# The sizes of Gemma 4's decoder that scale, with transformers' defaults for those that a config may leave out.
_DEFAULT_SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 262_144),
    **{"hidden_size": 2304, "intermediate_size": 9216, "hidden_size_per_layer_input": 256},
    **{"head_dim": 256, "global_head_dim": 512},
}


class Statistics(NamedTuple):
    mean: float
    std: float
    min: float
    max: float

    def followed_by(self, noise: np.ndarray) -> np.ndarray:
        """Gives noise these statistics. Clipping it moves the mean and the deviation, so they are set repeatedly."""
        if not self.std:
            return np.full_like(noise, self.mean)
        for _ in range(100):
            noise = (self.mean + self.std * (noise - noise.mean()) / noise.std()).clip(self.min, self.max)
            noise[:2] = self.min, self.max
            if max(abs(noise.std() - self.std), abs(noise.mean() - self.mean)) < 0.01 * self.std:
                break
        return noise


def known_statistics(name: str) -> dict[str, Statistics]:
    """Returns the statistics of a release's real tensors, if WEIGHT_STATISTICS has them."""
    if not (folder := os.environ.get("WEIGHT_STATISTICS")) or name not in releases():
        return {}
    model = _squeezed(releases()[name].repository.rpartition("/")[2])
    for each in Path(folder).iterdir():
        if _squeezed(each.name) == model and (file := each / "statistics.tsv").exists():
            rows = csv.DictReader(read_lines(file), delimiter="\t")
            return {row["name"]: Statistics(*(float(row[key]) for key in Statistics._fields)) for row in rows}
    return {}


def _squeezed(name: str) -> str:
    return name.lower().replace("-", "")


def random_tensor(link: Link, statistics: Statistics | None = None) -> LazyTensor:
    shape = link.stored_shape

    def read_rows(start: int, stop: int) -> np.ndarray:
        noise = np.roll(NOISE[: math.prod(shape)], zlib.crc32(link.name.encode()))
        if statistics:
            values = statistics.followed_by(noise)
        elif not shape:
            values = np.array(-8 if link.name.endswith("min") else 8)
        else:
            values = noise * math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1 * noise + ("bias" not in link.name)
        return np.resize(values.astype(BFLOAT16), shape or 1)[start:stop]

    return LazyTensor(shape, BFLOAT16, link.name, read_rows)


def write_tokenizer(fixture: Path, config: dict, folder: Path) -> None:
    """The test fixture's tokenizer, filled up to the released vocabulary, with its media tokens at the released ids."""
    tokenizer, tiny = (json.loads((fixture / name).read_text()) for name in ("tokenizer.json", "config.json"))
    moved = {tiny[key]: config[key] for key in config if key.endswith(("_token_id", "_index")) and "eos" not in key}
    tokens = tokenizer["model"]["vocab"] | {each["content"]: each["id"] for each in tokenizer["added_tokens"]}
    spelling = {moved.get(number, number): token for token, number in tokens.items()}
    vocabulary = {spelling.get(number, f"<{number}>"): number for number in range(config["text_config"]["vocab_size"])}
    tokenizer["model"]["vocab"] = vocabulary
    for each in tokenizer["added_tokens"]:
        each["id"] = vocabulary[each["content"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(fixture / name, folder)


def write_checkpoint(name: str, folder: Path, parts: Collection[str] = (), **changes: object) -> None:
    settings = Settings.read(releases()[name].config).updated(changes)
    family = family_of(settings)
    table = family.schemes["safetensors"].table(family.read_config(settings))
    links = [link for link in table if link.part in (parts or family.parts) and link.name != "lm_head.weight"]
    statistics = known_statistics(name)
    log.warning("%d of the %d tensors of %s follow real statistics.", len(statistics), len(links), name)
    if family.name == "gemma4":
        small = Statistics(_KEY_SIZE, 0, _KEY_SIZE, _KEY_SIZE)
        statistics = {link.name: small for link in links if _SMALL_KEYS.search(link.name)} | statistics
    tensors = {link.name: random_tensor(link, statistics.get(link.name)) for link in links}
    with elapsed_time(f"Writing {folder}"), atomic_write(folder) as scratch:
        safetensors.write_shards(scratch, tensors)
        (scratch / "config.json").write_text(json.dumps(settings.values))
        if "text_config" in settings and not parts:
            write_tokenizer(FIXTURES / family.name, dict(settings.values), scratch)


def write_small_gemma4(folder: Path) -> None:
    """Writes E2B's decoder at a quarter of each size, with the test fixture's tiny towers."""
    decoder = json.loads(releases()["gemma4"].config.read_text())["text_config"]
    sizes = {key: size // 4 for key, size in (_DEFAULT_SIZES | decoder).items() if key in _DEFAULT_SIZES}
    fixture = json.loads((FIXTURES / "gemma4/config.json").read_text())
    write_checkpoint("gemma4", folder, **fixture | {"text_config": decoder | sizes})


if __name__ == "__main__":
    write_checkpoint(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
