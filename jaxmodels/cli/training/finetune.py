"""`finetune`."""

import dataclasses
import logging
import signal
import sys
from typing import Any

import click

from jaxmodels.cli.common import COUNT, Common, common_flags, native_output_to_stderr
from jaxmodels.cli.data import data_flags
from jaxmodels.cli.training.flags import TrainingCommand, given_keywords, setting_flags
from jaxmodels.training.resuming import config_of_job


@click.command(cls=TrainingCommand)
@common_flags(needs_ckpt=False)
@data_flags("What to train on.", required=False)
@click.option("--out", metavar="FOLDER", help="The run's folder or gs:// URL, itself a valid --ckpt.")
@setting_flags()
@click.option("--distributed", is_flag=True, help="Join the other hosts of this TPU slice or Slurm job.")
@click.option("--coordinator", metavar="HOST:PORT", help="Join other hosts at this address of the first one.")
@click.option("--processes", type=COUNT, help="With --coordinator: how many hosts there are.")
@click.option("--process-id", type=click.IntRange(min=0), help="With --coordinator: which of them this is.")
def finetune(
    common: Common,
    distributed: bool,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    **flags: Any,
) -> None:
    """Fine-tune a model. The same command again resumes."""
    config = config_of_job(given_keywords(common, flags))

    from jaxmodels.parallel import hosts
    from jaxmodels.training.trainer import Trainer

    _silence_failed_saves()
    cluster = coordinator, processes, process_id
    with native_output_to_stderr():
        if distributed or cluster != (None, None, None):
            hosts.join(*cluster)
        trainer = Trainer(config)
        run = trainer.train()
    # A loss on the model's own replies stays near 0 whatever is learnt.
    loss = f", with a loss of {run.losses[-1]:.4f}" if run.losses and not trainer.rollouts else ""
    next_step = f"Use it with --ckpt {run.out}" if run.finished else "Run the same command to resume."
    if run.finished and run.best_step not in (None, run.step):
        next_step += f", or its best step, {run.best_step}, with --ckpt {run.out}/checkpoints/best"
    common.report(dataclasses.asdict(run), f"{run.out} is at step {run.step}{loss}. {next_step}")
    if not run.finished:
        sys.exit(128 + signal.SIGTERM)


def _silence_failed_saves() -> None:
    """Orbax's threads print hundreds of tracebacks for one full disk. The run reports the error itself, once."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: record.levelno < logging.ERROR)
    previous_hook = sys.unraisablehook
    sys.unraisablehook = lambda event: None if "Event loop is closed" in str(event.exc_value) else previous_hook(event)
