"""No command writes over what it has not made, and none leaves a mess when it fails."""

import io
import json
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

from jaxmodels.inference.runner import Runner
from jaxmodels.progress import progress
from jaxmodels.results import is_result, write_result
from tests.heads.support import folder_of as head
from tests.support import FIXTURES, TALL, VIDEO, write_rows, write_shapes

LLAMA = ("--ckpt", FIXTURES / "llama", "--dtype", "float32")
SAPIENS = ("--ckpt", FIXTURES / "sapiens2", "--dtype", "float32")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_eval_replaces_only_its_own_results(run, tmp_path):
    (data := tmp_path / "data").mkdir()
    train, test = (write_rows(data / f"{split}.jsonl", [{"text": f"To {split}."}]) for split in ("train", "test"))
    replies = tmp_path / "replies.jsonl"
    assert run("generate", *LLAMA, "--data", test, "--out", replies).status == 0
    command, before = ("eval", *LLAMA, "--task", "perplexity", "--data", data, "--out"), contents(tmp_path)
    for out in (train, replies):
        run(*command, out).assert_refused(out, "--overwrite")
    run(*command, test, "--overwrite").assert_refused("also an input")
    assert contents(tmp_path) == before
    assert [run(*command, data / "test_scores.jsonl", "--json").json["tokens"] for _ in range(2)] == [5, 5]
    assert run(*command, replies, "--overwrite").status == 0


def test_segment_keeps_the_users_masks_and_replaces_its_own(run, tmp_path):
    before = contents(write_shapes(tmp_path, 2, 0))
    command = ("segment", *SAPIENS, "--image", tmp_path / "images", "--out")
    run(*command, tmp_path / "masks").assert_refused("masks", "--overwrite")
    run(*command, tmp_path / "new", "--overlay", tmp_path / "masks").assert_refused("--overwrite")
    assert contents(tmp_path) == before
    assert [run(*command, tmp_path / "new").status for _ in range(2)] == [0, 0]
    run(*command, tmp_path / "other", "--overlay", tmp_path / "new").assert_refused("--overwrite")
    with Image.open(corrected := tmp_path / "new/red_box/0.png") as mask:
        mask.point(lambda value: value + 1).save(corrected, exif=mask.getexif())
    run(*command, tmp_path / "new").assert_refused(corrected)
    assert run(*command, tmp_path / "masks", "--overwrite").status == 0


def test_one_commands_array_is_not_anothers(tmp_path):
    origins = ["embed --out", "encode --out", "decode --out", "predict --out", "segment --logits"]
    origins += [f"{origin}, a frame" for origin in origins[-2:]]
    for origin in origins:
        write_result(file := tmp_path / "a.npy", array := np.arange(6).reshape(2, 3).T, origin)
        assert [each for each in origins if is_result(file, each)] == [origin]
        np.testing.assert_array_equal(np.load(file, mmap_mode="r"), array)


@pytest.mark.parametrize(
    ("task", "flag", "name"),
    [
        ("pointmap", "--out", "a.npy"),
        ("pointmap", "--ply", "a.ply"),
        ("pose", "--keypoints", "a.json"),
        ("pose", "--draw", "a.jpg"),
        ("pose", "--draw", "a.webp"),
    ],
)
def test_each_kind_of_result_is_told_from_the_users_file(run, tmp_path, task, flag, name):
    out = tmp_path / name
    if out.suffix == ".npy":
        np.save(out, np.zeros(3))
    elif flag == "--draw":
        Image.new("RGB", (4, 4)).save(out)
    else:
        out.write_text(json.dumps([{"image_id": 1, "category_id": 1, "keypoints": [], "score": 1, "bbox": []}]))
    command = ("predict", "--ckpt", head(task), "--dtype", "float32", "--image", TALL, flag, out)
    run(*command).assert_refused(out, "--overwrite")
    assert run(*command, "--overwrite").status == run(*command).status == 0


def test_no_frame_of_a_longer_video_stays(run, tmp_path):
    command = ("segment", *SAPIENS, "--video", VIDEO, "--out", tmp_path, "--json")
    count = run(*command).json["files"]
    shutil.copy(tmp_path / "000000.png", tmp_path / f"{count:06}.png")
    write_result(of_a_picture := tmp_path / "000999.png", Image.new("L", (4, 4)), "segment --out")
    assert run(*command).status == 0
    assert sorted(contents(tmp_path))[count:] == [of_a_picture]


@pytest.mark.parametrize("command", [("convert", "--to", "orbax"), ("quantize", "--data", "rows.jsonl")], ids=str)
def test_a_full_disk_is_a_plain_error(tmp_path, monkeypatch, command):
    write_rows(tmp_path / "rows.jsonl", [{"text": "Hi there"}])
    # Under the limit, Python and JAX would leave cut-off files in caches that other tests read.
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
    limited = ["bash", "-c", 'ulimit -f 10 && exec "$@"', "bash", sys.executable, "-B", "-m", "jaxmodels"]
    done = subprocess.run([*limited, *command, *LLAMA, "--out", "out"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert "Free some space" in done.stderr.splitlines()[-1]
    assert [file.name for file in tmp_path.iterdir()] == ["rows.jsonl"]


@pytest.mark.parametrize(
    "error", [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 GB."), MemoryError()], ids=repr
)
def test_a_full_chip_is_a_plain_error_with_the_flags_that_help(run, monkeypatch, error):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(Runner, "__init__", fail)
    run("eval", *LLAMA).assert_refused("memory is full", "--batch-size", "--quant")


SIGNALLED = """
import os, sys
from jaxmodels.checkpoint.write import save
from jaxmodels.cli import main
save.write_sidecars = lambda *_, **__: os.kill(os.getpid(), int(sys.argv[1]))
main(sys.argv[2:])
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_partial_copy_for_good(run, tmp_path, number):
    command = ("export", *LLAMA, "--to", "safetensors", "--out", tmp_path / "out")
    assert subprocess.run([sys.executable, "-c", SIGNALLED, str(number.value), *command]).returncode == -number
    if number == signal.SIGKILL:
        assert run(*command).status == 0
    assert [file.name for file in tmp_path.iterdir()] == ["out"] * (number == signal.SIGKILL)


def test_a_log_file_gets_plain_lines_now_and_then(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with progress("Training", 9, "step") as outer, progress("Validating", 9, "row") as inner:
        for _ in range(9):
            outer.refresh()
            inner.refresh()
        outer.set_postfix_str("loss 1.5")
    lines = log.getvalue().split("\n")
    assert [line.partition(":")[0] for line in lines] == ["Training", "Validating", "Training", ""]
    assert all(line.isprintable() for line in lines)


IMPORTING = """
import os, pkgutil, importlib, datasets, jax, gcsfs, orbax.checkpoint, jaxmodels
def state():
    return dict(os.environ), dict(vars(datasets.config)), dict(jax.config.values)
before = state()
for name in ("api.commands", "api.finetune", "data.sources.arrow", "checkpoint.sources.hub"):
    importlib.import_module(f"jaxmodels.{name}")
changed = [key for then, now in zip(before, state()) for key in then if then[key] != now[key]]
assert not changed and state()[0].keys() == before[0].keys(), changed
"""


def test_importing_changes_nothing_in_the_users_process(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")
    subprocess.run([sys.executable, "-c", IMPORTING], check=True)
