"""The real download code, in a process of its own, against a stand-in hub."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.checkpoint.sources.stand_in_hub import COMMAND, call, environment, serving
from tests.support import FIXTURES, WIDE, edit_tensors, seeded_unitok, shard

EVAL = [sys.executable, Path(__file__).parents[3] / "eval.py"]


def stored_weights(tmp_path):
    return [*tmp_path.glob("hf/**/snapshots/*/*.safetensors")]


@pytest.mark.slow
def test_eval_of_gemma3n_gated_then_logged_in_then_offline(copy_of, tmp_path):
    shard(folder := copy_of("gemma3n"))
    (folder / "demo.mp4").write_text("not needed")
    command = [*EVAL, "--ckpt", "gemma3n"]
    with serving(folder) as hub:
        hub.token = "secret"
        refused = call(command, environment(hub, tmp_path))
        assert (refused.returncode, refused.stdout) == (2, "")
        for advice in ("huggingface.co/google/gemma-3n-E2B-it", "hf auth login", "--ckpt FOLDER", "--ckpt smollm2"):
            assert advice in refused.stderr
        assert "Traceback" not in refused.stderr

        done = call(command, environment(hub, tmp_path, HF_TOKEN="secret"))
        assert done.returncode == 0, done.stderr
        header, *rows = (line.split() for line in done.stdout.splitlines())
        assert header == ["data", "metric", "value", "std.", "error", "samples"]
        assert [row[0] for row in rows] == ["text", "digits", "speech"]
        assert [row[-1] for row in rows[1:]] == ["50", "20"]
        downloads = [path for method, path, _ in hub.requests if method == "GET" and "/resolve/" in path]
        assert all(path.startswith("/google/gemma-3n-E2B-it/") and "demo" not in path for path in downloads)

    offline = call([*COMMAND, "inspect", "--ckpt", "gemma3n", "--json"], environment(hub, tmp_path))
    assert json.loads(offline.stdout)["parts"] == ["decoder", "vision", "audio"]
    assert "cached copy" in offline.stderr
    never_fetched = call([*EVAL, "--ckpt", "gemma3n-e4b"], environment(hub, tmp_path))
    assert never_fetched.returncode == 2
    assert "Cannot reach the hub for google/gemma-3n-E4B-it" in never_fetched.stderr


def test_a_killed_download_keeps_its_whole_files_and_never_passes_for_complete(copy_of, tmp_path):
    folder, filler = copy_of("llama"), np.random.default_rng(0).random(3_000_000)
    edit_tensors(folder, lambda tensors: tensors.update(filler=filler))
    shard(folder)
    fetch = "from jaxmodels.checkpoint.sources.locate import locate; locate('a/b', weights=True).tensors()"
    with serving(folder) as hub:
        hub.stall_after = 15_000_000
        with subprocess.Popen([sys.executable, "-c", fetch], env=environment(hub, tmp_path)) as process:
            while not (hub.stalled and len(stored_weights(tmp_path)) == 2):
                if process.poll() is not None:
                    pytest.fail("The download ended before it could be killed.")
                time.sleep(0.1)
            process.kill()
        offline = environment(hub, tmp_path, HF_HUB_OFFLINE="1")
        assert "Cannot reach the hub" in call([*COMMAND, "inspect", "--ckpt", "a/b"], offline).stderr
        hub.stall_after, hub.requests = None, []
        assert call([sys.executable, "-c", fetch], environment(hub, tmp_path)).returncode == 0
    assert len({path for _, path, _ in hub.requests if path.endswith(".safetensors")}) == 1
    assert [file.read_bytes() == (folder / file.name).read_bytes() for file in stored_weights(tmp_path)] == [True] * 3


@pytest.mark.parametrize(("stream", "stored"), [("0", 3), ("1", 0)])
def test_weights_arrive_though_every_request_first_meets_the_rate_limit(copy_of, tmp_path, stream, stored):
    shard(folder := copy_of("llama"))
    flags = ("--ckpt", "a/b", "--to", "safetensors", "--out", tmp_path / "copy")
    with serving(folder) as hub:
        hub.token = "secret"
        hub.is_busy = lambda *request: [each[:2] for each in hub.requests].count(request) == 1
        done = call(
            [*COMMAND, "convert", *flags], environment(hub, tmp_path, JAXMODELS_STREAM=stream, HF_TOKEN="secret")
        )
    assert done.returncode == 0, done.stderr
    assert "HTTP 429" in done.stderr
    assert len(stored_weights(tmp_path)) == stored
    np.testing.assert_equal(
        *(load_file(each / "model.safetensors") for each in (tmp_path / "copy", FIXTURES / "llama"))
    )


def test_the_ranges_of_a_xet_file_go_to_storage(copy_of, tmp_path):
    flags = ("--ckpt", "a/b", "--to", "safetensors", "--out", tmp_path / "copy")
    with serving(folder := copy_of("llama")) as hub, serving(folder) as hub.storage:
        done = call([*COMMAND, "convert", *flags], environment(hub, tmp_path, JAXMODELS_STREAM="1"))
    assert done.returncode == 0, done.stderr
    at_hub, at_storage = ([span for _, _, span in each.requests if span] for each in (hub, hub.storage))
    assert len(at_hub) <= 1 < len(at_storage)


def test_a_failure_of_hf_xet_is_a_plain_error(copy_of, tmp_path):
    program = (
        "import sys, huggingface_hub.file_download as download, jaxmodels.cli\n"
        "def fail(*_, **__): raise RuntimeError('Data processing error: CAS service error : 503')\n"
        "download.xet_get = download.http_get = fail\n"
        "jaxmodels.cli.main(['inspect', '--ckpt', 'a/b'])"
    )
    with serving(copy_of("llama")) as hub:
        done = call([sys.executable, "-c", program], environment(hub, tmp_path))
    assert done.returncode == 2
    assert "503. Run the command again" in done.stderr.splitlines()[-1]


def test_a_rate_limit_that_never_lifts_is_a_plain_error(copy_of, tmp_path):
    with serving(copy_of("llama")) as hub:
        hub.is_busy = lambda method, path: True
        done = call([*COMMAND, "inspect", "--ckpt", "a/b"], environment(hub, tmp_path))
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("Error: The hub answered HTTP 429 for a/b")


def test_inspect_reads_only_headers_from_the_hub(copy_of, tmp_path):
    stale = {"weight_map": {"a": "model-00001-of-00003.safetensors"}}  # As older MLX folders have.
    ((folder := copy_of("llama")) / "model.safetensors.index.json").write_text(json.dumps(stale))
    with serving(folder) as hub:
        report = json.loads(call([*COMMAND, "inspect", "--ckpt", "a/b", "--json"], environment(hub, tmp_path)).stdout)
    assert (report["family"], report["tensors"], report["missing"]) == ("llama", 21, [])
    assert not list(tmp_path.glob("hf/**/model.safetensors"))


def test_a_tower_downloads_only_its_own_shards(copy_of, tmp_path):
    tensors = load_file((folder := copy_of("qwen3_5")) / "model.safetensors")
    files = {name: f"{'tower' if 'visual' in name else 'text'}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: each for name, each in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with serving(folder) as hub:
        flags = ("--ckpt", "qwen3.5-122b-a10b", "--image", WIDE, "--out", tmp_path / "x.npy")
        assert call([*COMMAND, "embed", *flags], environment(hub, tmp_path)).returncode == 0
        assert {Path(path).name for _, path, _ in hub.requests if path.endswith(".safetensors")} == {
            "tower.safetensors"
        }


@pytest.mark.slow
def test_sapiens2s_download_states_its_licence_and_unitok_finds_clips_tokenizer(copy_of, tmp_path):
    shutil.copy(FIXTURES / "unitok/tokenizer.json", folder := copy_of("sapiens2"))
    with serving(folder) as hub:
        command, env = [*COMMAND, "embed", "--out", tmp_path / "x.npy", "--ckpt"], environment(hub, tmp_path)
        assert "bars surveillance" in call([*command, "sapiens2", "--image", WIDE], env).stderr
        assert call([*command, seeded_unitok(), "--text", "a cat"], env).returncode == 0
        assert any("openai/clip-vit-base-patch32" in path for _, path, _ in hub.requests)
