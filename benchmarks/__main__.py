"""Times jaxmodels beside its peers, prints the table and writes every figure as JSON."""

import json
import os
import platform
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from benchmarks import report
from benchmarks.entrants import THREADS, Entrants
from benchmarks.races import GEMMA, LIMITS, MACHINE, OLDER, OURS, RACES, STATIC, TRANSFORMERS, Race
from jaxmodels.files import cache_folder

_PATH = click.Path(path_type=Path, resolve_path=True)
_PYTHON = click.Path(exists=True, dir_okay=False)


def _run_race(entrants: Entrants, race: Race, rounds: int) -> dict[str, report.Summary]:
    """One process at a time. The order turns round in every round, so that a drift favours nobody."""
    names = [name for name in race.entrants if entrants.can_run(name.split()[0])]
    processes = defaultdict(list)
    against_transformers = {row.ours for row in race.rows if row.rival == TRANSFORMERS}
    for number in range(rounds):
        for name in names[:: (-1) ** number]:
            job = race.job | race.variants.get(name, {})
            processes[name].append(entrants.run(name.split()[0], job))
            if not number and name in against_transformers and entrants.can_run(OLDER):
                processes[f"{OLDER} {name}"].append(entrants.run(OLDER, job))
    return {name: report.summarise(each) for name, each in processes.items()}


def _hardware(machine: report.Summary) -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", described)
    return {
        "processor": name[1] if name else platform.processor(),
        "instructions": sorted(set(re.findall(r"\b(?:avx2|avx512f|avx512_bf16|avx512_vnni|amx_\w+)\b", described))),
        "threads": THREADS,
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "device": machine["memory"]["device"],
        "python": platform.python_version(),
    }


@click.command(help=__doc__)
@click.argument("races", nargs=-1, type=click.Choice(list(RACES)))
@click.option("--transformers", type=_PYTHON, help="The Python of an environment with transformers, timm and peft.")
@click.option("--gemma", type=_PYTHON, help="The Python of an environment with DeepMind's gemma.")
@click.option("--llama-cpp", type=_PATH, help="The folder of llama-bench, llama-quantize and llama-server.")
@click.option(
    "--older", type=_PYTHON, help="The Python of an environment with jaxmodels on an older jax. It runs once."
)
@click.option("--rounds", type=click.IntRange(min=1), default=2, show_default=True, help="Processes for each entrant.")
@click.option("--work", type=_PATH, default=cache_folder() / "benchmarks", help="For 24 GB of random checkpoints.")
@click.option("--out", type=_PATH, default="benchmarks.json", show_default=True)
def main(
    races: tuple[str, ...],
    transformers: str | None,
    gemma: str | None,
    llama_cpp: Path | None,
    older: str | None,
    rounds: int,
    work: Path,
    out: Path,
) -> None:
    peers = {
        name: python and str(Path(python).absolute())
        for name, python in ((TRANSFORMERS, transformers), (GEMMA, gemma), (OLDER, older))
    }
    with tempfile.TemporaryDirectory() as cache:
        entrants = Entrants(
            work, Path(cache), dict.fromkeys((OURS, MACHINE, STATIC), sys.executable) | peers, llama_cpp
        )
        machine = report.summarise([entrants.run(MACHINE, LIMITS)])
        results = []
        for name in (bar := tqdm([name for name in RACES if name in (races or RACES)], unit="race")):
            bar.set_description(name)
            timings = _run_race(entrants, RACES[name], rounds)
            results += [
                report.compare(name, RACES[name], row, timings, timings.get(MACHINE, machine))
                for row in RACES[name].rows
            ]
            out.write_text(json.dumps({"hardware": _hardware(machine), "machine": machine, "rows": results}, indent=2))
    click.echo(report.table(results, machine))


if __name__ == "__main__":
    main()
