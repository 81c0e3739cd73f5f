"""Writes the made-up sets of docs/post-training.md, as NAME/train.jsonl and NAME/test.jsonl. It needs scikit-learn.

python scripts/post_training_data.py FOLDER
"""

import itertools
import random
import sys
from pathlib import Path

from make_suite import DIGIT_PROMPT, digit_picture, write_rows
from PIL import ImageOps
from sklearn.datasets import load_digits

Splits = tuple[list[dict], list[dict]]

_TOPICS = "harbour museum concert bakery garden lecture market hotel novel beach library festival café ferry park play"
_KIND = "lovely wonderful delightful charming excellent superb pleasant great splendid marvellous enjoyable fantastic"
_HARSH = "awful dreadful terrible boring horrible dismal nasty poor miserable tedious disappointing atrocious"
_HELD_OUT_DIGITS = 300


def opinions(rng: random.Random) -> Splits:
    """A kind reply is preferred. The test rows share no topic and no adjective with the training rows."""

    def rows(part: slice, count: int) -> list[dict]:
        topics, kind, harsh = (words.split()[part] for words in (_TOPICS, _KIND, _HARSH))
        return [
            {
                "prompt": f"How was the {topic}?",
                "chosen": f"The {topic} was {good}.",
                "rejected": f"The {topic} was {bad}.",
            }
            for topic, good, bad in rng.sample([*itertools.product(topics, kind, harsh)], count)
        ]

    return rows(slice(-5), 160), rows(slice(-5, None), 100)


def sums(rng: random.Random) -> Splits:
    pairs = rng.sample([*itertools.product(range(1, 16), repeat=2)], 225)
    rows = [{"prompt": f"Add {a} and {b}.", "answer": str(a + b)} for a, b in pairs]
    return rows[60:], rows[:60]


def mirrored_digits(folder: Path) -> Splits:
    """The bundled models have seen neither the test pictures nor any mirrored one."""
    found = load_digits()
    rows = []
    for number, (pixels, digit) in enumerate(zip(found.images, found.target, strict=True)):
        ImageOps.mirror(digit_picture(pixels)).save(file := folder / f"{number}.png")
        rows.append({"image": str(file.absolute()), "prompt": DIGIT_PROMPT, "answer": str(digit)})
    return rows[:-_HELD_OUT_DIGITS], rows[-_HELD_OUT_DIGITS:]


def with_wrong_digits(rows: list[dict], rng: random.Random) -> list[dict]:
    return [
        {"image": row["image"], "prompt": row["prompt"], "chosen": row["answer"], "rejected": wrong}
        for row in rows
        for wrong in [rng.choice("0123456789".replace(row["answer"], ""))]
    ]


if __name__ == "__main__":
    out = Path(sys.argv[1])
    rng = random.Random(0)
    for name in ("opinions", "sums", "mirrored", "mirrored-pairs"):
        (out / name).mkdir(parents=True, exist_ok=True)
    sets = {"opinions": opinions(rng), "sums": sums(rng), "mirrored": mirrored_digits(out / "mirrored")}
    sets["mirrored-pairs"] = with_wrong_digits(sets["mirrored"][0], rng), with_wrong_digits(sets["mirrored"][1], rng)
    for name, splits in sets.items():
        for split, rows in zip(("train", "test"), splits, strict=True):
            write_rows(out / name / f"{split}.jsonl", rows)
