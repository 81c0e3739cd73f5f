"""Rebuilds the pictures and clips of the bundled evaluation suite. Needs scikit-learn and espeak-ng."""

import io
import json
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr
from PIL import Image
from sklearn.datasets import load_digits

BUNDLED = Path(__file__).parents[1] / "jaxmodels" / "evaluation" / "bundled"
RATE = 16_000
DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SUITE_VOICES = ("en-us+m3", "en-gb+f2", "en-us+linda", "en-gb+paul")
DIGIT_PROMPT = "Which digit is this? Answer with the digit alone."
SPEECH_PROMPT = "Transcribe this audio."


def digit_picture(ink: np.ndarray) -> Image.Image:
    """Dark on white, from scikit-learn's 8 by 8 counts of 0 to 16."""
    return Image.fromarray(np.rint(255 - ink * 255 / 16).astype(np.uint8))


def speak(text: str, voice: str, words_a_minute: int = 150, pitch: int = 50) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", str(words_a_minute), "-p", str(pitch), text]
    samples, rate = soundfile.read(io.BytesIO(subprocess.run(command, check=True, capture_output=True).stdout))
    return soxr.resample(samples, rate, RATE).clip(-1, 1)


def write_rows(file: Path, rows: list[dict]) -> None:
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def make_digits() -> None:
    digits = load_digits()
    rows = []
    last_five_of_each = np.stack([np.flatnonzero(digits.target == digit)[-5:] for digit in range(10)], axis=1)
    for index in last_five_of_each.flat:
        rows.append({"image": f"digits/{index}.png", "prompt": DIGIT_PROMPT, "answer": str(digits.target[index])})
        digit_picture(digits.images[index]).save(BUNDLED / rows[-1]["image"])
    write_rows(BUNDLED / "digits.jsonl", rows)


def make_speech() -> None:
    spoken = np.random.default_rng(0).permutation(DIGIT_NAMES * 6).reshape(20, 3)
    rows = []
    for index, names in enumerate(spoken):
        rows.append({"audio": f"speech/{index:02}.flac", "prompt": SPEECH_PROMPT, "answer": " ".join(names)})
        soundfile.write(BUNDLED / rows[-1]["audio"], speak(rows[-1]["answer"], SUITE_VOICES[index % 4]), RATE)
    write_rows(BUNDLED / "speech.jsonl", rows)


if __name__ == "__main__":
    for folder in ("digits", "speech"):
        (BUNDLED / folder).mkdir(exist_ok=True)
    make_digits()
    make_speech()
