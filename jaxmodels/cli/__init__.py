"""The command line: argument parsing and printing only. JAX is imported when a command needs it."""

import contextlib
import os
import sys
from collections.abc import Sequence

import click

from jaxmodels.cli.checkpoints.catalogue import list_models
from jaxmodels.cli.checkpoints.convert import convert
from jaxmodels.cli.checkpoints.export import export
from jaxmodels.cli.checkpoints.graft import graft
from jaxmodels.cli.checkpoints.inspect import inspect
from jaxmodels.cli.checkpoints.quantize import quantize
from jaxmodels.cli.checkpoints.verify import verify
from jaxmodels.cli.doctor import doctor
from jaxmodels.cli.evaluation.evaluate import evaluate
from jaxmodels.cli.evaluation.harness import harness
from jaxmodels.cli.inference.chat import chat
from jaxmodels.cli.inference.embed import embed
from jaxmodels.cli.inference.generate import generate, transcribe
from jaxmodels.cli.inference.pictures import classify, decode, encode, segment
from jaxmodels.cli.inference.predict import predict
from jaxmodels.cli.inference.serve import serve
from jaxmodels.cli.training.finetune import finetune
from jaxmodels.cli.training.plan import plan
from jaxmodels.cli.training.preview import preview
from jaxmodels.errors import InputError, first_line
from jaxmodels.files import FULL_DISK
from jaxmodels.progress import stream_for_bars

_WAYS_TO_SAVE_MEMORY = {
    "batch_size": "a smaller --batch-size",
    "max_context": "a smaller --max-context",
    "window": "a smaller --window",
    "max_image_tokens": "a smaller --max-image-tokens",
    "quant": "--quant int8 or int4",
    "mesh": "more devices with --mesh",
}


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
        with contextlib.redirect_stderr(stream_for_bars()):  # Other libraries draw bars too.
            cli(arguments, prog_name="jaxmodels")
    except InputError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2)
    except OSError as error:
        if error.errno not in FULL_DISK:
            raise
        what = error.filename or "the output"
        click.echo(f"Error: Cannot write {what}: {error.strerror}. Free some space, or write elsewhere.", err=True)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # At exit, Python would try to write the output again.
        sys.exit(2)
    except (MemoryError, RuntimeError, ValueError) as error:
        # JAX reports a full device by one of the last two, and tells it from others only in its text.
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        command = sys.argv[1] if arguments is None else arguments[0]
        cure = _ways_to_save_memory(command)
        click.echo(f"Error: The memory is full ({first_line(error) or 'MemoryError'}). Try {cure}.", err=True)
        sys.exit(2)


def _ways_to_save_memory(command: str) -> str:
    flags = {flag.name for flag in cli.commands[command].params if not getattr(flag, "hidden", False)}
    ways = [way for name, way in _WAYS_TO_SAVE_MEMORY.items() if name in flags]
    return ", ".join([*ways, "or a machine with more memory"]).removeprefix("or ")
