"""What reaches the hosts, and how a start is confirmed."""

import shutil
from pathlib import Path

import pytest

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.data.rows.forms import conversation
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.inputs.prompt import user_turn
from tests.support import folder_of, write_rows
from tpu.launcher import bundle

pytestmark = pytest.mark.slow  # Each launch starts several processes.

TOKEN = "hf_notARealToken"


def files_holding(text, folder):
    """An archive counts, since it is compressed."""
    files = (file for file in folder.rglob("*") if file.is_file() and not file.is_symlink())
    return {file.name for file in files if file.suffix == ".gz" or text.encode() in file.read_bytes()}


def test_any_recipe_is_distributed_over_several_hosts_and_keeps_its_quoting(cloud, usual):
    cloud.resize("v5litepod-16", 4)
    out = "gs://bucket/it's a  $run; `x` é"
    done = cloud.launch("lora", *usual, "--out", out)
    assert (done.status, "The job is training" in done.out) == (0, True)
    for flags in map(cloud.flags, range(4)):
        assert (flags["out"], flags["distributed"], flags["batch_size"], flags["lora_rank"]) == (out, True, 16, 16)


def test_one_host_on_two_networks_is_not_distributed_and_gets_the_python_named(cloud, usual, monkeypatch):
    cloud.change(acceleratorType="v6e-8", networkEndpoints=[{}, {}], networkConfigs=[{}, {}])
    cloud.python("my python", "3.13", "pip,ensurepip")
    monkeypatch.setenv("PYTHON", "my python")
    assert cloud.launch("lora", *usual).status == 0
    assert (cloud.flags()["distributed"], cloud.flags()["batch_size"]) == (False, 8)
    assert (cloud.homes[0] / "installs").read_text().startswith("3.13 -m venv")


@pytest.mark.parametrize("route", ["--internal-ip", "--tunnel-through-iap"])
def test_hosts_with_no_external_address(cloud, usual, route):
    done = cloud.launch("lora", *usual, options=[route])
    assert f"stop {route} my-tpu my-zone" in done.out
    assert cloud.job("status", route).status == 3
    assert all(route in call for call in cloud.calls if {"ssh", "scp"} & {*call})


@pytest.mark.parametrize("source", ["environment", "hf auth login"])
def test_the_token_reaches_every_job_and_no_command_line_log_or_file(cloud, usual, monkeypatch, source):
    cloud.resize("v4-16", 2)
    if source == "environment":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    else:
        Path("token").write_text(f"{TOKEN}\n")
    dry, done = cloud.launch("lora", *usual, options=["--dry-run"]), cloud.launch("lora", *usual)
    assert (dry.status, done.status) == (0, 0)
    assert [(home / "token-seen").read_text() for home in cloud.homes] == [TOKEN] * 2
    assert TOKEN not in dry.out + dry.err + done.out + done.err
    assert files_holding(TOKEN, cloud.folder) == {"token-seen"}  # Not in gcloud's calls.jsonl either.


def test_only_its_owner_can_read_the_bundle(tmp_path):
    bundle.write(tmp_path / "bundle.tar.gz", [], TOKEN)
    assert (tmp_path / "bundle.tar.gz").stat().st_mode & 0o777 == 0o600


def test_a_failed_setup_on_one_host_starts_nothing_and_leaves_no_token(cloud, usual, monkeypatch):
    cloud.resize("v4-16", 2)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    (cloud.homes[1] / "full-disk").touch()
    cloud.launch("lora", *usual).assert_refused("Setting up failed on worker 1", "No space left on device")
    assert (cloud.starts(), files_holding(TOKEN, cloud.folder)) == ([0, 0], set())


