"""Checks a GPU or TPU with `doctor`, and then times Gemma 4 E2B on random weights, with no network.

It times a LoRA step, prefill and decoding beside transformers with PEFT, and prints `plan`'s estimate of each step.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from benchmarks import report
from benchmarks.entrants import Entrants
from benchmarks.races import OURS, SMALL_GEMMA4, TRANSFORMERS
from benchmarks.worker import LORA_RANK, PROMPT_TOKENS, Job
from jaxmodels.files import cache_folder
from jaxmodels.parallel.chips import GPUS, chip_of

_PATH = click.Path(path_type=Path, resolve_path=True)
_SHARES = {"all": 1, "a quarter": 0.25}


def _jaxmodels(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "jaxmodels", *map(str, arguments), "--json"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def _doctor() -> dict[str, Any]:
    click.echo("Running doctor, which takes a few minutes.", err=True)
    done = _jaxmodels("doctor")
    if not done.stdout:
        sys.exit(f"doctor failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    found = json.loads(done.stdout)
    for check in found["checks"]:
        click.echo(f"{'ok    ' if check['ok'] else 'FAILED'} {check['name']}: {check['detail']}", err=True)
    return found


def _estimate(folder: Path, gpu: str, job: Job) -> float | None:
    flags = ("--lora-rank", LORA_RANK, "--sequence-length", job["tokens"], "--scored", job["scored"])
    done = _jaxmodels("plan", "--ckpt", folder, "--topology", f"{gpu}-1", "--images", 0, "--clips", 0, *flags)
    if done.returncode:
        tqdm.write(f"plan gave no estimate: {done.stderr.strip().splitlines()[-1]}", file=sys.stderr)
        return None
    return json.loads(done.stdout)["step_seconds"]


def _table(rows: list[dict[str, Any]], gpu: str) -> str:
    lines = [("work", OURS, TRANSFORMERS, "ratio", f"estimated for {gpu}", "utilisation", "peak GB"), ("---",) * 7]
    for row in rows:
        ours = row[OURS]
        theirs = row.get(TRANSFORMERS)
        estimate = row.get("estimated_seconds")
        usage = ours.get("usage", {})
        lines.append(
            (
                row["title"],
                report.time_of(ours),
                report.time_of(theirs) or "not run",
                f"{theirs['median'] / ours['median']:.2f}" if theirs else "",
                f"{1e3 * estimate:.1f} ms" if estimate else "",
                f"{usage['utilisation']:.0%}" if "utilisation" in usage else "",
                f"{usage['peak_bytes'] / 1e9:.1f}" if "peak_bytes" in usage else "",
            )
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@click.command(help=__doc__)
@click.option(
    "--transformers",
    type=click.Path(exists=True, dir_okay=False),
    help="The Python of an environment with transformers, timm and peft.",
)
@click.option("--small", is_flag=True, help="A quarter of each width, and 256 tokens. This suits a CPU.")
@click.option("--work", type=_PATH, default=cache_folder() / "benchmarks", help="For 10 GB of random weights.")
@click.option("--out", type=_PATH, default="benchmarks.json", show_default=True)
def main(transformers: str | None, small: bool, work: Path, out: Path) -> None:
    # Both libraries get the same one GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["HF_HUB_OFFLINE"] = "1"
    model = {"model": SMALL_GEMMA4 if small else "gemma4", "dtype": "bfloat16"}
    step = model | {"work": "lora", "tokens": 256 if small else 2048, "repeats": 3 if small else 20}
    jobs = {f"LoRA step, {step['tokens']} tokens, {name} scored": step | {"scored": s} for name, s in _SHARES.items()}
    reply = model | {"work": "reply", "new_tokens": 64, "repeats": 3}
    pythons = {OURS: sys.executable, TRANSFORMERS: transformers and str(Path(transformers).absolute())}

    # Writing the weights and planning need only the CPU, so they go on beside the device's work, if there is a device.
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(len(jobs)) as pool:
        entrants = Entrants(work, Path(cache), pythons, None)
        written = pool.submit(entrants.checkpoint, model["model"])
        doctor = _doctor()
        folder = written.result()
        device = doctor["devices"][0] if doctor["devices"] else {"kind": "", "platform": "cpu"}
        gpu = next((name for name, known in GPUS.items() if known.chip == chip_of(device["kind"])), "h100")
        estimates: dict[str, Future[float | None]] = {
            title: pool.submit(_estimate, folder, gpu, job) for title, job in jobs.items()
        }
        if device["platform"] == "cpu":
            pool.shutdown()

        def race(job: Job) -> dict[str, report.Summary]:
            return {name: report.summarise([entrants.run(name, job)]) for name in pythons if entrants.can_run(name)}

        *steps, replies = map(race, tqdm([*jobs.values(), reply], "Timing", unit="race"))

    def row(title: str, summaries: dict[str, report.Summary], measure: str) -> dict[str, Any]:
        return {"title": title} | {name: summary[measure] for name, summary in summaries.items()}

    rows = [
        row(title, summaries, "step") | {"estimated_seconds": estimates[title].result()}
        for title, summaries in zip(jobs, steps, strict=True)
    ]
    rows += [row(f"Prefill of {PROMPT_TOKENS} tokens", replies, "prefill"), row("Decoding", replies, "decode")]
    out.write_text(json.dumps({"doctor": doctor, "rows": rows}, indent=2))
    click.echo(f"Random weights, in bfloat16, on {device['kind']}.\n\n{_table(rows, gpu)}")
    if not doctor["ok"]:
        sys.exit("A check of doctor failed, so these figures may be of wrong results.")


if __name__ == "__main__":
    main()
