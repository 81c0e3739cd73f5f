"""The command line: argument parsing and printing only. JAX is imported when a command needs it."""

import errno
import os
import sys
from collections.abc import Sequence

import click

from jaxmodels.cli.catalogue import list_models
from jaxmodels.cli.chat import chat
from jaxmodels.cli.convert import convert
from jaxmodels.cli.data import preview
from jaxmodels.cli.doctor import doctor
from jaxmodels.cli.embed import embed
from jaxmodels.cli.evaluate import evaluate
from jaxmodels.cli.generate import generate, transcribe
from jaxmodels.cli.graft import graft
from jaxmodels.cli.harness import harness
from jaxmodels.cli.inspect import inspect
from jaxmodels.cli.pictures import classify, decode, encode, segment
from jaxmodels.cli.predict import predict
from jaxmodels.cli.quantize import quantize
from jaxmodels.cli.serve import serve
from jaxmodels.cli.training import export, finetune, plan
from jaxmodels.cli.verify import verify
from jaxmodels.errors import InputError


@click.group(
    commands=[
        *(doctor, list_models, inspect, verify, convert, graft, quantize),
        *(embed, generate, chat, transcribe, serve, segment, predict, encode, decode, classify),
        *(evaluate, harness, preview, finetune, export, plan),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="jaxmodels")
def cli() -> None:
    """Run, evaluate and fine-tune multimodal models in JAX, straight from their checkpoints."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        cli(arguments, prog_name="jaxmodels")
    except InputError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        what = error.filename or "the output"
        click.echo(f"Error: Cannot write {what}: {error.strerror}. Free some space, or write elsewhere.", err=True)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # At exit, Python would try to write the output again.
        sys.exit(2)
