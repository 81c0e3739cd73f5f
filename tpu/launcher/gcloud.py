"""Every call of gcloud."""

import json
import re
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from jaxmodels.errors import InputError

INTERNAL_IP = "--internal-ip"
IAP = "--tunnel-through-iap"

_TPU_VM = ("compute", "tpus", "tpu-vm")
# A worker's output also holds ssh's own messages and any earlier attempts, and gcloud gives one status for all workers.
_FRAMED = "echo @@begin; ({command}) 2>&1 </dev/null; printf '\\n@@exit %s\\n' $?"
_FRAME = re.compile(r".*^@@begin\n(.*)\n@@exit (\d+)$", re.DOTALL | re.MULTILINE)


class UnreachableError(InputError):
    """gcloud or the network failed, which says nothing about the job."""


@dataclass(frozen=True)
class Node:
    state: str
    accelerator: str = ""
    hosts: int = 0
    multislice: bool = False

    @property
    def is_gone(self) -> bool:
        """Whether it will stay down until someone starts it or makes it again."""
        return self.state in ("ABSENT", "PREEMPTED", "TERMINATED", "STOPPED")


@dataclass(frozen=True)
class Reply:
    status: int | None
    """None if the host could not be reached."""
    text: str


@dataclass(frozen=True)
class Tpu:
    name: str
    zone: str
    route: str | None = None
    """gcloud's flag for reaching hosts that have no external address."""
    dry_run: bool = False
    """Prints each command, and acts as if it had succeeded with no output."""

    @property
    def as_arguments(self) -> str:
        return " ".join(filter(None, (self.route, self.name, self.zone)))

    def describe(self) -> Node:
        done = self._call(*_TPU_VM, "describe", self.name.rpartition("@")[2], "--zone", self.zone, "--format", "json")
        if done.returncode and "NOT_FOUND" in done.stderr:
            return Node("ABSENT")
        if done.returncode:
            raise UnreachableError(f"gcloud cannot describe {self.name} in {self.zone}:\n{done.stderr.strip()}")
        node = json.loads(done.stdout or "{}")
        # A host has one endpoint on each of its networks.
        hosts = len(node.get("networkEndpoints", ())) // max(len(node.get("networkConfigs", ())), 1)
        return Node(node.get("state", ""), node.get("acceleratorType", ""), hosts, node.get("multisliceNode", False))

    def ssh(self, command: str, worker: int | None = None) -> dict[int, Reply]:
        """Runs in the home folder of one worker or all. They would share one stdin, so none gets any."""
        with tempfile.TemporaryDirectory() as folder:
            options = ("--worker", "all" if worker is None else str(worker), "--output-directory", folder)
            framed = _FRAMED.format(command=command)
            done = self._connect("ssh", self.name, *options, "--command", framed)
            outputs = {int(file.stem): file.read_text(errors="replace") for file in Path(folder).glob("*.log")}
        if done.returncode and not outputs:
            raise UnreachableError(f"gcloud cannot reach {self.name}:\n{done.stderr.strip()}")
        return {worker: _reply(output) for worker, output in sorted(outputs.items())}

    def send(self, file: Path) -> None:
        """Copies into every host's home folder."""
        done = self._connect("scp", str(file), f"{self.name}:", "--worker", "all")
        if done.returncode:
            raise UnreachableError(f"gcloud cannot copy to {self.name}:\n{done.stderr.strip()[-2000:]}")

    def listing_error(self, url: str) -> str:
        """Returns what gcloud says if it cannot list this gs:// URL."""
        done = self._call("storage", "ls", url)
        return done.stderr.strip() if done.returncode else ""

    def _connect(self, action: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        track = ["alpha"] if self.route == IAP else []  # Only that track of gcloud has tunnels to TPUs.
        return self._call(*track, *_TPU_VM, action, "--zone", self.zone, *filter(None, [self.route]), *arguments)

    def _call(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = ["gcloud", *arguments, "--quiet"]  # Its output is captured, so nobody would see a question.
        if self.dry_run:
            print(shlex.join(command))
            return subprocess.CompletedProcess(command, 0, "", "")
        try:
            return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        except FileNotFoundError as error:
            raise InputError("gcloud is not on PATH. Install the Google Cloud CLI, and run `gcloud init`.") from error


def _reply(output: str) -> Reply:
    if framed := _FRAME.match(output):
        return Reply(int(framed[2]), framed[1].strip("\n"))
    return Reply(None, output.strip().rpartition("\n")[2])
