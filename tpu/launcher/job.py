"""The job on a TPU's hosts: its state, its log, and stopping it. tpu/host.sh is the other half."""

import enum
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from jaxmodels.errors import first_few
from tpu.launcher.gcloud import Reply, Tpu, UnreachableError

_HOST_SCRIPT = "jaxmodels/tpu/host.sh"
_LONGEST_PAUSE_SECONDS = 60


class State(enum.StrEnum):
    """A job is in the first of these that any of its hosts is in: an interrupted host makes the others fail."""

    UNREACHABLE = enum.auto()
    INTERRUPTED = enum.auto()
    FAILED = enum.auto()
    STARTING = enum.auto()
    TRAINING = enum.auto()
    STOPPED = enum.auto()
    NONE = enum.auto()
    FINISHED = enum.auto()

    @property
    def is_running(self) -> bool:
        return self in (State.STARTING, State.TRAINING)

    @property
    def exit_status(self) -> int:
        """75 is the customary "try again later": launching again would help."""
        if self.is_running:
            return 3
        return {State.FINISHED: 0, State.UNREACHABLE: 4, State.INTERRUPTED: 75, State.NONE: 75}.get(self, 1)


@dataclass(frozen=True)
class Host:
    state: State
    last_line: str

    @classmethod
    def parse(cls, reply: Reply) -> Self:
        if reply.status != 0:
            return cls(State.UNREACHABLE, reply.text)
        state, _, line = reply.text.partition("\t")
        return cls(State(state), line)


@dataclass(frozen=True)
class Status:
    state: State
    text: str
    hosts: dict[int, Host]

    @classmethod
    def of(cls, replies: dict[int, Reply]) -> Self:
        hosts = {worker: Host.parse(reply) for worker, reply in replies.items()}
        groups = {state: [worker for worker in hosts if hosts[worker].state is state] for state in State}
        groups = {state: workers for state, workers in groups.items() if workers}
        lines = [f"{name_workers(each)}: {state}  {hosts[each[0]].last_line}".strip() for state, each in groups.items()]
        return cls(next(iter(groups), State.NONE), "\n".join(lines), hosts)

    @property
    def any_running(self) -> bool:
        return any(host.state.is_running for host in self.hosts.values())


def name_workers(workers: list[int]) -> str:
    return f"worker{'s' * (len(workers) > 1)} {first_few(map(str, workers))}"


def host_command(*arguments: object) -> str:
    return f"if [ -x {_HOST_SCRIPT} ]; then {_HOST_SCRIPT} {shlex.join(map(str, arguments))}; else echo none; fi"


def status(tpu: Tpu) -> Status:
    try:
        node = tpu.describe()
        if node.state != "READY":
            state = State.INTERRUPTED if node.is_gone else State.UNREACHABLE
            return Status(state, f"{tpu.name} is {node.state} in {tpu.zone}.", {})
        return Status.of(tpu.ssh(host_command("status")))
    except UnreachableError as error:
        return Status(State.UNREACHABLE, str(error), {})


def watch(tpu: Tpu) -> Iterator[Status]:
    """Each look connects to every host, so they come ever less often."""
    pause = 0.25
    while True:
        yield status(tpu)
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)


def log(tpu: Tpu, lines: int, worker: int) -> Reply:
    return tpu.ssh(host_command("log", lines), worker)[worker]


def log_of_culprit(tpu: Tpu, found: Status) -> str:
    """The end of the log on the first host that accounts for the job's state."""
    worker = next((worker for worker, host in found.hosts.items() if host.state is found.state), None)
    if worker is None or found.state in (State.UNREACHABLE, State.NONE):
        return ""
    return f"The log of worker {worker} ends:\n{log(tpu, 30, worker).text}"


def stop(tpu: Tpu, signal: str, seconds: int, launch_id: str = "") -> Status:
    command = host_command("stop", signal, seconds, launch_id)
    return Status.of(tpu.ssh(f"({command}) >/dev/null; {host_command('status')}"))
