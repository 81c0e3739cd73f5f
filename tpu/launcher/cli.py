"""The arguments of launch.sh and job.sh."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from jaxmodels.errors import InputError
from tpu.launcher import job as jobs
from tpu.launcher.gcloud import IAP, INTERNAL_IP, Tpu, UnreachableError
from tpu.launcher.job import State


def _with_tpu(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the arguments that say which TPU to reach and how. The command gets them as one `Tpu`."""

    @click.option(INTERNAL_IP, is_flag=True, help="Reach the hosts from inside their network.")
    @click.option(IAP, is_flag=True, help="Reach the hosts through Identity-Aware Proxy.")
    @click.argument("name")
    @click.argument("zone")
    @functools.wraps(command)
    def run(name: str, zone: str, internal_ip: bool, tunnel_through_iap: bool, **options: Any) -> None:
        if internal_ip and tunnel_through_iap:
            raise InputError(f"Give {INTERNAL_IP} or {IAP}, not both.")
        command(Tpu(name, zone, INTERNAL_IP if internal_ip else IAP if tunnel_through_iap else None), **options)

    return run


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--dry-run", is_flag=True, help="Check what can be checked here, and print gcloud's commands.")
@click.option("--timeout", type=click.FloatRange(min=0), default=3600, help="Seconds to wait for the first step.")
@_with_tpu
@click.argument("recipe")
@click.argument("flags", nargs=-1)
def launch(tpu: Tpu, dry_run: bool, timeout: float, recipe: str, flags: tuple[str, ...]) -> None:
    """Start or resume a recipe on every host of a TPU.

    RECIPE is the name of one in tpu/recipes, or the path of a settings file. FLAGS are those of `jaxmodels finetune`.
    """
    from tpu.launcher import launch as steps  # Slow to import, which job.sh need not pay.

    sys.exit(steps.launch(dataclasses.replace(tpu, dry_run=dry_run), recipe, list(flags), timeout))


@click.group()
def job() -> None:
    """Follow or stop the job that launch.sh started."""


@job.command()
@_with_tpu
def status(tpu: Tpu) -> None:
    """Show each host's state and the newest line of its log."""
    now = jobs.status(tpu)
    click.echo(now.text)
    sys.exit(now.state.exit_status)


@job.command()
@_with_tpu
def wait(tpu: Tpu) -> None:
    """Show the status until the job ends."""
    shown = ""
    for now in jobs.watch(tpu):
        if now.text != shown:
            click.echo(shown := now.text)
        # Hosts that outlive an interrupted one soon fail, and until then would be in the way of a new launch.
        if not now.any_running and now.state is not State.UNREACHABLE:
            break
    if now.state is State.FAILED:
        click.echo(jobs.log_of_culprit(tpu, now))
    sys.exit(now.state.exit_status)


@job.command()
@_with_tpu
@click.option("--lines", type=click.IntRange(min=1), default=40, show_default=True)
@click.option("--worker", type=click.IntRange(min=0), default=0, show_default=True)
def logs(tpu: Tpu, lines: int, worker: int) -> None:
    """Show the end of one host's log of the last launch."""
    reply = jobs.log(tpu, lines, worker)
    if reply.status != 0:
        raise UnreachableError(f"Cannot read the log of worker {worker}: {reply.text}")
    click.echo("No job has been launched on this host." if reply.text == "none" else reply.text)


@job.command()
@_with_tpu
@click.option("--force", is_flag=True, help="Kill it, and lose the steps since the last checkpoint.")
@click.option("--timeout", type=click.IntRange(min=0), default=600, show_default=True, help="Seconds to wait.")
def stop(tpu: Tpu, force: bool, timeout: int) -> None:
    """Have the job save a checkpoint and end. The TPU itself stays, and still costs money."""
    now = jobs.stop(tpu, "KILL" if force else "TERM", timeout)
    click.echo(now.text)
    if now.any_running:
        click.echo(f"It has not ended in {timeout} s, and may still be saving. Wait, or add --force.", err=True)
        sys.exit(State.TRAINING.exit_status)
    sys.exit(now.state.exit_status if now.state in (State.UNREACHABLE, State.FAILED) else 0)


def main(script: str, arguments: Sequence[str]) -> None:
    try:
        {"launch": launch, "job": job}[script](arguments, prog_name=f"tpu/{script}.sh")
    except InputError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(State.UNREACHABLE.exit_status if isinstance(error, UnreachableError) else 2)
