"""The steps of a launch. Nothing is copied until every check has passed."""

import contextlib
import os
import secrets
import tempfile
import time
from functools import partial
from pathlib import Path

import click
from huggingface_hub import get_token

from jaxmodels.errors import InputError
from jaxmodels.training.planning.topology import Topology
from tpu.launcher import bundle, flags, job, paths, recipes
from tpu.launcher.gcloud import Node, Reply, Tpu, UnreachableError
from tpu.launcher.job import State, Status

_say = partial(click.echo, err=True)
_SLICE_OF_A_DRY_RUN = "v5e-8"


def launch(tpu: Tpu, recipe: str, given: list[str], patience: float) -> int:
    """Returns the exit status. `patience` is the seconds to wait for the first step."""
    arguments, usual_slice = recipes.read_recipe(recipe, given)
    parsed = flags.parse(arguments)
    found = paths.find_inputs(parsed, can_ask_hosts=not tpu.dry_run)
    node = _ready_node(tpu, usual_slice)
    added = flags.for_slice(parsed, node)
    paths.add_output(found, parsed["out"], node.hosts)
    for notice in found.notices:
        _say(notice)
    _check_buckets(tpu, found.urls)
    _check_hosts(tpu, found.host_checks)

    launch_id = secrets.token_hex(6)
    archive = f"jaxmodels-{launch_id}.tar.gz"
    command = ["jaxmodels", "finetune", *added, *found.renamed(arguments)]
    try:
        _install(tpu, archive, found.copies)
    except BaseException:
        with contextlib.suppress(UnreachableError):  # The error on its way says more.
            tpu.ssh(f"rm -f {archive} .jaxmodels-job/token")
        raise
    started = tpu.ssh(f"rm -f {archive}; {job.host_command('start', launch_id, *command)}")
    if problem := _problem(started, "The job could not be started"):
        job.stop(tpu, "KILL", 30, launch_id)  # The others would wait for the missing host.
        raise UnreachableError(f"{problem}\nIt was stopped on the other hosts. Launch again.")
    return 0 if tpu.dry_run else _confirm(tpu, launch_id, patience)


def _ready_node(tpu: Tpu, usual_slice: str | None) -> Node:
    node = tpu.describe()
    if tpu.dry_run:
        assumed = usual_slice or _SLICE_OF_A_DRY_RUN
        which = f"the recipe's usual {assumed}" if usual_slice else f"a {assumed}, as the recipe has no `topology`"
        _say(f"A dry run asks gcloud nothing, and takes {tpu.name} for {which}.")
        return Node("READY", assumed, Topology.parse(assumed).hosts)
    if node.state == "ABSENT":
        raise InputError(f"There is no TPU {tpu.name} in {tpu.zone}. Check them and gcloud's project, or create it.")
    if node.state != "READY":
        cure = "Start it, or delete it and create it again" if node.is_gone else "Launch again when it is READY"
        raise UnreachableError(f"{tpu.name} is {node.state}. {cure}.")
    if node.multislice:
        raise InputError(f"{tpu.name} is one of several slices, which must start together. See tpu/README.md for how.")
    return node


def _check_buckets(tpu: Tpu, urls: list[tuple[str, str]]) -> None:
    for option, url in urls:
        error = tpu.listing_error(url)
        is_empty = "matched no objects" in error
        if "not found: 404" in error or (is_empty and option != "--out"):
            raise InputError(f"{option} {url} does not exist. Check the URL. gcloud says: {error}")
        if error and not is_empty:  # The hosts have an account of their own, which may be allowed more.
            _say(f"{option} {url} cannot be checked from here, so the hosts will check it. gcloud says: {error}")


def _check_hosts(tpu: Tpu, checks: list[paths.HostCheck]) -> None:
    now = Status.of(tpu.ssh(job.host_command("status")))
    if now.state is State.UNREACHABLE:
        raise UnreachableError(
            f"{now.text}\nCheck that `gcloud compute tpus tpu-vm ssh` works, and launch again. "
            "A TPU with no external address needs --internal-ip or --tunnel-through-iap before its name."
        )
    if now.any_running:
        raise InputError(f"A job is running already. End it with `tpu/job.sh stop {tpu.as_arguments}`.\n{now.text}")
    for check in checks:
        replies = tpu.ssh(check.command)
        if any(reply.status is None for reply in replies.values()):
            raise UnreachableError(_problem(replies, "The paths could not be checked"))
        if workers := [worker for worker, reply in replies.items() if reply.status]:
            raise InputError(f"{check.problem}\nThe path was also tried on {job.name_workers(workers)}.")


def _install(tpu: Tpu, name: str, copies: list[Path]) -> None:
    token = get_token()
    _say(
        "Your hub token goes to the hosts." if token else "There is no hub token. A gated model needs `hf auth login`."
    )
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, name)
        bundle.write(archive, copies, token)
        _say(f"Copying {archive.stat().st_size / 1e6:.1f} MB to each host.")
        tpu.send(archive)
    _say("Setting up. The first time takes a few minutes.")
    replies = tpu.ssh(bundle.install_command(name, os.environ.get("PYTHON")))
    if problem := _problem(replies, "Setting up failed"):
        raise (InputError if any(reply.status for reply in replies.values()) else UnreachableError)(problem)


def _problem(replies: dict[int, Reply], what: str) -> str:
    if not (workers := [worker for worker, reply in replies.items() if reply.status != 0]):
        return ""
    return "\n".join([f"{what} on {job.name_workers(workers)}:", *replies[workers[0]].text.splitlines()[-30:]])


def _confirm(tpu: Tpu, launch_id: str, patience: float) -> int:
    target = tpu.as_arguments
    deadline = time.monotonic() + patience
    shown = ""
    _say("Waiting for the first step. Ctrl-C ends the wait, and leaves the job running.")
    for now in job.watch(tpu):
        if now.text != shown:
            _say(shown := now.text)
        if now.state not in (State.STARTING, State.UNREACHABLE) or time.monotonic() > deadline:
            break
    if now.state in (State.TRAINING, State.FINISHED):
        click.echo(f"The job is {now.state}. Follow it with: tpu/job.sh status|wait|logs|stop {target}")
        return 0
    _say(job.log_of_culprit(tpu, now))
    if now.state in (State.STARTING, State.UNREACHABLE):
        _say(f"No step was seen in {patience:g} s. The job was left running: see `tpu/job.sh status {target}`.")
    else:
        if now.any_running:
            job.stop(tpu, "KILL", 30, launch_id)  # They would wait for the missing host, and cannot save without it.
        _say("The job did not start.")
    return now.state.exit_status
