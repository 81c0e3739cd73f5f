"""Records what a release writes and answers, once. Run it with that release first on PYTHONPATH:

JAX_NUM_CPU_DEVICES=8 PYTHONPATH=CHECKOUT python tests/compatibility/record.py tests/compatibility/COMMIT [RUN ...]

With the names of some runs, or `replies`, it adds only those.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import user_program as program

from jaxmodels.training.step.compiled_step import CompiledStep


def pack(folder, target):
    """Without what names the machine: Orbax's note of the folder's path, and TensorBoard's file names."""
    shutil.rmtree(folder / "tensorboard", ignore_errors=True)
    for note in folder.rglob("commit_success.txt"):
        note.write_text("Checkpoint commit was successful\n")
    shutil.make_archive(str(target), "zip", folder)


def stopped_half_way(kind, work):
    run, calls = CompiledStep.run, []

    def signalling(*arguments):
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return run(*arguments)

    with mock.patch.object(CompiledStep, "run", signalling):
        return program.finetune(kind, work, work / f"{kind}-half")


def programs_and_models(target, work):
    expected = {each.__name__: each() for each in program.PROGRAMS}
    (work / "commands").mkdir()
    expected["commands"] = program.commands(work / "commands")
    source = ("--ckpt", program.FIXTURES / "gemma4")
    (rows := work / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "image": str(program.DIGIT)}))
    program.command("convert", *source, "--to", "orbax", "--out", work / "native")
    program.command("quantize", *source, "--data", rows, "--out", work / "int8")
    for name in program.STORED_MODELS:
        expected[name] = program.stored_model(work / name)
        pack(work / name, target / name)
    return expected


def main(target, work, runs):
    is_partial = bool(runs)
    expected = json.loads((target / "expected.json").read_text()) if runs else programs_and_models(target, work)
    if "replies" in runs:
        runs.remove("replies")
        program.replies(work, "--limit", 2)
        shutil.copy(work / "replies.jsonl", target)
    for kind in runs if is_partial else program.RUNS:
        losses = program.finetune(kind, work, work / f"{kind}-whole").losses
        expected[kind] = {"stopped_at": stopped_half_way(kind, work).step, "losses": losses}
        pack(work / f"{kind}-half", target / kind)
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder), sys.argv[2:])
