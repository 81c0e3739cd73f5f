"""A TPU made of local folders. PATH holds only what is listed here, so no test can reach a real gcloud, pip or uv."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jaxmodels.cli.training.finetune import finetune
from tests.conftest import Outcome
from tpu.launcher.cli import main

ROOT = Path(__file__).parents[2]
STAND_INS = Path(__file__).parent / "stand_ins"
_TOOLS = (
    "bash basename cat chmod cmp cp cut date dirname echo flock grep gzip mkdir mktemp mv rm setsid sleep stat tail "
    "tar touch tr true wc xargs"
)


class Cloud:
    """One TPU, called my-tpu in my-zone, whose hosts have a stock VM's Python."""

    def __init__(self, folder, capfd):
        self.folder, self.bin, self._capfd = folder, folder / "bin", capfd
        self.bin.mkdir(parents=True)
        for tool in _TOOLS.split():
            if not (found := shutil.which(tool)):
                pytest.skip(f"the hosts' side needs Linux's {tool}")
            (self.bin / tool).symlink_to(found)
        self.program("real-python", f'exec {sys.executable} "$@"')
        self.program("gcloud", f'exec {sys.executable} -I -S {STAND_INS / "gcloud.py"} "$@"')
        self.python("python3", "3.10", "pip")
        (folder / "buckets/bucket").mkdir(parents=True)
        (folder / "buckets/bucket/train.jsonl").touch()
        self.resize("v5litepod-1", 1)

    def program(self, name, body):
        (self.bin / name).unlink(missing_ok=True)
        (self.bin / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (self.bin / name).chmod(0o755)

    def python(self, name, version, modules):
        self.program(name, f'exec {STAND_INS / "python.sh"} {version} {modules} "$@"')

    def resize(self, accelerator, hosts):
        self.homes = [self.folder / "hosts" / str(worker) for worker in range(hosts)]
        for home in self.homes:
            home.mkdir(parents=True, exist_ok=True)
        endpoints = [{"ipAddress": f"192.0.2.{worker}", "port": 8470} for worker in range(hosts)]
        name = "projects/p/locations/my-zone/nodes/my-tpu"
        self.change(name=name, state="READY", acceleratorType=accelerator, networkEndpoints=endpoints)

    def change(self, **fields):
        file = self.folder / "node.json"
        file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))

    def behave(self, script):
        """What the job does on each host, in bash: see stand_ins/job.sh."""
        (self.folder / "behaviour").write_text(f"worker=$(basename ~)\n{script}")

    def launch(self, *arguments, options=()):
        return self._main("launch", *options, "my-tpu", "my-zone", *arguments)

    def job(self, command, *options):
        return self._main("job", command, "my-tpu", "my-zone", *options)

    def _main(self, script, *arguments):
        """In this process, which saves importing JAX each time."""
        self._capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(script, [str(argument) for argument in arguments])
        return Outcome(stopped.value.code, *self._capfd.readouterr())

    def shell(self, *command, **environment):
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)
        return Outcome(done.returncode, done.stdout, done.stderr)

    @property
    def calls(self):
        file = self.folder / "calls.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    @property
    def got_files(self):
        return any("scp" in call for call in self.calls)

    def flags(self, worker=0):
        """What the job on this host made of its arguments."""
        command, *arguments = (self.homes[worker] / "arguments").read_text().split("\0")[:-1]
        assert command == "finetune"
        return finetune.make_context(command, arguments).params

    def starts(self):
        return [len(file.read_text().split()) if (file := home / "starts").exists() else 0 for home in self.homes]

    def signal(self, worker, number):
        """Signals the job and the shell that records its end, as a shutdown does."""
        os.killpg(int((self.homes[worker] / ".jaxmodels-job/group").read_text()), number)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """What a launch sends: only the scripts, which is quicker. It is not even a git repository."""
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "tpu", folder / "tpu")
    shutil.copy(ROOT / "pyproject.toml", folder)
    monkeypatch.setattr("tpu.launcher.bundle.CHECKOUT", folder)
    return folder


@pytest.fixture
def cloud(tmp_path, monkeypatch, capfd, checkout):
    cloud = Cloud(tmp_path / "cloud", capfd)
    (laptop := tmp_path / "laptop").mkdir()
    monkeypatch.chdir(laptop)
    for name, value in {"CLOUD": cloud.folder, "PATH": cloud.bin, "HOME": laptop}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("PYTHON", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_TOKEN_PATH", str(laptop / "token"))
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(laptop / "token"))
    monkeypatch.setattr("tpu.launcher.job._LONGEST_PAUSE_SECONDS", 0.5)
    yield cloud
    for worker, home in enumerate(cloud.homes):
        lock = home / ".jaxmodels-job/lock"
        if lock.exists() and subprocess.run([cloud.bin / "flock", "--nonblock", lock, "true"]).returncode:
            with contextlib.suppress(ProcessLookupError):
                cloud.signal(worker, signal.SIGKILL)


@pytest.fixture
def usual():
    """Flags that pass every check. The stand-in job opens neither URL."""
    return ["--ckpt", "gemma4", "--data", "gs://bucket/train.jsonl", "--out", "gs://bucket/run", "--steps", "100"]
