"""The data pipeline's jobs: checking, loading, packing, resuming and streaming. None of them runs a model.

`python -m benchmarks.data ROWS` streams corpora of that many rows and of ten times as many, each in a new process.
"""

import json
import multiprocessing
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.worker import Job, Timings, timed
from jaxmodels.checkpoint.read.opening import open_blank, open_without_weights
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.workers import DEFAULT_WORKERS, prefetched
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.model_defaults import fit_to_model
from jaxmodels.training.objectives import objective_for
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.run_data import RunData
from jaxmodels.training.run_folder.folder import RunFolder

_LENGTH = 2048


def _text_row(number: int, exchanges: int = 1) -> dict[str, Any]:
    turns = (("user", f"What follows {number}?"), ("assistant", f"It is {number + 1}{', I think' * (number % 7)}."))
    return {"messages": [{"role": role, "content": text} for role, text in turns] * exchanges}


def _write_data(folder: Path, job: Job) -> Path:
    """Writes `rows` of text and `photos` rows with a JPEG each. The photos are links to one file, to spare the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8))
    noise.resize(job.get("size", (1600, 1200)), Image.Resampling.BICUBIC).save(folder / "photo.jpg")
    with (file := folder / "rows.jsonl").open("w") as stream:
        for number in range(job.get("rows", 0)):
            row = _text_row(number, job.get("exchanges", 1))
            print(json.dumps({"text": row["messages"][1]["content"]} if job.get("plain") else row), file=stream)
        for number in range(job.get("photos", 0)):
            (folder / f"{number}.jpg").hardlink_to(folder / "photo.jpg")
            print(json.dumps(_text_row(number) | {"image": f"{number}.jpg"}), file=stream)
    return file


def _objective(folder: Path, **settings: Any) -> Objective:
    """Takes gemma4-nano's tokenizer and template, with the released model's preprocessing of pictures."""
    model = shutil.copytree(releases()["gemma4-nano"].folder, folder / "model")
    (model / "processor_config.json").unlink()
    released = open_without_weights("gemma4", None, None, blank=True).settings.values
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = _LENGTH
    (model / "config.json").write_text(
        json.dumps(config | {"vision_config": released["vision_config"], "audio_config": None})
    )
    return objective_for(
        *fit_to_model(open_blank(model), TrainingConfig.of(steps=1, sequence_length=_LENGTH, **settings))
    )


def _checked(objective: Objective, file: Path, job: Job) -> IndexedDataset:
    rows = open_rows(file, DataOptions(workers=job.get("workers", DEFAULT_WORKERS)))
    return IndexedDataset.checked(rows, objective.example_maker())


def checking(job: Job) -> Timings:
    with tempfile.TemporaryDirectory() as scratch:
        objective = _objective(Path(scratch))
        file = _write_data(Path(scratch), job)
        return {"whole": timed(lambda: _checked(objective, file, job), job)}


def loading(job: Job) -> Timings:
    """Times one epoch's batches, and counts how many of their token slots are real."""
    with tempfile.TemporaryDirectory() as scratch:
        objective = _objective(Path(scratch))
        file = _write_data(Path(scratch), job)
        source = objective.batch_source(_checked(objective, file, job), 0)
        sizes: list[int] = []

        def epoch() -> None:
            sizes[:] = [int(batch.size) for batch in prefetched(lambda n: source.batch([n]), range(source.per_epoch))]

        return {"whole": timed(epoch, job) | {"real_share": sum(sizes) / (_LENGTH * len(sizes))}}


def resuming(job: Job) -> Timings:
    """Times the whole command on a finished run, which does all that a resume does before it compiles."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = (
            "--data",
            _write_data(Path(scratch), job),
            "--out",
            Path(scratch, "run"),
            "--steps",
            "1",
            "--no-stream",
        )
        command = [sys.executable, "-m", "jaxmodels", "finetune", "--ckpt", "gemma4-nano", *flags]
        return {"whole": timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), job)}


def _stream(file: Path, rows: int) -> dict[str, float]:
    """Takes batches until they have held as many rows as the file does."""
    with tempfile.TemporaryDirectory() as scratch:
        objective = _objective(Path(scratch), data=file, stream=True)
        folder = RunFolder(str(Path(scratch, "run")), objective.checkpoint)
        folder.as_it_began(objective.config)
        size = objective.config.batch.size
        start = time.perf_counter()
        source = RunData(objective, folder).batches
        first_batch_seconds = None
        taken = 0
        for batch in prefetched(lambda step: source.batch(range(step * size, (step + 1) * size)), range(rows)):
            first_batch_seconds = first_batch_seconds or time.perf_counter() - start
            taken += int((batch.positions == 0).sum())
            if taken >= rows:
                break
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {"first_batch_seconds": first_batch_seconds, "peak_megabytes": peak / 1e6}


def streaming(rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        file = _write_data(Path(scratch), {"rows": rows, "plain": True})
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return {"rows": rows} | process.submit(_stream, file, rows).result()


if __name__ == "__main__":
    for count in (int(sys.argv[1]), 10 * int(sys.argv[1])):
        print(json.dumps(streaming(count)))
