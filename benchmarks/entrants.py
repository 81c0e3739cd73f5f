"""Runs one library on one job, in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.races import GEMMA, LLAMA_CPP, MACHINE, OLDER, OURS, SMALL_GEMMA4, STATIC, STATIC_COMMIT, TRANSFORMERS
from benchmarks.random_checkpoint import write_checkpoint, write_small_gemma4
from benchmarks.worker import PROMPT_TOKENS, Job
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.sources.catalogue import releases

ROOT = Path(__file__).parents[1]
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_MODULES = {
    OURS: "ours",
    OLDER: "ours",
    TRANSFORMERS: "peer_transformers",
    GEMMA: "peer_gemma",
    MACHINE: "machine",
    STATIC: "peer_static",
}


class Finished(NamedTuple):
    output: str
    first_output_seconds: float
    peak_bytes: int


def run_process(*command: str | Path, cache: str | Path) -> Finished:
    """`cache` is where jaxmodels keeps what it compiles."""
    environment = os.environ | {"JAXMODELS_CACHE": str(cache), "OMP_NUM_THREADS": str(THREADS)}
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment, cwd=ROOT)
        first_byte = process.stdout.read(1)
        seconds = time.perf_counter() - start
        output = (first_byte + process.stdout.read()).decode()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed with status {status}:\n{errors.read()[-3000:]}")
    return Finished(output, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


@dataclass(frozen=True)
class Entrants:
    work: Path
    """Holds the checkpoints between runs."""
    cache: Path
    """Empty when the run begins, so that each job's first round compiles."""
    pythons: dict[str, str | None]
    llama_cpp: Path | None

    def can_run(self, library: str) -> bool:
        if library == STATIC:
            return self._static_release().is_dir()
        return bool(self.llama_cpp if library == LLAMA_CPP else self.pythons[library])

    def run(self, library: str, job: Job) -> dict[str, Any]:
        """The `timings`, `versions` and `peak_bytes` of one process."""
        job = job | {"folder": str(self.checkpoint(job["model"]))} if "model" in job else job
        if library == LLAMA_CPP:
            return self._llama_cpp(job)
        if library == STATIC:
            job = job | {"release": str(self._static_release())}
        if job["work"] == "start":
            return self._start(library, job)
        return self._in_python(self.pythons[library], _MODULES[library], job)

    def _in_python(self, python: str | None, module: str, job: Job) -> dict[str, Any]:
        done = self._process(python, "-m", f"benchmarks.{module}", json.dumps(job))
        return json.loads(done.output.splitlines()[-1]) | {"peak_bytes": done.peak_bytes}

    def _process(self, *command: Any) -> Finished:
        return run_process(*command, cache=self.cache)

    def _static_release(self) -> Path:
        """Unpacks that release from git. A shallow clone does not have it."""
        if not (folder := self.work / STATIC_COMMIT).exists():
            self.work.mkdir(parents=True, exist_ok=True)
            archive = self.cache / "release.zip"
            if not subprocess.run(["git", "archive", "-o", archive, STATIC_COMMIT], cwd=ROOT).returncode:
                shutil.unpack_archive(archive, folder)
        return folder

    def checkpoint(self, name: str) -> Path:
        if name == "smollm2":
            return open_checkpoint(name).sidecars.folder
        if not (folder := self.work / name).exists():
            if name == "shallow":
                # Four of SmolLM2's layers, with room for long prompts.
                write_checkpoint("smollm2", folder, num_hidden_layers=4, max_position_embeddings=32_768)
                shutil.copy(self.checkpoint("smollm2") / "tokenizer.json", folder)
            elif name == SMALL_GEMMA4:
                write_small_gemma4(folder)
            else:
                write_checkpoint(name, folder, ["vision"] if name.startswith("qwen") else ())
        return folder

    def _start(self, library: str, job: Job) -> dict[str, Any]:
        prompt = "What is the capital of France?"
        name = job["model"]
        ours = ("-m", "jaxmodels", "generate", "--ckpt", name, "--prompt", prompt, "--max-new-tokens", "1")
        arguments = (
            ours if library in (OURS, OLDER) else ("benchmarks/first_token.py", releases()[name].repository, prompt)
        )
        first, *later = (self._process(self.pythons[library], *arguments) for _ in range(1 + job["repeats"]))
        timing = {"first": first.first_output_seconds, "seconds": [each.first_output_seconds for each in later]}
        return {"timings": {"start": timing}, "versions": {}, "peak_bytes": later[-1].peak_bytes}

    def _llama_cpp(self, job: Job) -> dict[str, Any]:
        assert self.llama_cpp
        plain = self.work / f"{job['model']}-gguf"
        file = self.work / f"{job['model']}-{job['type']}.gguf"
        if not plain.exists():
            flags = ("--ckpt", job["folder"], "--to", "gguf", "--dtype", "float32", "--out", plain)
            self._process(sys.executable, "-m", "jaxmodels", "convert", *flags)
        if not file.exists():
            self._process(self.llama_cpp / "llama-quantize", plain / "model.gguf", file, job["type"])
        if job["work"] == "mixed_lengths":
            job = job | {"server": str(self.llama_cpp / "llama-server"), "file": str(file), "threads": THREADS}
            return self._in_python(sys.executable, "peer_llama_server", job)
        sizes = {"-p": 0, "-d": PROMPT_TOKENS, "-n": job["new_tokens"], "-r": job["repeats"], "-t": THREADS}
        flags = tuple(str(word) for pair in sizes.items() for word in pair)
        done = self._process(self.llama_cpp / "llama-bench", "-m", file, *flags, "-o", "json")
        (found,) = json.loads(done.output)
        seconds = [nanoseconds / 1e9 / job["new_tokens"] for nanoseconds in found["samples_ns"]]
        timings = {"decode": {"first": seconds[0], "seconds": seconds}}
        return {"timings": timings, "versions": {LLAMA_CPP: found["build_number"]}, "peak_bytes": done.peak_bytes}
