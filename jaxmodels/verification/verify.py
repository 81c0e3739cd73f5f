"""Verifies a checkpoint. transformers runs first, in a process of its own, so the two never share memory."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32
from jaxmodels.checkpoint.write.compatibility import known_to_transformers, why_transformers_cannot_open
from jaxmodels.checkpoint.write.export import save_merged
from jaxmodels.checkpoint.write.sidecars import json_files, processor_files, write_files
from jaxmodels.errors import InputError
from jaxmodels.inference.runner import Runner
from jaxmodels.layers.projection.clip_ranges import ClipRange
from jaxmodels.layers.variables import named
from jaxmodels.progress import elapsed_time, log
from jaxmodels.verification.compare import Comparison, Trace, compare, same_prompt
from jaxmodels.verification.inputs import TEXT, clip_for, picture_for

_NEEDED = ("transformers", "torch", "torchvision", "timm")


@dataclass(frozen=True)
class ParityReport:
    transformers: str
    same_prompt: bool | None
    """Whether both sides tokenise the prompt alike. It is None if there is no decoder or no tokenizer."""
    parts: dict[str, Comparison]


def verify(checkpoint: Checkpoint, parts: Sequence[str], dtype: np.dtype, python: str | None) -> ParityReport:
    if not checkpoint.family.in_transformers:
        raise InputError(f"transformers has no {checkpoint.family.name} model, so there is nothing to compare it with.")
    if checkpoint.quantized_type:
        raise InputError(
            f"transformers cannot run {checkpoint.name}, which is {checkpoint.quantized_type}. "
            "Verify the model it came from."
        )
    for part in parts:
        checkpoint.require(part)
    checkpoint.check()
    with tempfile.TemporaryDirectory() as scratch:
        record(checkpoint, parts, dtype, python or sys.executable, Path(scratch, "trace.npz"))
        with np.load(Path(scratch, "trace.npz")) as trace:
            return report_on(checkpoint, parts, dtype, dict(trace))


def record(checkpoint: Checkpoint, parts: Sequence[str], dtype: np.dtype, python: str, out: Path) -> None:
    """Saves transformers' trace."""
    _require_transformers(python)
    with tempfile.TemporaryDirectory() as scratch:
        image = Path(scratch, "image.png")
        audio = Path(scratch, "clip.npy")
        processor = checkpoint.processor(checkpoint.parts)
        if {"vision", "head"} & set(parts):
            picture_for(processor).save(image)
        if "audio" in parts:
            np.save(audio, clip_for(processor)[0])
        # The checkpoint's own settings, with whatever transformers needs and they leave out.
        settings = processor_files(checkpoint) | json_files({"config.json": checkpoint.settings.values})
        write_files(Path(scratch, "processor"), settings)
        has_text = "decoder" in parts and checkpoint.tokenizer_file is not None
        traced_parts = ["vision", *parts] if "head" in parts else parts
        request = {
            "folder": _folder_for_transformers(checkpoint, Path(scratch, "model")),
            "processor": Path(scratch, "processor"),
            "dtype": dtype.name,
            "parts": list(dict.fromkeys(traced_parts)),
            "held": checkpoint.parts,
            "head_class": checkpoint.family.peft_classes.get(checkpoint.task or ""),
            "text": TEXT if has_text else None,
            "chat": has_text and checkpoint.tokenizer.template is not None,
            "image": image,
            "audio": audio,
            "out": out,
        }
        command = [python, "-P", str(Path(__file__).with_name("reference.py")), json.dumps(request, default=str)]
        with elapsed_time("Running transformers"):
            done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip()[-600:] if done.returncode > 0 else "It was killed, probably for want of memory."
        raise InputError(f"transformers failed on {checkpoint.name}: {cause}\nTry fewer --parts, or --dtype bfloat16.")


def report_on(checkpoint: Checkpoint, parts: Sequence[str], dtype: np.dtype, trace: Trace) -> ParityReport:
    comparisons = {}
    is_same_prompt = None
    for part in parts:
        runner = Runner(checkpoint, dtype, ["vision", "head"] if part == "head" else [part])
        _lift_ranges_unknown_to_transformers(runner)
        with elapsed_time(f"Running the {part}"):
            comparisons[part] = compare(runner, part, trace)
        if part == "decoder" and "prompt" in trace:
            is_same_prompt = same_prompt(runner, trace)
        del runner
    return ParityReport(str(trace["version"]), is_same_prompt, comparisons)


def _require_transformers(python: str) -> None:
    finds = f"import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, {_NEEDED!r})))"
    try:
        subprocess.run([python, "-c", finds], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            f"`verify` needs {', '.join(_NEEDED)} in {python}. Install jaxmodels with its `verify` extra, "
            "or name another environment's Python with --reference-python."
        ) from error


def _folder_for_transformers(checkpoint: Checkpoint, scratch: Path) -> Path:
    if not why_transformers_cannot_open(checkpoint) and not checkpoint.sidecars.tokenizer:
        return checkpoint.sidecars.folder
    log.warning(
        "transformers cannot read %s, so it gets a converted copy. That leaves the reading unchecked.", checkpoint.name
    )
    save_merged(checkpoint, scratch, FLOAT32 if checkpoint.run or checkpoint.adapter else None)
    return scratch


def _lift_ranges_unknown_to_transformers(runner: Runner) -> None:
    known = known_to_transformers(runner.checkpoint)
    unknown = {name: bound for name, bound in named(runner.module, ClipRange).items() if name not in known}
    for name, bound in unknown.items():
        bound.set_value(np.full(bound.shape, -np.inf if name.endswith("min") else np.inf, np.float32))
    if unknown:
        log.warning("transformers ignores the clip ranges of the %s, so they are lifted here too.", runner.parts[0])
