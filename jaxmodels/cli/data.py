"""The flags of every command that reads data, and `preview`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from jaxmodels.cli.common import COUNT, DEVICE_FLAGS, Common, common_flags, max_image_tokens_flag, with_flags
from jaxmodels.errors import InputError
from jaxmodels.progress import log

_ROWS_SHOWN = 10


def data_flags(help: str, *, required: bool = True, hidden: bool = False) -> Callable[..., Any]:
    """Adds `--data`, with this help, and the flags that `DataOptions.from_flags` takes."""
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


@click.command()
@common_flags(unused=("dtype", "quant", *DEVICE_FLAGS))
@data_flags("The rows to show.")
@click.option("--limit", type=COUNT, help=f"Show the first rows.  [default: {_ROWS_SHOWN}; with --json, all]")
@click.option(
    "--objective", type=click.Choice(["sft", "dpo"]), default="sft", help="dpo shows both replies of each row."
)
@max_image_tokens_flag
def preview(
    common: Common, data: tuple[str, ...], objective: str, limit: int | None, max_image_tokens: int | None, **flags: Any
) -> None:
    """Show rows as `finetune` gives them to a language model, with the targets marked. It reads no weights."""
    from jaxmodels.data.batches.preferences import PairMaker
    from jaxmodels.data.checking import read_checked
    from jaxmodels.data.examples.preview import previews_of
    from jaxmodels.data.sources.base import TRAINING_TEXT_BLOCK, DataOptions
    from jaxmodels.data.sources.opening import open_rows

    rows = open_rows(data, DataOptions.from_flags(flags, text_block=TRAINING_TEXT_BLOCK))
    checkpoint = common.open(weights=False)
    if not checkpoint.family.generates:
        raise InputError(
            f"A {checkpoint.family.name} model reads pictures and no prompt. Preview a language model's rows."
        )
    make_example = PairMaker(checkpoint, max_image_tokens)

    def shown(row: Any) -> list[Any]:
        examples = make_example.pair(row)._asdict() if objective == "dpo" else {"": make_example(row)}
        return [
            each.as_json() if common.as_json else each.as_text()
            for each in previews_of(row, examples, checkpoint.tokenizer)
        ]

    limit = limit or (None if common.as_json else _ROWS_SHOWN)
    previews = [each for _, several in read_checked(rows, shown, limit) for each in several]
    common.report({"rows": previews}, "" if common.as_json else "\n\n".join(previews))
    if limit and limit < len(rows):
        log.info("These are the first %d of %d rows. Raise --limit to see and check more.", limit, len(rows))
