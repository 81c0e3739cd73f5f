"""What launch.sh refuses before it copies anything."""

import shlex
from pathlib import Path

import pytest

from tests.support import write_rows

LAUNCH = Path(__file__).parents[2] / "tpu/launch.sh"


def test_a_dry_run_needs_no_gcloud_and_catches_a_typo_and_a_file_that_no_host_has(cloud):
    (cloud.bin / "gcloud").unlink()
    cloud.program("python3", 'exec real-python "$@"')
    job = ["lora", "--ckpt", "gemma3n", "--data", "train.jsonl", "--out", "run"]
    typo = cloud.shell(LAUNCH, "--dry-run", "NAME", "ZONE", *job, "--stpes", "10")
    typo.assert_refused("--stpes", "--steps")
    cloud.launch(*job, "--steps", 10, options=["--dry-run"]).assert_refused("--data train.jsonl is not on this machine")

    write_rows(Path("train.jsonl"), [{"text": "Hello"}])
    done = cloud.launch(*job, "--steps", 10, options=["--dry-run"])
    commands = [shlex.split(line) for line in done.out.splitlines()]
    assert (done.status, [each[4] for each in commands]) == (0, ["describe", "ssh", "ssh", "scp", "ssh", "ssh"])
    assert "jaxmodels finetune" in commands[-1][-2]
    cloud.launch(*job, "--steps", 10).assert_refused("gcloud is not on PATH")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("lora --stpes 10", "--stpes"),
        ("lora --steps 0", "--steps"),
        ("lora --warmup-steps 100", "fewer than the 100 steps"),
        ("lora --dtype float8", "float8"),
        ("lora --ckpt smollm2 --train audio", "audio"),
        ("lora --lora-targets bogus", "matches 'bogus'"),
        ("full --quant int8", "Int8 weights cannot be trained"),
        ("lora --coordinator host:1", "Leave out --coordinator"),
        ("pod --batch-size 12", "multiple of 8"),
        ("lora --mesh fsdp=16", "there are 8"),
        ("lora --mesh fsdp=4", "leaves out some of the 8 chips"),
        ("pod --pmap", "--pmap cannot go with"),
        ("lora --ckpt gema4", "'gema4' does not exist"),
        ("lora --ckpt runs/first", "runs/first"),
        ("lora --data train.jsonl", "--data train.jsonl is not on this machine"),
        ("lora --validation-data /no/held-out.jsonl", "workers 0, 1"),
        ("lora --data gs://bucket/trian.jsonl", "trian.jsonl does not exist"),
        ("lora --out gs://bukcet/run", "bukcet/run does not exist"),
        ("lora --out run", "all 2 must write to one folder"),
        ("lora --out ~/run", "all 2 must write to one folder"),
    ],
)
def test_bad_flags_and_paths_stop_the_launch(cloud, usual, arguments, phrase):
    cloud.resize("v4-16", 2)
    cloud.program("stat", "echo ext2/ext3")
    recipe, *flags = arguments.split()
    cloud.launch(recipe, *usual, *flags).assert_refused(phrase)
    assert not cloud.got_files


def test_a_file_on_only_some_hosts_is_refused_and_one_on_all_is_used_there(cloud, usual):
    cloud.resize("v4-16", 2)
    cloud.program("stat", "echo nfs")
    job = ["lora", *usual, "--data", "~/my rows.jsonl", "--out", "~/shared/run"]
    (cloud.homes[0] / "my rows.jsonl").touch()
    cloud.launch(*job).assert_refused("tried on worker 1.")
    (cloud.homes[1] / "my rows.jsonl").touch()
    assert cloud.launch(*job).status == 0
    assert (cloud.flags(1)["data"], cloud.flags(1)["out"]) == (
        ("gs://bucket/train.jsonl", "~/my rows.jsonl"),
        "~/shared/run",
    )


def test_local_data_that_cannot_travel_is_refused(cloud, usual):
    def launch(*rows):
        return cloud.launch("lora", *usual, "--data", write_rows(Path("train.jsonl"), rows))

    Path("cat.png").touch()
    launch({"text": "a"}, {"prompt": "?", "image": "dog.png"}).assert_refused("line 2", "dog.png does not exist")
    launch({"prompt": "?", "image": str(Path("cat.png").absolute())}).assert_refused("relative to the data file")
    with Path("cat.png").open("wb") as sparse:
        sparse.truncate(2 << 30)
    launch({"prompt": "?", "image": "cat.png"}).assert_refused("too large", "gcloud storage cp")
    assert not cloud.got_files


def test_what_cannot_be_checked_from_here_is_said(cloud, usual):
    cloud.resize("v3-8", 1)
    job = ["lora", *usual, "--ckpt", "gs://private/model"]
    cloud.launch(*job).assert_refused("v3-8", "Give --batch-size")
    done = cloud.launch(*job, "--batch-size", 8)
    assert done.status == 0
    for notice in ("check the flags against it", "gs://private/model cannot be checked", "will check the mesh"):
        assert notice in done.err


@pytest.mark.parametrize(
    ("change", "status", "phrase"),
    [
        ({"name": "another"}, 2, "no TPU my-tpu in my-zone"),
        ({"state": "PREEMPTED"}, 4, "create it again"),
        ({"state": "CREATING"}, 4, "when it is READY"),
        ({"multisliceNode": True}, 2, "several slices"),
    ],
)
def test_a_tpu_that_cannot_take_the_job_is_named(cloud, usual, change, status, phrase):
    cloud.change(**change)
    done = cloud.launch("lora", *usual)
    assert (done.status, phrase in done.err, cloud.got_files) == (status, True, False)


def test_a_glob_does_not_send_held_out_rows_to_be_trained_on(cloud, usual):
    for split in ("train", "test"):
        Path(f"qa_{split}.jsonl").write_text('{"text": "a b"}')
    cloud.launch("lora", *usual, "--data", "qa_*.jsonl", options=["--dry-run"]).assert_refused("several splits")
