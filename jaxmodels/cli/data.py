"""The flags of every command that reads data."""

import functools
from collections.abc import Callable
from typing import Any

import click

from jaxmodels.cli.common import COUNT, with_flags


def data_flags(help: str, *, required: bool = True, hidden: bool = False) -> Callable[..., Any]:
    """Adds `--data`, with this help, and the flags that `DataOptions.of` takes."""
    option = functools.partial(click.option, hidden=hidden)
    sources = "A file, a folder, a glob, a gs:// URL or a hub id. Repeat it for several."
    return with_flags(
        option("--data", metavar="SOURCE", multiple=True, required=required, help=f"{help} {sources}"),
        option("--split", metavar="NAME", help="The split of a data set that has several."),
        option("--subset", metavar="NAME", help="The subset, or configuration, of a hub data set."),
        option("--columns", metavar="PAIRS", help="Which columns to read, as in prompt=question,answer=label."),
        option("--skip-bad-rows", is_flag=True, help="Count the rows that cannot be used, and go on without them."),
        option("--workers", type=COUNT, help="Threads that decode the data.  [default: the cores and 2, up to 32]"),
    )
