"""The nano models' data: real handwritten digits and synthetic spoken ones. Needs scikit-learn and espeak-ng.

python scripts/nano_data.py FOLDER

The bundled suite's pictures and voices are among those held out.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
from make_suite import DIGIT_NAMES, DIGIT_PROMPT, RATE, SPEECH_PROMPT, SUITE_VOICES, digit_picture, speak, write_rows
from PIL import Image
from sklearn.datasets import load_digits
from tqdm import tqdm

TRAINING_ROWS = 12_000
HELD_OUT_DIGITS = 300
HELD_OUT_CLIPS = 200
ACCENTS = ("en-us", "en-gb", "en-gb-x-rp", "en-us-nyc", "en-gb-scotland", "en-029")
SPEAKERS = (
    *(
        "m1",
        "m2",
        "m4",
        "m5",
        "m6",
        "m7",
        "f1",
        "f3",
        "f4",
        "f5",
        "klatt",
        "klatt2",
        "klatt3",
        "adam",
        "Alex",
        "Alicia",
    ),
    *("Andrea", "Annie", "aunty", "belinda", "benjamin", "boris", "david", "edward", "grandpa", "iven", "john", "max"),
    *("Michael", "norbert", "quincy", "rob", "robert", "shelby", "steph", "steph2", "travis", "victor", "zac", "anika"),
)
HELD_OUT_VOICES = (*SUITE_VOICES, "en-us+m8", "en-gb+Andy", "en-us+caleb", "en-gb+steph3")
LONGEST_CLIP = 2.5
DIGITS = load_digits()


def picture_row(folder: Path, name: str, index: int, rng: np.random.Generator | None = None) -> dict:
    picture = digit_picture(DIGITS.images[index])
    if rng:
        matrix = np.eye(2) + rng.normal(0, 0.08, (2, 2))
        shift = 16 - matrix @ [16, 16] + rng.normal(0, 1.2, 2)
        picture = picture.resize((32, 32), rng.choice([Image.BILINEAR, Image.BICUBIC]))
        picture = picture.transform((32, 32), Image.AFFINE, np.c_[matrix, shift].ravel(), Image.BILINEAR, fillcolor=255)
    picture.save(folder / f"media/{name}.png")
    return {"image": f"media/{name}.png", "prompt": DIGIT_PROMPT, "answer": str(DIGITS.target[index])}


def clip_row(folder: Path, name: str, count: int, voice: str, rng: np.random.Generator) -> dict:
    text = " ".join(rng.choice(DIGIT_NAMES, count))
    samples = speak(text, voice, rng.integers(135, 185), rng.integers(30, 70))[: int(LONGEST_CLIP * RATE)]
    soundfile.write(folder / f"media/{name}.wav", samples * rng.uniform(0.4, 1), RATE)
    return {"audio": f"media/{name}.wav", "prompt": SPEECH_PROMPT, "answer": text}


def training_row(folder: Path, number: int) -> dict:
    """A picture and a clip in either order, so that both towers work on every row."""
    rng = np.random.default_rng([0, number])
    index = rng.integers(len(DIGITS.images) - HELD_OUT_DIGITS)
    voice = f"{rng.choice(ACCENTS)}+{rng.choice(SPEAKERS)}"
    turns = [
        ("image", picture_row(folder, str(number), index, rng)),
        ("audio", clip_row(folder, str(number), rng.choice([1, 2, 3, 3]), voice, rng)),
    ]
    messages = []
    for kind, row in turns[:: rng.choice([1, -1])]:
        question = [{"type": kind, kind: row[kind]}, {"type": "text", "text": row["prompt"]}]
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": row["answer"]}]
    return {"messages": messages}


def main(folder: Path) -> None:
    (folder / "media").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(1)
    last = range(len(DIGITS.images))[-HELD_OUT_DIGITS:]
    pictures = [picture_row(folder, f"held-out-{index}", index) for index in last]
    clips = [clip_row(folder, f"held-out-{i}", 3, HELD_OUT_VOICES[i % 8], rng) for i in range(HELD_OUT_CLIPS)]
    for name, kind, rows in (("digits", "image", pictures), ("speech", "audio", clips)):
        write_rows(folder / f"{name}.jsonl", rows)
        swapped = [{**row, kind: other[kind]} for row, other in zip(rows, rng.permutation(rows), strict=True)]
        write_rows(folder / f"{name}-swapped.jsonl", swapped)
    with ThreadPoolExecutor(3) as pool:
        rows = pool.map(lambda number: training_row(folder, number), range(TRAINING_ROWS))
        write_rows(folder / "train.jsonl", list(tqdm(rows, "Writing", TRAINING_ROWS, unit="row", mininterval=5)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
