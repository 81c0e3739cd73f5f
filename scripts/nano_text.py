"""Trains unitok-nano's text tower, scores it on held-out pictures, and leaves the model in WORK/unitok-nano.

python scripts/nano_text.py checkpoints/unitok-nano/first WORK

The first argument is what nano_pictures.py makes. Its picture side stays as it is, so that codes and embeddings which
users have stored keep their meaning. Needs scikit-learn.
"""

import json
import math
import shutil
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from make_suite import DIGIT_NAMES, digit_picture
from nano_pictures import draw_figure
from PIL import Image
from safetensors.numpy import load_file, save_file
from sklearn.datasets import load_digits

import jaxmodels
from jaxmodels.cli import cli
from jaxmodels.models.unitok.quantizer import unit_length

SKIES = ("red", "green", "blue")
WORDS = {
    **{name: (name, str(number)) for number, name in enumerate(DIGIT_NAMES)},
    **{name: (name,) for name in (*SKIES, "digit")},
    "person": ("person", "figure", "cartoon"),
}
"""The words for each label. Every other word is unknown to the tokenizer, and the tower learns to pass over it."""
QUESTIONS = {"digits": (*DIGIT_NAMES, "person"), "skies": SKIES, "kinds": ("person", "digit")}
VOCABULARY = ("<unk>", "<start>", *(word for words in WORDS.values() for word in words), "<end>")
CONTEXT = 16
STEPS = 4000
TEXTS_PER_LABEL = 4
HELD_OUT_DIGITS = 300
SCALE = 100  # The largest that fine-tuning allows. The pictures' embeddings lie close together.
Labelled = list[tuple[Image.Image, tuple[str, ...]]]


def tokenizer() -> dict[str, Any]:
    ids = {word: number for number, word in enumerate(VOCABULARY)}
    start, end = ({"SpecialToken": {"id": name, "type_id": 0}} for name in ("<start>", "<end>"))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first, end],
            "pair": [start, first, second, end],
            "special_tokens": {
                name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in ("<start>", "<end>")
            },
        },
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": "<unk>"},
    }


def with_room_for_words(source: Path, folder: Path, rng: np.random.Generator) -> None:
    """Only the two tables grow, so that any adapter of the source still fits."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    for name, rows, spread in (("token_embedding.weight", len(VOCABULARY), 1), ("positional_embedding", CONTEXT, 0.02)):
        tensors[f"text_encoder.{name}"] = rng.normal(0, spread, (rows, config["text_hidden_size"])).astype(np.float32)
    tensors["logit_scale"] = np.array(math.log(SCALE), np.float32)
    save_file(tensors, folder / "model.safetensors")
    sizes = {"text_vocab_size": len(VOCABULARY), "text_context": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer()) + "\n")


def figures(count: int, seed: int) -> Labelled:
    """A sky has a label only if one colour clearly leads."""
    rng = np.random.default_rng(seed)
    found = []
    for picture, _ in (draw_figure(rng) for _ in range(count)):
        sky = np.asarray(picture)[0, 0]
        found.append((picture, ("person", SKIES[sky.argmax()]) if sky.max() - np.median(sky) >= 20 else ("person",)))
    return found


def texts(rng: np.random.Generator) -> np.ndarray:
    """Returns ids [steps, texts, labels, context]: a word for the label, somewhere among unknown ones."""
    shape = (STEPS, TEXTS_PER_LABEL, len(WORDS))
    lengths = rng.integers(1, CONTEXT - 1, shape)
    ids = np.zeros((*shape, CONTEXT), np.int32)
    words = [rng.choice([VOCABULARY.index(word) for word in each], shape[:2]) for each in WORDS.values()]
    np.put_along_axis(ids, rng.integers(1, lengths + 1)[..., None], np.stack(words, axis=-1)[..., None], -1)
    np.put_along_axis(ids, lengths[..., None] + 1, VOCABULARY.index("<end>"), -1)
    ids[..., 0] = VOCABULARY.index("<start>")
    return ids


def train(model: jaxmodels.Model, pictures: Labelled, rng: np.random.Generator) -> None:
    embeddings = np.stack([model.embed(image=picture) for picture, _ in pictures])
    truth = np.array([[label in labels for label in WORDS] for _, labels in pictures])
    # The embeddings vary sixty times as much in some directions as in others, which would slow Adam down.
    _, spreads, axes = np.linalg.svd(embeddings, full_matrices=False)
    whitening = (axes * (spreads.min() / spreads)[:, None]).astype(np.float32)
    graph, weights, rest = nnx.split(model.module.text_encoder, nnx.Param, ...)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(optax.cosine_decay_schedule(1e-2, STEPS)))

    def loss(weights: Any, ids: jax.Array) -> jax.Array:
        of_labels = unit_length(nnx.merge(graph, weights, rest)(ids.reshape(-1, CONTEXT)) @ whitening)
        of_labels = of_labels.reshape(*ids.shape[:2], -1)
        losses = []
        for labels in QUESTIONS.values():
            columns = np.array([[*WORDS].index(label) for label in labels])
            rows = truth[:, columns].any(axis=1)
            logits = SCALE * jnp.einsum("PE,TLE->TLP", embeddings[rows], of_labels[:, columns])
            losses.append(-(jax.nn.log_softmax(logits, axis=1) * truth[rows][:, columns].T).sum(axis=1).mean())
        return sum(losses)

    def step(state: Any, ids: jax.Array) -> tuple[Any, None]:
        updates, moments = optimizer.update(jax.grad(loss)(state[0], ids), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    (weights, _), _ = jax.lax.scan(step, (weights, optimizer.init(weights)), texts(rng))
    nnx.update(model.module.text_encoder, weights)
    projection = model.module.text_encoder.projection.w
    projection.set_value(projection[...] @ whitening)


def score(model: jaxmodels.Model, pictures: Labelled) -> None:
    embeddings = np.stack([model.embed(image=picture) for picture, _ in pictures])
    for question, labels in (QUESTIONS | {"digits": DIGIT_NAMES}).items():
        of_labels = np.stack([model.embed(text=f"a photo of a {label}.") for label in labels])
        guesses = zip((embeddings @ of_labels.T).argmax(axis=1), pictures, strict=True)
        correct = [labels[guess] in own for guess, (_, own) in guesses if {*own} & {*labels}]
        print(f"{question}: {np.mean(correct):.1%} of {len(correct)}")


def main(source: Path, work: Path) -> None:
    rng = np.random.default_rng(0)
    data = load_digits()
    out = work / "unitok-nano"
    digits: Labelled = [
        (digit_picture(ink), ("digit", DIGIT_NAMES[number]))
        for ink, number in zip(data.images, data.target, strict=True)
    ]
    with_room_for_words(source, work / "text-start", rng)
    model = jaxmodels.load(work / "text-start", dtype="float32")
    train(model, digits[:-HELD_OUT_DIGITS] + figures(800, seed=0), rng)
    model.save(run := work / "text-run")
    cli(f"export --to safetensors --dtype bfloat16 --ckpt {run} --out {out}".split(), standalone_mode=False)
    score(jaxmodels.load(out), digits[-HELD_OUT_DIGITS:] + figures(100, seed=1))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