def test_the_hosts_get_the_code_as_it_is_on_disk_and_keep_their_runs(cloud, usual, checkout):
    (checkout / "jaxmodels").mkdir()
    (checkout / "jaxmodels/old.py").write_text("uncommitted")
    (checkout / ".env").write_text("private")
    cloud.behave("mkdir -p checkpoints/run; echo step >>checkpoints/run/metrics")
    assert cloud.launch("lora", *usual).status == 0
    (checkout / "jaxmodels/old.py").rename(checkout / "jaxmodels/new.py")
    assert cloud.launch("lora", *usual).status == 0
    there = cloud.homes[0] / "jaxmodels"
    assert {file.name: file.read_text() for file in there.glob("jaxmodels/*")} == {"new.py": "uncommitted"}
    assert (there / "checkpoints/run/metrics").read_text() == "step\nstep\n"
    assert not (there / ".env").exists()


def test_local_files_are_copied_with_the_media_and_sidecars_that_they_need(cloud, usual):
    cloud.resize("v4-16", 2)
    for name in ("data/a cat.png", "pictures/dog.png", "data/unused.png", "held-out/x.png", "held-out/y.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    rows = [{"prompt": "?", "image": "a cat.png"}, {"messages": [user_turn("?", image=["../pictures/dog.png"])]}]
    write_rows(Path("data/train.jsonl"), rows)
    model = shutil.copytree(folder_of("llama"), Path("model")) / "model.safetensors"
    job = ["lora", *usual, "--data", "data/train.jsonl", "--validation-data=held-out", "--ckpt", model]
    job += ["--validation-data", write_rows(Path("more.jsonl"), [{"text": "More"}])]
    cloud.behave("exit 0")
    assert cloud.launch(*job).status == 0
    Path("held-out/y.png").unlink()
    assert cloud.launch(*job).status == 0

    held_out, more = (cloud.homes[1] / "jaxmodels" / name for name in cloud.flags(1)["validation_data"])
    assert more.read_text() == Path("more.jsonl").read_text()
    there = {"validation_data": held_out, "ckpt": cloud.homes[1] / "jaxmodels" / cloud.flags(1)["ckpt"]}
    there["data"] = cloud.homes[1] / "jaxmodels" / cloud.flags(1)["data"][-1]
    images = [conversation(row)[0]["content"][0]["image"].read_text() for row in open_rows(there["data"])]
    assert images == ["data/a cat.png", "pictures/dog.png"]
    assert not there["data"].with_name("unused.png").exists()
    assert [file.name for file in there["validation_data"].iterdir()] == ["x.png"]
    assert open_checkpoint(there["ckpt"]).fingerprints == open_checkpoint(model).fingerprints


def test_a_palette_and_the_labels_of_pictures_are_copied(cloud, usual):
    for name in ("a.png", "mask.png", "alpha.png"):
        Path(name).touch()
    Path("colours.txt").write_text("hair:255,0,0")
    data = write_rows(Path("rows.jsonl"), [{"image": "a.png", "mask": "mask.png", "alpha": "alpha.png"}])
    job = ("lora", *usual, "--ckpt", "sapiens2-nano", "--data", data)
    cloud.launch(*job, "--lpips", "absent.pth").assert_refused("--lpips absent.pth cannot be copied")
    cloud.behave("exit 0")
    assert cloud.launch(*job, "--palette=./colours.txt").status == 0
    there = cloud.homes[0] / "jaxmodels" / cloud.flags()["palette"]
    assert {file.name for file in there.parent.iterdir()} >= {"colours.txt", "a.png", "mask.png", "alpha.png"}


def test_a_step_of_a_run_is_copied_with_what_describes_its_model(cloud, usual):
    data = write_rows(Path("rows.jsonl"), [{"text": "One row"}])
    jaxmodels.finetune("gemma4-nano", data=data, out="first", steps=1, batch_size=1, mesh="data=1")
    cloud.behave("exit 0")
    assert cloud.launch("lora", *usual, "--ckpt", "first/checkpoints/1").status == 0
    assert not open_checkpoint(cloud.homes[0] / "jaxmodels" / cloud.flags()["ckpt"]).missing


def test_a_job_that_dies_on_one_host_fails_the_launch_with_its_log_and_frees_the_others(cloud, usual):
    cloud.resize("v4-16", 2)
    cloud.behave('if ((worker == 1)); then sleep 0.5; echo "RESOURCE_EXHAUSTED: hbm" >&2; echo; exit 1; fi; idle')
    done = cloud.launch("lora", *usual)
    assert (done.status, done.out) == (1, "")
    assert "worker 1 ends:\nRESOURCE_EXHAUSTED: hbm\nThe job exited with status 1." in done.err
    assert cloud.job("status").out == "worker 1: failed  RESOURCE_EXHAUSTED: hbm\nworker 0: stopped\n"


def test_an_earlier_jobs_steps_do_not_confirm_a_start(cloud, usual):
    assert (cloud.launch("lora", *usual).status, cloud.job("stop").status) == (0, 0)
    cloud.behave("echo Compiling; idle")
    done = cloud.launch("lora", *usual, options=["--timeout", 0.5])
    assert (done.status, done.out) == (3, "")
    assert "ends:\nCompiling\nNo step was seen in 0.5 s" in done.err


def test_a_second_launch_leaves_the_running_job_alone(cloud, usual):
    assert cloud.launch("lora", *usual).status == 0
    (cloud.folder / "calls.jsonl").unlink()
    cloud.launch("lora", *usual).assert_refused("running already", "tpu/job.sh stop my-tpu my-zone")
    assert (cloud.got_files, cloud.starts(), cloud.job("status").status) == (False, [1], 3)


def test_a_launch_that_loses_a_race_does_not_stop_the_winner(cloud, usual, monkeypatch):
    assert cloud.launch("lora", *usual).status == 0
    monkeypatch.setattr("tpu.launcher.launch._check_hosts", lambda *_: None)
    cloud.launch("lora", *usual).assert_refused("already running on this host")
    monkeypatch.setattr("tpu.launcher.launch._install", lambda *_: None)
    assert "could not be started" in cloud.launch("lora", *usual).err
    assert (cloud.starts(), cloud.job("status").status) == ([1], 3)


def test_commands_that_gcloud_repeats_start_one_job_with_its_token(cloud, usual, monkeypatch):
    cloud.resize("v4-16", 2)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    (cloud.homes[1] / "drop").write_text("host.sh")
    assert (cloud.launch("lora", *usual).status, cloud.starts()) == (0, [1, 1])
    assert (cloud.homes[1] / "token-seen").read_text() == TOKEN
    assert (cloud.homes[1] / "installs").read_text().count("install -e") == 2


def test_a_host_that_is_down_stops_the_launch(cloud, usual):
    cloud.resize("v4-16", 2)
    (cloud.homes[1] / "down").touch()
    done = cloud.launch("lora", *usual)
    assert (done.status, cloud.got_files) == (4, False)
    assert "worker 1: unreachable  ssh: connect to host" in done.err


def test_a_host_that_goes_down_before_the_start_does_not_leave_the_others_waiting(cloud, usual):
    cloud.resize("v4-16", 2)
    # Its last act in setting up.
    cloud.program("chmod", f'{(cloud.bin / "chmod").readlink()} "$@"; [[ ~ != */1 ]] || touch ~/down')
    done = cloud.launch("lora", *usual)
    assert (done.status, "could not be started on worker 1" in done.err) == (4, True)
    assert "worker 0: stopped" in cloud.job("status").out


def test_every_data_source_reaches_the_hosts_once(cloud):
    for name in ("a.csv", "b.csv", "a.png"):
        Path(name).write_text("ask,answer,photo\n?,!,a.png\n")
    cloud.behave("exit 0")
    sources = ["--data=*.csv", "--data", "owner/set", "--columns", "prompt=ask,image=photo"]
    assert cloud.launch("lora", "--ckpt", "gemma4", "--out", "run", "--epochs", "1", *sources).status == 0
    *copies, hub = cloud.flags()["data"]
    copies = [cloud.homes[0] / "jaxmodels" / name for name in copies]
    assert ([file.name for file in copies], hub) == (["a.csv", "b.csv"], "owner/set")
    assert copies[0].with_name("a.png").is_file()
