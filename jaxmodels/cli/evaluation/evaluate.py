import gc
import json
from pathlib import Path
from typing import Any

import click

from jaxmodels.cli.common import (
    COUNT,
    PATH,
    Common,
    check_paths,
    common_flags,
    format_columns,
    max_image_tokens_flag,
    overwrite_flag,
    refuse_to_replace,
)
from jaxmodels.cli.data import data_flags
from jaxmodels.evaluation.comparison import differences
from jaxmodels.evaluation.selection import OUR_TASKS, Selection, samples_of, summary_of
from jaxmodels.evaluation.task import EvalOptions, Result
from jaxmodels.files import atomic_write, without_file_scheme
from jaxmodels.inference.options import DEFAULT_BATCH_SIZE
from jaxmodels.progress import log
from jaxmodels.results import holds_scores


@click.command("eval")
@common_flags(several=True)
@click.option("--task", help=f"{OUR_TASKS}, or tasks of lm-evaluation-harness.  [default: the bundled suite]")
@click.option(
    "--metric",
    metavar="FILE.py:FUNCTION",
    multiple=True,
    help="Score the replies with your own function, which has a reward's signature. Repeat it for several.",
)
@data_flags("Your own rows to score.", required=False)
@click.option("--out", type=PATH, help="Write each sample's result to this JSON Lines file.")
@overwrite_flag
@click.option("--limit", type=COUNT, help="Score only the first rows.")
@click.option(
    "--batch-size",
    type=COUNT,
    help=f"[default: {DEFAULT_BATCH_SIZE}; for pictures alone, 1 a CPU and 8 an accelerator]",
)
@click.option("--max-new-tokens", type=COUNT, help="For replies.  [default: the task's, or twice the longest answer]")
@max_image_tokens_flag
@click.option("--window", type=COUNT, help="Tokens seen at once for perplexity.  [default: the context, to 8192]")
@click.option("--stride", type=COUNT, help="Tokens by which the window advances.  [default: half of it]")
@click.option("--raw", is_flag=True, help="Prompt without the chat template, as base models need.")
@click.option("--labels", metavar="NAMES", help="For zero-shot accuracy.  [default: those of the data]")
@click.option("--template", help=f"The text that a label is put in.  [default: {EvalOptions.template}]")
@click.option("--palette", type=PATH, help="For masks in colour: a file that names each colour's class.")
@click.option("--task-folder", type=click.Path(exists=True, path_type=Path), help="Holds your own harness tasks.")
@click.option("--examples", type=click.IntRange(min=0), help="For the harness: few-shot.  [default: the task's]")
@click.option("--apply-chat-template", is_flag=True, help="For the harness.  [default: only for tasks with media]")
def evaluate(
    models: list[Common],
    task: str | None,
    data: tuple[str, ...],
    out: Path | None,
    overwrite: bool,
    max_image_tokens: int | None,
    **flags: Any,
) -> None:
    """Score or compare models on the bundled suite, a benchmark, your own data or tasks of lm-evaluation-harness."""
    check_paths([flags["palette"]], out)
    selection = Selection(task, data, paired=len(models) > 1, **flags)
    # Only once the data is open is it known which files a glob or a folder stands for.
    data_paths = [_local(source.name) for rows in selection.rows for source in rows.sources]
    check_paths([path for path in data_paths if path.is_file()], out)
    if not overwrite:
        refuse_to_replace(out, holds_scores)
    scores = _score(models, selection, max_image_tokens)
    if len(models) == 1:
        _report(models[0], scores[0])
    else:
        _report_differences(models, scores)
    if out:
        _write_samples(out, models, scores)


def _local(name: str) -> Path:
    return Path(without_file_scheme(name)).expanduser()


def _score(models: list[Common], selection: Selection, max_image_tokens: int | None) -> list[dict[str, Result]]:
    """Checks every checkpoint before the first is loaded, and then holds one model in memory at a time."""
    plans = []
    for model in models:
        checkpoint = model.open()
        plans.append((model, checkpoint, selection.scoring(checkpoint)))
    scores = []
    while plans:
        model, checkpoint, scoring = plans.pop(0)
        if len(models) > 1:
            log.info("Scoring %s.", model.ckpt)
        # No variable holds the runner, so that its weights are freed at once.
        scores.append(scoring.run(model.load(checkpoint, scoring.parts, max_image_tokens)))
        gc.collect()  # A cycle of references would keep the weights while the next ones load.
    return scores


def _write_samples(out: Path, models: list[Common], scores: list[dict[str, Result]]) -> None:
    lines = []
    for model, results in zip(models, scores, strict=True):
        label = {"ckpt": model.ckpt} if len(models) > 1 else {}
        lines += [json.dumps(label | sample, default=str) + "\n" for sample in samples_of(results)]
    with atomic_write(out) as scratch:
        scratch.write_text("".join(lines))


def _report(common: Common, results: dict[str, Result]) -> None:
    summary = summary_of(results)
    rows = [(*_labels(entry["data"], name), *_figures(entry)) for name, entry in summary["metrics"].items()]
    common.report(summary, format_columns([("data", "metric", "value", "std. error", "samples"), *rows], left=2))


def _report_differences(models: list[Common], scores: list[dict[str, Result]]) -> None:
    checkpoints: list[dict[str, Any]] = []
    cells_by_metric: dict[tuple[str, str], list[tuple[str, ...]]] = {}
    for number, (model, results) in enumerate(zip(models, scores, strict=True)):
        is_baseline = number == 0
        paired = {} if is_baseline else differences(scores[0], results, model.ckpt)
        summary = summary_of(results)
        for name, entry in summary["metrics"].items():
            difference, stderr = paired.get(name, (None, None))
            entry |= {"difference": difference, "difference_stderr": stderr}
            change = ("", "") if is_baseline else (_figure(difference, "+"), _figure(stderr))
            cells = (model.ckpt, *_figures(entry), *change)
            cells_by_metric.setdefault(_labels(entry["data"], name), []).append(cells)
        checkpoints.append({"ckpt": model.ckpt, **summary})
    header = ("data", "metric", "checkpoint", "value", "std. error", "samples", "difference", "std. error")
    rows = [labels + cells for labels, metric_cells in cells_by_metric.items() for cells in metric_cells]
    models[0].report({"checkpoints": checkpoints}, format_columns([header, *rows], left=3))


def _labels(data: str, metric: str) -> tuple[str, str]:
    return data, metric.removeprefix(f"{data}/").replace("_", " ")


def _figures(entry: dict[str, Any]) -> tuple[str, str, str]:
    return _figure(entry["value"]), _figure(entry["stderr"]), str(entry["samples"])


def _figure(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.3f}"
