"""Writes a released size with random bfloat16 weights, in the layout of its release on the hub.

python benchmarks/random_checkpoint.py gemma3n FOLDER
"""

import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tqdm import tqdm

from jaxmodels.formats.safetensors import INDEX
from jaxmodels.formats.tensor import BFLOAT16
from jaxmodels.models import FAMILIES
from jaxmodels.models.table import Link
from jaxmodels.settings import Settings
from jaxmodels.weights.catalogue import releases

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
SHARD_VALUES = 1_500_000_000
# A prime count, so that the rows cut from it differ.
NOISE = np.random.default_rng(0).standard_normal(4_000_037, np.float32)


def random_tensor(link: Link) -> np.ndarray:
    shape = link.stored_shape
    if not shape:
        return np.array(-8 if link.name.endswith("min") else 8, BFLOAT16)
    values = 1 + 0.1 * NOISE if len(shape) == 1 else NOISE * math.prod(shape[1:]) ** -0.5
    return np.resize(np.roll(values[: math.prod(shape)], len(link.name)).astype(BFLOAT16), shape)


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


def write_checkpoint(name: str, folder: Path) -> None:
    settings = Settings.read(releases()[name].config)
    family = next(each for each in FAMILIES if settings.text("model_type") in each.model_types)
    shards: list[list[Link]] = [[]]
    for link in family.schemes["safetensors"].table(family.read_config(settings)):
        if sum(math.prod(each.stored_shape) for each in shards[-1]) > SHARD_VALUES:
            shards.append([])
        if link.name != "lm_head.weight":
            shards[-1].append(link)
    folder.mkdir(parents=True)
    files = {}
    for number, links in enumerate(tqdm(shards, "Writing", unit="shard"), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({link.name: random_tensor(link) for link in links}, folder / file, {"format": "pt"})
        files |= {link.name: file for link in links}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    shutil.copy(releases()[name].config, folder / "config.json")
    write_tokenizer(FIXTURES / family.name, dict(settings.values), folder)


if __name__ == "__main__":
    write_checkpoint(sys.argv[1], Path(sys.argv[2]))
