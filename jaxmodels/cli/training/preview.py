"""`preview`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from jaxmodels.cli.common import COUNT, DEVICE_FLAGS, Common, common_flags, max_image_tokens_flag
from jaxmodels.cli.data import data_flags
from jaxmodels.errors import InputError
from jaxmodels.progress import log

if TYPE_CHECKING:
    from jaxmodels.data.rows.row import Row

_ROWS_SHOWN = 10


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
    from jaxmodels.data.sources.opening import open_rows
    from jaxmodels.data.sources.options import TRAINING_TEXT_BLOCK, DataOptions

    rows = open_rows(data, replace(DataOptions.of(**flags), text_block=TRAINING_TEXT_BLOCK))
    checkpoint = common.open(weights=False)
    if not checkpoint.family.generates:
        raise InputError(
            f"A {checkpoint.family.name} model reads pictures and no prompt. Preview a language model's rows."
        )
    make_example = PairMaker(checkpoint, max_image_tokens)

    def shown(row: "Row") -> list[Any]:
        examples = make_example.pair(row)._asdict() if objective == "dpo" else {"": make_example(row)}
        previews = previews_of(row, examples, checkpoint.tokenizer)
        return [preview.as_json() if common.as_json else preview.as_text() for preview in previews]

    if not (limit or common.as_json):
        limit = _ROWS_SHOWN
    previews = [preview for _, of_row in read_checked(rows, shown, limit) for preview in of_row]
    common.report({"rows": previews}, "" if common.as_json else "\n\n".join(previews))
    if limit and limit < len(rows):
        log.info("These are the first %d of %d rows. Raise --limit to see and check more.", limit, len(rows))
