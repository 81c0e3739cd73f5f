"""The flags that every command takes, and the two ways of printing a result."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
import numpy as np

from jaxmodels.checkpoint.sidecars import is_checkpoint_file
from jaxmodels.errors import InputError
from jaxmodels.files import local_path, without_file_scheme
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.layers.specs import Quant
from jaxmodels.parallel.gpus import prepare_for_gpus
from jaxmodels.progress import log

if TYPE_CHECKING:
    from jaxmodels.checkpoint.read.checkpoint import Checkpoint
    from jaxmodels.inference.runner import Runner


class _LocalPath(click.Path):
    """A path that refuses a bucket's URL, which would otherwise name a local folder such as `gs:`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return super().convert(local_path(value), param, ctx)
        except InputError as error:
            self.fail(str(error), param, ctx)


PATH = _LocalPath(path_type=Path)
COUNT = click.IntRange(min=1)

DEVICE_FLAGS = ("mesh", "pmap")
_MODEL_FLAGS = ("ckpt", "config", "tokenizer", "adapter")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else on stdout.")
overwrite_flag = click.option("--overwrite", is_flag=True, help="Also replace files that jaxmodels has not written.")
max_image_tokens_flag = click.option(
    "--max-image-tokens", type=COUNT, help="A picture's budget, for Gemma 4 and Qwen3.5.  [default: the checkpoint's]"
)


@dataclass(frozen=True)
class Common:
    ckpt: str
    config: str | None
    tokenizer: str | None
    adapter: str | None
    dtype: str | None
    quant: Quant | None
    mesh: str | None
    pmap: bool
    as_json: bool

    def __post_init__(self) -> None:
        compute_dtype(self.dtype or "bfloat16")  # Refused before any download.

    @property
    def compute_dtype(self) -> np.dtype:
        return compute_dtype(self.dtype or "bfloat16")

    def open(self, *, weights: bool = True, tower: str | None = None) -> "Checkpoint":
        from jaxmodels.checkpoint.read.opening import open_checkpoint

        return open_checkpoint(self.ckpt, self.config, self.tokenizer, self.adapter, weights=weights, tower=tower)

    def load(
        self, checkpoint: "Checkpoint", parts: Collection[str] | None = None, max_image_tokens: int | None = None
    ) -> "Runner":
        from jaxmodels.inference.runner import Runner
        from jaxmodels.parallel.sharding import Devices

        devices = Devices.choose(self.mesh, self.pmap, None)
        return Runner(checkpoint, self.compute_dtype, parts, devices, self.quant, max_image_tokens)

    def load_for(self, *uses: str, tower: str | None = None, max_image_tokens: int | None = None) -> "Runner":
        """Loads only the parts that these uses need."""
        checkpoint = self.open(tower=tower)
        return self.load(checkpoint, checkpoint.parts_for(*uses), max_image_tokens)

    def report(self, result: dict[str, Any], text: str) -> None:
        report(result, text, self.as_json)


def report(result: dict[str, Any], text: str, as_json: bool) -> None:
    click.echo(json.dumps(result) if as_json else text)


@contextlib.contextmanager
def native_output_to_stderr() -> Iterator[None]:
    """Gloo and libtpu print to stdout from native code, which would corrupt --json."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def with_flags(*flags: Callable[..., Any]) -> Callable[..., Any]:
    """Makes one decorator of flags that several commands share."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def common_flags(
    dtype: str = "Compute dtype.  [default: bfloat16]",
    unused: Collection[str] = (),
    *,
    several: bool = False,
    needs_ckpt: bool = True,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds the common flags, which the command gets as its first argument. `dtype` is that flag's help.

    Scripts give every command the same flags, so the `unused` ones are taken too, with a notice. With `several`,
    `--ckpt` may be repeated, and the first argument is a list with one `Common` for each.
    """

    def flag(name: str, **options: Any) -> Callable[..., Any]:
        return click.option(f"--{name}", hidden=name in unused, **options)

    sources = "A short name such as gemma3n, a hub id, a file or folder, or a gs:// URL."
    if several:
        sources += " Repeat it to compare with the first."
    add_flags = with_flags(
        flag("ckpt", required=needs_ckpt, multiple=several, help=sources),
        flag("config", metavar="FILE", help="A config.json, for a checkpoint without one."),
        flag("tokenizer", metavar="PATH", help="A tokenizer file or its folder, for a checkpoint without one."),
        flag("adapter", metavar="PATH", help="A PEFT adapter to apply: its folder, hub id or URL."),
        flag("dtype", metavar="[bfloat16|float32]", help=dtype),
        flag(
            "quant",
            type=click.Choice(get_args(Quant)),
            help="What clip ranges and weights become.  [default: clamp, or a quantised checkpoint's own]",
        ),
        flag(
            "mesh",
            metavar="SIZES",
            help="Shard over devices, as in data=2,fsdp=2,context=2,tensor=2. -1 takes the rest.",
        ),
        flag("pmap", is_flag=True, help="Copy the model to every device, and share out the batch."),
        json_flag,
    )

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**flags: Any) -> None:
            prepare_for_gpus()
            for name in filter(flags.get, unused):
                log.warning("--%s has no effect on `%s`.", name, click.get_current_context().info_name)
            shared = {field.name: flags.pop(field.name) for field in fields(Common)}
            if several:
                command([Common(**shared | {"ckpt": ckpt}) for ckpt in shared["ckpt"]], **flags)
            else:
                command(Common(**shared), **flags)

        return add_flags(run)

    return decorate


with_common_flags = common_flags()


def check_paths(inputs: Sequence[Path | None], output: Path | None = None) -> None:
    """Reports a wrong path before minutes go into loading, and an output that would replace an input or a model."""
    for path in filter(None, inputs):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a file.")
        if not path.is_file():
            raise InputError(f"The file {path} does not exist. Check the path.")
    if output is None or not output.exists():
        return
    if output.is_dir():
        raise InputError(f"{output} is a folder. Give the name of a file.")
    if any(path and path.exists() and output.samefile(path) for path in (*inputs, *_model_paths())):
        raise InputError(f"{output} is also an input, and would be lost. Write to another place.")
    if any(map(is_checkpoint_file, (output.absolute(), output.resolve()))):
        raise InputError(f"{output} is part of a checkpoint, and would be lost. Write to another place.")


def _model_paths() -> Iterator[Path]:
    """Yields what the running command's flags name of a model. `--ckpt` may be repeated."""
    params = click.get_current_context().params
    for value in filter(None, map(params.get, _MODEL_FLAGS)):
        names = value if isinstance(value, tuple) else [value]
        yield from (Path(without_file_scheme(name)).expanduser() for name in names)


def refuse_to_replace(out: Path | None, is_earlier_result: Callable[[Path], bool]) -> None:
    if out and out.is_file() and out.stat().st_size and not is_earlier_result(out):
        raise InputError(
            f"{out} is no earlier result of this command, and would be lost. Write to another place, or add "
            "--overwrite to replace it."
        )


def format_columns(rows: Sequence[Sequence[str]], left: int) -> str:
    """Formats aligned columns, of which the first `left` are text and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(widths[at]) if at < left else cell.rjust(widths[at]) for at, cell in enumerate(row)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
